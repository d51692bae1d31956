//! `qedr-rs run`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::libibverbs::Libibverbs;
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{emulation, helper, nic, settings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Use an emulated NIC, which needs neither hardware nor root
    #[arg(long)]
    emulate: bool,

    /// Use the system's C provider instead of this one
    #[arg(long)]
    stock: bool,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,

    /// On exit, write the provider's path and the NICs' counts to FILE, as JSON
    #[arg(long, value_name = "FILE", requires = "emulate", help_heading = "Emulator")]
    stats: Option<PathBuf>,

    #[command(flatten)]
    emulator: emulation::Options,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    settings::warn_of_mistyped();
    let provider = if arguments.stock { Provider::Stock } else { Provider::Ours };
    let supervisor = Supervisor::new()?;
    let libibverbs = Libibverbs::find()?;
    if provider == Provider::Ours {
        libibverbs.ensure_supported()?;
    }
    let session = Session::new(provider, arguments.emulate.then_some(&arguments.emulator))?;
    if !arguments.emulate {
        ensure_nics_served(&supervisor, &session, provider)?;
    }
    let stats_file = arguments.stats.as_deref().map(emulation::create).transpose()?;

    let ending =
        supervisor.run(session.command(&arguments.command[0]).args(&arguments.command[1..]))?;

    if let Some(emulation) = &session.emulation {
        let stats = emulation.stats()?;
        if let Some(mut file) = stats_file {
            let json = serde_json::to_string_pretty(&stats)?;
            writeln!(file, "{json}").context("cannot write the --stats file")?;
        }
        if let Some(library) = stats.provider {
            let served = Provider::of(library.as_ref());
            ensure!(served == provider, "{library} served the device, instead of {provider}");
        }
    }
    Ok(ending)
}

/// libibverbs would hand a NIC to the other provider without a word.
fn ensure_nics_served(supervisor: &Supervisor, session: &Session, wanted: Provider) -> Result<()> {
    nic::ensure_any()?;
    let mut nics = helper::survey(supervisor, session)?;
    // A container may see devices that it cannot open, beside the one it was given.
    if nics.iter().any(|nic| nic.error.is_none()) {
        nics.retain(|nic| nic.error.is_none());
    }
    nics.iter().try_for_each(|nic| nic.ensure_served_by(wanted))
}
