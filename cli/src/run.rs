//! `qedr-rs run`.

mod remarks;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use qedr_emu_api::Stats;

use self::remarks::Job;
use crate::libibverbs::Libibverbs;
use crate::middleware::{self, Host};
use crate::nic::{self, Nic};
use crate::process::executable::Executable;
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::stats::{ProviderLog, StatsFile};
use crate::{emulation, helper, output, settings, vm};

#[derive(clap::Args)]
pub struct Arguments {
    /// Use an emulated NIC, which needs neither hardware nor root
    // The NIC model's options require the group, which allows one of its two hosts.
    #[arg(id = "emulator", long = "emulate", group = "emulate")]
    emulate: bool,

    /// Use a QEMU guest with the real qedr.ko, two emulated NICs and Soft-RoCE
    #[arg(long, group = "emulate", conflicts_with_all = ["addr", "nics"])]
    vm: bool,

    /// Use the system's C provider instead of this one
    #[arg(long)]
    stock: bool,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,

    /// On exit, write the provider's path and the counts of each doorbell path to FILE, as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,

    /// Exit with 1 if the NIC saw a violation, even though the command succeeded
    #[arg(long, requires = "emulate", help_heading = "Emulator")]
    strict: bool,

    #[command(flatten)]
    emulator: emulation::Options,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    settings::warn_of_mistyped();
    let provider = if arguments.stock { Provider::Stock } else { Provider::Ours };
    ensure!(
        arguments.emulate || arguments.vm || !arguments.stock || arguments.stats.is_none(),
        "the stock provider keeps no counts, so --stock --stats needs --emulate or --vm"
    );
    let is_printed = |path: &Option<PathBuf>| path.as_deref().is_some_and(output::is_standard);
    let emulation::Options { pcap, record, .. } = &arguments.emulator;
    ensure!(
        !is_printed(pcap) || !is_printed(record) && !is_printed(&arguments.stats),
        "--pcap cannot share standard output with --stats or --record"
    );
    let supervisor = Supervisor::new()?;
    let libibverbs = Libibverbs::find()?;
    if provider == Provider::Ours {
        libibverbs.ensure_supported()?;
    }
    let executables = Executable::all_in(&arguments.command);
    remarks::warn_of_static_libibverbs(&executables);
    if arguments.vm {
        return run_in_guest(&arguments, &supervisor, provider);
    }
    let emulate = arguments.emulate.then_some(&arguments.emulator);
    let mut session = Session::for_command(provider, emulate)?;
    let (host, library) = match &session.emulation {
        Some(_) => (Host::emulated(arguments.emulator.device.iwarp), None),
        None => {
            nic::ensure_any()?;
            let nics = helper::survey(&supervisor, &session)?;
            let library = library_serving(nics.clone(), provider)?;
            if provider == Provider::Ours {
                nic::remark_on_missing_pass(&nics);
            }
            (Host::here(&nics), library.map(|library| session.original_of(&library)))
        }
    };
    let stats_file = arguments.stats.as_deref().map(StatsFile::create).transpose()?;

    let mut command = session.command(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    middleware::apply(&mut command, &host, &executables);
    let job = Job::of(&command);
    let is_watched = !arguments.emulate && job.as_ref().is_some_and(Job::spans_hosts);
    let log = ((stats_file.is_some() || is_watched) && provider == Provider::Ours)
        .then(|| ProviderLog::attach(&mut command, &session))
        .transpose()?;
    let ending = session.run(&supervisor, &mut command)?;
    if session.has_daemons() && stats_file.is_some() {
        output::complain(
            "qedr-rs: --stats has the counts so far, but the command has left a process running; \
             QEDR_RS_STATS_DIR keeps a daemon's counts",
        );
    }

    let lines = log.map(ProviderLog::finish).transpose()?;
    let Some(emulation) = &session.emulation else {
        if let (Some(job), Some(lines)) = (job.filter(|_| is_watched), &lines) {
            job.remark_on(remarks::doorbells_in(lines)?);
        }
        if let (Some(file), Some(lines)) = (stats_file, lines) {
            file.write_for_card(library.as_deref(), &lines)?;
        }
        return Ok(ending);
    };
    let mut stats = emulation.finish()?;
    let original = |library: String| session.original_of(library.as_ref()).display().to_string();
    stats.provider = stats.provider.map(original);
    if let Some(job) = job {
        job.remark_on(stats.counters.send_wqes);
    }
    if let Some(file) = stats_file {
        file.write_for_model(&stats, lines.as_deref())?;
    }
    judge(&stats, provider, arguments.strict, ending)
}

fn run_in_guest(
    arguments: &Arguments,
    supervisor: &Supervisor,
    provider: Provider,
) -> Result<Ending> {
    let stats_file = arguments.stats.as_deref().map(StatsFile::create).transpose()?;
    let guest = vm::run(supervisor, provider, &arguments.emulator, &arguments.command)?;
    if let Some(job) = Job::launched_by(&arguments.command[0]) {
        job.remark_on(guest.stats.counters.send_wqes);
    }
    if let Some(file) = stats_file {
        file.write_for_model(&guest.stats, guest.provider_lines.as_deref())?;
    }
    judge(&guest.stats, provider, arguments.strict, guest.ending)
}

/// How a run on the NIC model ends, given what the model saw and how the command ended.
fn judge(stats: &Stats, provider: Provider, strict: bool, ending: Ending) -> Result<Ending> {
    if let Some(library) = &stats.provider {
        let served = Provider::of(library.as_ref());
        ensure!(served == provider, "{library} served the device, instead of {provider}");
    }
    let violations = &stats.counters.violations;
    if !strict || violations.is_empty() {
        return Ok(ending);
    }
    let list: Vec<_> = violations.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let list = list.join(", ");
    output::complain(format_args!("qedr-rs: --strict: the NIC saw violations: {list}"));
    Ok(if ending == Ending::SUCCESS { Ending::Code(1) } else { ending })
}

/// Fails unless it is `wanted`: libibverbs would hand a NIC to the other provider without a word.
fn library_serving(mut nics: Vec<Nic>, wanted: Provider) -> Result<Option<PathBuf>> {
    // A container may see devices that it cannot open, beside the one it was given.
    if nics.iter().any(|nic| nic.error.is_none()) {
        nics.retain(|nic| nic.error.is_none());
    }
    nics.iter().try_for_each(|nic| nic.ensure_served_by(wanted))?;
    Ok(nics.pop().and_then(|nic| nic.provider))
}
