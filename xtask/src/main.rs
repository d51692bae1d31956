//! The project's chores: `cargo xtask --help`.

mod bindings;
mod hsi;

use std::path::Path;

use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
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

fn main() -> anyhow::Result<()> {
    let sh = shell()?;
    match Chore::parse() {
        Chore::Gen => hsi::generate(&sh),
        Chore::Bindings => bindings::generate(&sh),
    }
}
