//! `cargo xtask mutants`: puts one deliberate bug at a time in a copy of the tree, and expects the
//! tests to fail.

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

/// A bug may make the tests hang rather than fail. The run with no bug shows that this is enough.
const TIME_LIMIT: &str = "target.'cfg(all())'.runner='timeout --foreground 120'";

#[derive(Clone, Copy)]
enum Suite {
    Properties,
    Loom,
    Fences,
}

struct Mutant {
    bug: &'static str,
    suite: Suite,
    file: &'static str,
    right: &'static str,
    wrong: &'static str,
}

const MUTANTS: &[Mutant] = &[
    Mutant {
        bug: "an LDPM word is not reversed",
        suite: Suite::Properties,
        file: "src/queue/dpm.rs",
        right: "high.swap_bytes()",
        wrong: "high",
    },
    Mutant {
        bug: "a received immediate is not swapped",
        suite: Suite::Properties,
        file: "src/queue/decode.rs",
        right: "transmute!(Be32::new(tag))",
        wrong: "tag",
    },
    Mutant {
        bug: "the vector shuffle reverses the whole element",
        suite: Suite::Properties,
        file: "src/dma/shuffle.rs",
        right: "[7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8]",
        wrong: "[15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]",
    },
    Mutant {
        bug: "a ring wraps one element early",
        suite: Suite::Properties,
        file: "src/dma/ring.rs",
        right: "end: start.addr() + pages.bytes()",
        wrong: "end: start.addr() + pages.bytes() - ELEMENT_BYTES",
    },
    Mutant {
        bug: "the toggle does not flip at the end of a CQ",
        suite: Suite::Properties,
        file: "src/dma/cq_ring.rs",
        right: "toggle: self.toggle ^ 1",
        wrong: "toggle: self.toggle",
    },
    Mutant {
        bug: "a handle's generation is not checked",
        suite: Suite::Properties,
        file: "src/dma/handles.rs",
        right: "slot.key.load(Acquire) != key",
        wrong: "slot.key.load(Acquire) as u32 != key as u32",
    },
    Mutant {
        bug: "counts are compared without wrapping",
        suite: Suite::Properties,
        file: "src/queue/decode.rs",
        right: "end.wrapping_sub(completed) <= posted.wrapping_sub(completed)",
        wrong: "end.wrapping_sub(completed) <= posted.wrapping_sub(completed) && end <= posted",
    },
    Mutant {
        bug: "a queue admits one request too many",
        suite: Suite::Properties,
        file: "src/queue/ledger.rs",
        right: "completed.wrapping_add(self.depth)",
        wrong: "completed.wrapping_add(self.depth + 1)",
    },
    Mutant {
        bug: "a CQ doorbell is deferred past the slack",
        suite: Suite::Properties,
        file: "src/queue/completion.rs",
        right: "unreported > self.slack.load(Relaxed)",
        wrong: "unreported > self.slack.load(Relaxed) + self.slack.load(Relaxed).min(1)",
    },
    Mutant {
        bug: "a reset keeps prev_wqe_size",
        suite: Suite::Properties,
        file: "src/queue/send.rs",
        right: "self.previous_size.store(0, Relaxed);",
        wrong: "",
    },
    Mutant {
        bug: "a burst leaves the recovery record stale",
        suite: Suite::Properties,
        file: "src/queue/send.rs",
        right: "queue.doorbell.prepare(producer);",
        wrong: "crate::mmio::barrier::flush_doorbells();",
    },
    Mutant {
        bug: "a request is published without release order",
        suite: Suite::Loom,
        file: "src/queue/ledger.rs",
        right: "self.posted.store(count, Release)",
        wrong: "self.posted.store(count, Relaxed)",
    },
    Mutant {
        bug: "a shared CQ is polled without its lock",
        suite: Suite::Loom,
        file: "src/dma/handles.rs",
        right: "self.lock.lock(sharing)",
        wrong: "self.lock.lock(Sharing::OneThread)",
    },
    Mutant {
        bug: "a long burst has no fences inside it",
        suite: Suite::Fences,
        file: "src/mmio/burst.rs",
        right: "&& self.written > 0",
        wrong: "&& self.written > 40",
    },
];

impl Suite {
    fn command(self, sh: &Shell) -> Result<Cmd<'_>> {
        Ok(match self {
            Self::Properties => cmd!(sh, "cargo test --package qedr-rig --test properties"),
            Self::Loom => crate::check::with_loom(sh, "test")?,
            Self::Fences => cmd!(sh, "cargo test --package qedr-tests --test verbs"),
        })
    }

    /// A mutant that does not build is an error, not a catch.
    fn passes(self, sh: &Shell) -> Result<bool> {
        if let Self::Fences = self {
            cmd!(sh, "cargo build --release").quiet().ignore_stderr().run()?;
        }
        self.command(sh)?.arg("--no-run").quiet().ignore_stderr().run()?;
        Ok(self
            .command(sh)?
            .args(["--config", TIME_LIMIT])
            .args(matches!(self, Self::Fences).then_some("fences::"))
            .env("PROPTEST_MAX_SHRINK_ITERS", "0")
            .ignore_status()
            .output()?
            .status
            .success())
    }
}

impl Mutant {
    fn apply(&self, source: &str) -> Result<String> {
        ensure!(
            source.matches(self.right).count() == 1,
            "{} must have {:?} once",
            self.file,
            self.right
        );
        Ok(source.replace(self.right, self.wrong))
    }
}

pub fn run(sh: &Shell) -> Result<()> {
    let copy = crate::target_directory(sh)?.join("mutants");
    for file in cmd!(sh, "git ls-files").read()?.lines() {
        sh.write_file(copy.join(file), sh.read_binary_file(file)?)?;
    }
    let _directory = sh.push_dir(&copy);
    let _target = sh.push_env("CARGO_TARGET_DIR", copy.join("target"));
    for suite in [Suite::Properties, Suite::Loom, Suite::Fences] {
        ensure!(suite.passes(sh)?, "the tests fail with no bug put in");
    }
    let mut missed = 0;
    for mutant in MUTANTS {
        let source = sh.read_file(mutant.file)?;
        sh.write_file(mutant.file, mutant.apply(&source)?)?;
        let survived = mutant.suite.passes(sh).context(mutant.bug)?;
        sh.write_file(mutant.file, source)?;
        println!("{}: {}", if survived { "MISSED" } else { "caught" }, mutant.bug);
        missed += usize::from(survived);
    }
    ensure!(missed == 0, "{missed} of {} bugs were missed", MUTANTS.len());
    Ok(())
}

#[test]
fn every_mutant_still_fits_the_source() -> Result<()> {
    let sh = crate::shell()?;
    MUTANTS.iter().try_for_each(|mutant| mutant.apply(&sh.read_file(mutant.file)?).map(drop))
}
