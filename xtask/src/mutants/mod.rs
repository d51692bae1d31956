//! `cargo xtask mutants`: puts one deliberate bug at a time in a copy of the tree, and expects the
//! tests to fail.

mod list;

use std::collections::BTreeMap;
use std::mem::discriminant;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

use self::list::{MUTANTS, Mutant, Suite};

/// A bug may make the tests hang rather than fail. The run with no bug shows that this is enough.
const TIME_LIMIT: [&str; 2] = ["--config", "target.'cfg(all())'.runner='timeout --foreground 120'"];

impl Suite {
    const ALL: [Self; 5] =
        [Self::Model, Self::Fuzzer, Self::Loom(""), Self::DoorbellOrder, Self::Fences];

    /// The cargo command that builds it, and the one that runs it.
    fn commands(self, sh: &Shell) -> Result<[Cmd<'_>; 2]> {
        let test = |arguments: &str| cmd!(sh, "cargo test").args(arguments.split(' '));
        // The provider's library has the same file name in every build, as it is also a cdylib. In
        // a shared target directory, the fuzzer's build of it would overwrite the tests' build.
        let fuzzer = "--manifest-path fuzz/Cargo.toml --target-dir target/fuzz --bin sequence";
        let fuzzer = &fuzzer.split(' ').collect::<Vec<_>>();
        let loom = || crate::check::with_loom(sh, "test");
        let (model, fences) =
            ("--package qedr-rig --test properties", "--package qedr-tests --test verbs");
        let order = "--package qedr-rig --test doorbell_order";
        let commands = match self {
            Self::Model => [test(model).arg("--no-run"), test(model).args(TIME_LIMIT)],
            Self::Fuzzer => [
                cmd!(sh, "cargo build {fuzzer...}"),
                cmd!(sh, "cargo run {fuzzer...} -- -runs=0 -timeout=20 fuzz/corpus/sequence"),
            ],
            Self::Loom(filter) => [loom()?.arg("--no-run"), loom()?.args(TIME_LIMIT).arg(filter)],
            Self::DoorbellOrder => [test(order).arg("--no-run"), test(order).args(TIME_LIMIT)],
            Self::Fences => {
                [cmd!(sh, "cargo build --release"), test(fences).args(TIME_LIMIT).arg("fences::")]
            }
        };
        // Each bug changes a line or two, so cargo's default of incremental builds saves much.
        let cheap = [("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_PROFILE_TEST_DEBUG", "false")];
        Ok(commands.map(|command| command.env_remove("CARGO_INCREMENTAL").envs(cheap)))
    }

    /// If it fails, the first test that did. A mutant that does not build is an error, not a catch.
    fn failure(self, sh: &Shell) -> Result<Option<String>> {
        let [build, run] = self.commands(sh)?;
        let built = build.ignore_status().output()?;
        let messages = String::from_utf8_lossy(&built.stderr);
        ensure!(built.status.success(), "{self:?} does not build:\n{messages}");
        // A failure under loom may abort, and captured output would be lost.
        let run = run.env("RUST_TEST_NOCAPTURE", "1").env("PROPTEST_MAX_SHRINK_ITERS", "0");
        let output = run.ignore_status().output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let test = errors.split("thread '").nth(1).and_then(|rest| rest.split('\'').next());
        Ok((!output.status.success()).then(|| test.unwrap_or("a crash or a hang").into()))
    }
}

impl Mutant {
    /// Each file that it changes, with the bug in it.
    fn apply(&self, sh: &Shell) -> Result<BTreeMap<&'static str, String>> {
        let mut files = BTreeMap::new();
        for &[file, right, wrong] in self.edits {
            let source = files.entry(file).or_insert(sh.read_file(file)?);
            ensure!(source.matches(right).count() == 1, "{file} must have {right:?} once");
            *source = source.replace(right, wrong);
        }
        Ok(files)
    }
}

pub fn run(sh: &Shell, filter: &str) -> Result<()> {
    let mutants: Vec<_> = MUTANTS.iter().filter(|mutant| mutant.bug.contains(filter)).collect();
    ensure!(!mutants.is_empty(), "no bug has {filter:?} in its description");
    let (root, copy) = (sh.current_dir(), crate::target_directory(sh)?.join("mutants"));
    // A file that is not written again is not built again.
    let restore = |file: &str| {
        let (original, copied) = (sh.read_binary_file(root.join(file))?, copy.join(file));
        match sh.read_binary_file(&copied).is_ok_and(|contents| contents == original) {
            true => Ok(()),
            false => sh.write_file(copied, original),
        }
    };
    cmd!(sh, "git ls-files").read()?.lines().try_for_each(restore)?;
    let _directory = sh.push_dir(&copy);
    let _target = sh.push_env("CARGO_TARGET_DIR", copy.join("target"));
    for suite in Suite::ALL {
        let is_alike = |other| discriminant(other) == discriminant(&suite);
        if mutants.iter().any(|mutant| mutant.suites.iter().any(is_alike))
            && let Some(test) = suite.failure(sh)?
        {
            bail!("{suite:?} fails with no bug put in: {test}");
        }
    }
    let mut misses = 0;
    for mutant in mutants {
        let files = mutant.apply(sh)?;
        files.iter().try_for_each(|(file, source)| sh.write_file(file, source))?;
        for suite in mutant.suites {
            match suite.failure(sh).context(mutant.bug)? {
                Some(test) => println!("caught by {suite:?}: {} ({test})", mutant.bug),
                None => {
                    println!("MISSED by {suite:?}: {}", mutant.bug);
                    misses += 1;
                }
            }
        }
        files.into_keys().try_for_each(restore)?;
    }
    ensure!(misses == 0, "{misses} times a bug was missed");
    Ok(())
}

#[test]
fn every_mutant_still_fits_the_source() -> Result<()> {
    let sh = crate::shell()?;
    MUTANTS.iter().try_for_each(|mutant| mutant.apply(&sh).map(drop))
}
