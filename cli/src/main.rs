//! The `qedr-rs` command.

mod emulation;
mod libraries;
mod process;
mod run;
mod session;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::process::{Ending, StartError};

/// Try, check and enable the Rust libibverbs provider for QLogic/Marvell FastLinQ NICs
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run one command on the provider, changing nothing on the system
    Run(run::Arguments),
}

const USAGE_ERROR: u8 = 2;
/// As `env` and `timeout` use it, to tell their own failure from the command's.
const CANNOT_RUN: u8 = 125;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return refuse(&error),
    };
    let (outcome, failure) = match arguments.action {
        Action::Run(arguments) => (run::run(arguments), CANNOT_RUN),
    };
    outcome.map(Ending::finish).unwrap_or_else(|error| {
        eprintln!("qedr-rs: {error:#}");
        error.downcast_ref().map_or(failure, StartError::exit_code).into()
    })
}

/// Reports a mistake in the arguments on one line.
fn refuse(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    let lines = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
    let message = lines.collect::<Vec<_>>().join(" ").replace(" tip:", ";");
    eprintln!("qedr-rs: {message} (see --help)");
    USAGE_ERROR.into()
}
