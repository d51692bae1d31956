//! The project's chores: `cargo xtask --help`.

mod bindings;
mod check;
mod cross;
mod demo;
mod dist;
mod fuzz;
mod hsi;
mod kernel;
mod mutants;
mod packages;
mod workflows;

use std::path::{Path, PathBuf};

use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Run ibv_rc_pingpong on the provider between two emulated NICs, installing what is missing
    Demo,
    /// Run the tests, installing what is missing
    Test(check::TestOptions),
    /// Get what `qedr-rs run --vm` needs. A kernel is unpacked into a cache, never installed
    Kernel,
    /// Get `promtool`, with which a test checks `qedr-rs stats --prometheus`
    Promtool,
    /// Run rustfmt, clippy, shellcheck, sparse and actionlint (needs micromamba)
    Lint,
    /// Measure both providers' CPU time, doorbell stores and memory
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Run the fuzzers
    Fuzz(fuzz::Options),
    /// Build for other architectures and run the data-path tests under QEMU (needs micromamba)
    Cross {
        /// [default: all]
        architectures: Vec<cross::Architecture>,
    },
    /// Check that the tests catch deliberate bugs
    Mutants {
        /// Only the bugs with this in their description
        filter: Option<String>,
    },
    /// Build a .deb, an .rpm and a tarball in target/dist (needs micromamba)
    Dist,
    /// Regenerate hsi/src/generated.rs from hsi/layouts.hsi
    Gen,
    /// Regenerate rdma-core-sys from the installed C headers
    Bindings,
}

/// A shell in the root of the checkout.
fn shell() -> anyhow::Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""));
    Ok(sh)
}

/// Builds the command and its libraries, and returns their directory.
fn build_release(sh: &Shell) -> anyhow::Result<PathBuf> {
    cmd!(sh, "cargo build --release --locked").run()?;
    Ok(target_directory(sh)?.join("release"))
}

fn target_directory(sh: &Shell) -> anyhow::Result<PathBuf> {
    let metadata = cmd!(sh, "cargo metadata --format-version 1 --no-deps").read()?;
    let mut metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    Ok(serde_json::from_value(metadata["target_directory"].take())?)
}

fn bench(sh: &Shell, arguments: &[String]) -> anyhow::Result<()> {
    packages::install(sh, packages::VERBS)?;
    build_release(sh)?;
    Ok(cmd!(sh, "cargo run --release --locked --package qedr-bench -- {arguments...}").run()?)
}

fn main() -> anyhow::Result<()> {
    let sh = shell()?;
    match Chore::parse() {
        Chore::Demo => demo::run(&sh),
        Chore::Test(options) => check::test(&sh, &options),
        Chore::Kernel => kernel::provide(&sh),
        Chore::Promtool => packages::unpack_promtool(&sh),
        Chore::Lint => workflows::lint(&sh).and_then(|()| check::lint(&sh)),
        Chore::Bench { arguments } => bench(&sh, &arguments),
        Chore::Fuzz(options) => fuzz::run(&sh, &options),
        Chore::Cross { architectures } => cross::run(&sh, &architectures),
        Chore::Mutants { filter } => mutants::run(&sh, &filter.unwrap_or_default()),
        Chore::Dist => dist::build(&sh),
        Chore::Gen => hsi::generate(&sh),
        Chore::Bindings => bindings::generate(&sh),
    }
}
