//! `cargo xtask fuzz`: the targets in `fuzz/`, under AddressSanitizer.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::packages;

const CARGO_FUZZ: &str = "cargo-fuzz@^0.13";
const DECODING_TARGETS: [&str; 2] = ["cqe", "sequence"];
const DECODER: &[&str] =
    &["src/queue/cq/completion.rs", "src/queue/cq/decode.rs", "src/queue/cq/poll.rs"];

#[derive(clap::Args, Default)]
pub struct Options {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long each runs; 0 only replays its corpus
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    /// Instead, check that the corpora of cqe and sequence take every branch of the decoder
    #[arg(long, conflicts_with_all = ["targets", "seconds"])]
    coverage: bool,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    packages::install(sh, &["g++"])?;
    let work = crate::target_directory(sh)?.join("fuzz");
    if options.coverage {
        return check_coverage(sh, work);
    }
    if cmd!(sh, "cargo fuzz --version").ignore_stderr().read().is_err() {
        cmd!(sh, "cargo install --locked --debug {CARGO_FUZZ}").run()?;
    }
    let all = cmd!(sh, "cargo fuzz list").read()?.lines().map(String::from).collect();
    let limit = match options.seconds {
        0 => "-runs=0".into(),
        seconds => format!("-max_total_time={seconds}"),
    };
    // A replay is too short to repay optimising.
    let profile = (options.seconds == 0).then_some("--dev");
    for target in if options.targets.is_empty() { &all } else { &options.targets } {
        ensure!(all.contains(target), "there is no target {target:?}, only {}", all.join(", "));
        // New inputs go to the first directory, so the checked-in corpus stays small.
        let found = sh.create_dir(work.join("corpus").join(target))?;
        unstable(cmd!(sh, "cargo fuzz run {profile...} --target-dir {work} {target} {found}"))
            .arg(format!("fuzz/corpus/{target}"))
            .envs(counting(target))
            .args(["--", &limit, "-timeout=10", "-len_control=20", "-print_final_stats=1"])
            .run()?;
    }
    Ok(())
}

/// One of the provider's targets has it count errors, and the other does not.
fn counting(target: &str) -> Option<(&str, &str)> {
    (target == "cqe").then_some(("QEDR_RS_STATS", "/dev/null"))
}

/// Lets the stable compiler take `-Z` flags.
fn unstable(command: Cmd) -> Cmd {
    command.env("RUSTC_BOOTSTRAP", "1")
}

fn check_coverage(sh: &Shell, work: PathBuf) -> Result<()> {
    let version = cmd!(sh, "rustc --version --verbose").read()?;
    let llvm = version.split_once("LLVM version: ").and_then(|(_, llvm)| llvm.split('.').next());
    let llvm = llvm.context("rustc names no LLVM version")?;
    let tools =
        packages::install_conda(sh, &format!("llvm/{llvm}"), &[&format!("llvm-tools={llvm}")])?;

    let build = work.join("coverage");
    unstable(cmd!(sh, "cargo build --manifest-path fuzz/Cargo.toml --target-dir {build}"))
        .args(DECODING_TARGETS.iter().flat_map(|target| ["--bin", target]))
        .env("RUSTFLAGS", "-Cinstrument-coverage -Zcoverage-options=branch")
        .env("LLVM_PROFILE_FILE", build.join("build.profraw"))
        .run()?;
    let programs = DECODING_TARGETS.map(|target| build.join("debug").join(target));
    let raws = DECODING_TARGETS.map(|target| build.join(format!("{target}.profraw")));
    for ((target, program), raw) in DECODING_TARGETS.iter().zip(&programs).zip(&raws) {
        cmd!(sh, "{program} -runs=0 fuzz/corpus/{target}")
            .env("LLVM_PROFILE_FILE", raw)
            .envs(counting(target))
            .ignore_stderr()
            .run()?;
    }
    let (profile, [first, second]) = (build.join("all.profdata"), programs);
    cmd!(sh, "{tools}/bin/llvm-profdata merge {raws...} --output {profile}").run()?;
    let report = cmd!(sh, "{tools}/bin/llvm-cov export --instr-profile {profile} {first}")
        .arg("--object")
        .arg(second)
        .args(DECODER);
    let report: Value = serde_json::from_str(&report.read()?)?;
    let files = report["data"][0]["files"].as_array().context("the report has no files")?;
    // A generic function is listed once for each type, and a branch counts if any takes it.
    let mut taken = BTreeMap::new();
    for (index, file) in files.iter().enumerate() {
        let branches: Vec<Vec<u64>> = serde_json::from_value(file["branches"].clone())?;
        for (branch, way) in branches.iter().flat_map(|branch| [(branch, 4), (branch, 5)]) {
            *taken.entry((index, branch[0], branch[1], way)).or_insert(0) += branch[way];
        }
    }
    let covered = taken.values().filter(|times| **times > 0).count();
    println!("The decoder: {covered} of {} branches", taken.len());
    for ((index, line, ..), _) in taken.iter().filter(|(_, times)| **times == 0) {
        println!("Missed: {}:{line}", DECODER[*index]);
    }
    ensure!(covered > 0 && covered == taken.len(), "the corpus misses some branches");
    // The arms of a `match` are regions and not branches. Those of the statuses are in this file.
    let regions = &files[0]["summary"]["regions"];
    ensure!(regions["covered"] == regions["count"], "the corpus misses some of {}", DECODER[0]);
    Ok(())
}
