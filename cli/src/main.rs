//! The `qedr-rs` command.

// Those macros panic if the output is full or closed. Use `output`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod access;
mod counts;
mod doctor;
mod driver_files;
mod emulation;
mod enable;
mod env;
mod helper;
mod libibverbs;
mod libraries;
mod manual;
mod middleware;
mod nic;
mod output;
mod packaging;
mod passes;
mod process;
mod provider;
mod run;
mod selftest;
mod session;
mod settings;
mod stats;
mod tasks;
mod vm;
mod witness;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::process::{Ending, Interrupted, StartError};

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
    /// Print the provider and the settings for MPI, UCX and libfabric, for a job script to `eval`
    Env(env::Arguments),
    /// Show the NICs, their provider and anything that is wrong
    Doctor(doctor::Arguments),
    /// Try every inference about the NIC, on this provider and on the stock one
    Selftest(selftest::Arguments),
    /// Show the live counts that programs keep in QEDR_RS_STATS_DIR
    Stats(counts::Arguments),
    /// Test the card, and make this the system's provider for FastLinQ NICs
    Enable(selftest::Options),
    /// Undo `enable`
    Disable,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    PackageFiles { prefix: PathBuf },
    #[command(hide = true, subcommand)]
    Helper(tasks::Task),
    #[command(hide = true, subcommand)]
    Guest(vm::guest::Stage),
    #[command(hide = true, name = witness::SUBCOMMAND)]
    Witness,
}

const USAGE_ERROR: u8 = 2;
/// As `env` and `timeout` use it, to tell their own failure from the command's.
const CANNOT_RUN: u8 = 125;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return refuse(&error),
    };
    let failure = if matches!(arguments.action, Action::Run(_)) { CANNOT_RUN } else { 1 };
    let outcome = match arguments.action {
        Action::Run(arguments) => run::run(arguments),
        Action::Env(arguments) => env::run(arguments),
        Action::Doctor(arguments) => doctor::run(arguments),
        Action::Selftest(arguments) => selftest::run(arguments),
        Action::Stats(arguments) => counts::run(arguments),
        Action::Enable(options) => enable::enable(&options),
        Action::Disable => enable::disable(),
        Action::Completions { shell } => packaging::print_completions(&Arguments::command(), shell),
        Action::PackageFiles { prefix } => packaging::write_files(Arguments::command(), &prefix),
        Action::Helper(task) => tasks::perform(task),
        Action::Guest(stage) => vm::guest::perform(stage),
        Action::Witness => witness::serve().map(|()| Ending::SUCCESS).map_err(Into::into),
    };
    outcome.map(Ending::finish).unwrap_or_else(|error| {
        if let Some(&Interrupted(signal)) = error.downcast_ref() {
            return Ending::Signal(signal as i32).finish();
        }
        output::complain(format_args!("qedr-rs: {error:#}"));
        error.downcast_ref().map_or(failure, StartError::exit_code).into()
    })
}

/// Reports a mistake in the arguments on one line.
fn refuse(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        // The help or the version. clap's own `exit` would call a lost one a success.
        let Err(error) = output::has_reader(error.print()) else { return ExitCode::SUCCESS };
        output::complain(format_args!("qedr-rs: {error}"));
        return ExitCode::FAILURE;
    }
    if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    let lines = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
    let message = lines.collect::<Vec<_>>().join(" ").replace(" tip:", ";");
    output::complain(format_args!("qedr-rs: {message} (see --help)"));
    USAGE_ERROR.into()
}
