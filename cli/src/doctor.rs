//! `qedr-rs doctor`.

mod configuration;
mod hints;
mod probe;
mod processes;
mod stacks;

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use qedr_emu_api::config::{Device, Faults, Quirks};
use serde::Serialize;

use self::hints::Hint;
use self::processes::Process;
use self::stacks::Stack;
use crate::driver_files::DriverFiles;
use crate::libibverbs::Libibverbs;
use crate::libraries::PROVIDER;
use crate::middleware::{self, Host};
use crate::nic::health::{self, Warning};
use crate::nic::{self, Nic, Protocol};
use crate::process::{Ending, Interrupted, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{access, emulation, helper, output, settings};

/// Above the defaults of 64 KiB and 8 MiB, which RDMA programs soon exhaust.
const ENOUGH_MEMLOCK: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// Examine two emulated NICs, which needs neither hardware nor root
    #[arg(long)]
    emulate: bool,

    /// Do not start the MPI, UCX and libfabric that are on PATH
    #[arg(long)]
    no_middleware: bool,

    #[arg(long = probe::MPI_OPTION, hide = true)]
    mpi_library: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Emulated device")]
    device: Device,

    #[command(flatten, next_help_heading = "Emulated device")]
    quirks: Quirks,

    #[command(flatten, next_help_heading = "Injected faults")]
    faults: Faults,
}

#[derive(Serialize)]
struct Findings {
    version: &'static str,
    libibverbs: Option<Libibverbs>,
    enabled: bool,
    #[serde(skip)]
    enabled_directory: Option<PathBuf>,
    /// `None` is unlimited.
    memlock_bytes: Option<u64>,
    emulated: bool,
    devices: Vec<Nic>,
    middleware: Vec<Stack>,
    processes: Vec<Process>,
    problems: Vec<Problem>,
    hints: Vec<Hint>,
}

#[derive(Serialize)]
struct Problem {
    /// Stable, for scripts.
    code: &'static str,
    problem: String,
    remedy: String,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    if let Some(library) = &arguments.mpi_library {
        return probe::start_mpi(library);
    }
    let supervisor = Supervisor::new()?;
    if arguments.emulate {
        return run_emulated(&supervisor, arguments);
    }
    let (memlock, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    let mut findings = Findings {
        version: env!("CARGO_PKG_VERSION"),
        libibverbs: None,
        enabled: false,
        enabled_directory: None,
        memlock_bytes: (memlock != RLIM_INFINITY).then_some(memlock),
        emulated: nic::is_emulated(),
        devices: nic::survey(),
        middleware: Vec::new(),
        processes: Vec::new(),
        problems: Vec::new(),
        hints: Vec::new(),
    };
    findings.check_devices();
    findings.check_memlock();
    findings.check_settings();
    match Libibverbs::find() {
        Ok(libibverbs) => {
            let provider_works = findings.check_provider(&supervisor, &libibverbs)?;
            findings.check_configuration(&libibverbs)?;
            findings.libibverbs = Some(libibverbs);
            if provider_works && !arguments.no_middleware {
                findings.check_middleware(&supervisor)?;
            }
        }
        Err(error) => findings.note(
            "no_libibverbs",
            error,
            "Install the package libibverbs1 (Debian, Ubuntu) or libibverbs (RHEL).",
        ),
    }
    findings.processes = processes::using(&findings.devices, findings.enabled_directory.as_deref());
    findings.hints = hints::about(&findings.devices, &findings.processes);
    if arguments.json {
        output::print(format_args!("{}\n", serde_json::to_string_pretty(&findings)?))?;
    } else {
        output::print(&findings)?;
    }
    Ok(Ending::Code((!findings.problems.is_empty()).into()))
}

fn run_emulated(supervisor: &Supervisor, arguments: Arguments) -> Result<Ending> {
    let Arguments { json, no_middleware, device, quirks, faults, .. } = arguments;
    let options =
        emulation::Options { nics: Some(2), device, quirks, faults, ..Default::default() };
    let session = Session::new(Provider::Ours, Some(&options))?;
    let mut doctor = session.command(env::current_exe()?);
    doctor.arg("doctor").args(json.then_some("--json"));
    doctor.args(no_middleware.then_some("--no-middleware"));
    middleware::apply(&mut doctor, &Host::emulated(options.device.iwarp), &[]);
    supervisor.run(&mut doctor)
}

impl Findings {
    fn note(&mut self, code: &'static str, problem: impl Display, remedy: impl Display) {
        let (problem, remedy) = (format!("{problem:#}"), remedy.to_string());
        self.problems.push(Problem { code, problem, remedy });
    }

    fn check_devices(&mut self) {
        let functions = nic::pci_functions();
        if self.devices.is_empty() && functions.is_empty() {
            let remedy = "With --emulate, `doctor`, `selftest` and `run` need none.";
            self.note("no_nic", "there is no FastLinQ NIC", remedy);
        } else if self.devices.is_empty() {
            self.note(
                "no_rdma_device",
                format!("the FastLinQ at {} has no RDMA device", functions.join(", ")),
                "Run `sudo modprobe qedr`. If that is not enough, turn RDMA on in the NIC's \
                 firmware settings.",
            );
        }
        for nic in self.devices.clone() {
            let name = &nic.name;
            if nic.error.is_some() && !settings::invalid().is_empty() {
                continue;
            }
            if let Some(error) = &nic.error {
                self.note(
                    "unusable_device",
                    format!("{name}: {error}"),
                    "Install rdma-core and ibverbs-providers, run `sudo modprobe ib_uverbs`, and \
                     check that you may write to /dev/infiniband/uverbs*.",
                );
                continue;
            }
            if nic.port_active == Some(false) {
                let remedy = "Check the cable, and bring its interface up with `ip link set`.";
                self.note("port_down", format!("{name}'s port is down"), remedy);
            }
            if nic.protocol == Protocol::Roce && !nic.has_routable_gid() {
                let remedy = "Give its interface an IP address.";
                self.note("no_gid", format!("{name} has no RoCE v2 GID for an IP address"), remedy);
            }
            for Warning { code, problem, remedy } in health::warnings(&nic) {
                self.note(code, problem, remedy);
            }
            if nic.dpm == Some(false) {
                self.note(
                    "no_dpm",
                    format!("the kernel offers no DPM on {name}, so small sends are slower"),
                    "DPM needs room in the doorbell BAR for a window per CPU: enlarge the BAR in \
                     the NIC's firmware settings.",
                );
            }
        }
    }

    fn check_memlock(&mut self) {
        let applies = !self.emulated && !access::is_root();
        if let Some(bytes) = self.memlock_bytes.filter(|&bytes| applies && bytes < ENOUGH_MEMLOCK) {
            self.note(
                "low_memlock",
                format!("programs can register only {} KiB of memory", bytes >> 10),
                "Put `* - memlock unlimited` in /etc/security/limits.d/rdma.conf and log in again. \
                 For a service, set LimitMEMLOCK=infinity.",
            );
        }
    }

    fn check_settings(&mut self) {
        for mistyped in settings::mistyped() {
            self.note("unknown_setting", mistyped, "Correct the variable's name, or unset it.");
        }
        for invalid in settings::invalid() {
            let remedy =
                "Correct the value, or unset it. Until then this provider opens no device.";
            self.note("invalid_setting", invalid, remedy);
        }
    }

    /// Whether `qedr-rs run` would work.
    fn check_provider(&mut self, supervisor: &Supervisor, libibverbs: &Libibverbs) -> Result<bool> {
        if let Err(error) = libibverbs.ensure_supported() {
            self.note(
                "unsupported_libibverbs",
                error,
                "Upgrade qedr-rs, or use the stock provider.",
            );
            return Ok(false);
        }
        if !settings::invalid().is_empty() {
            return Ok(false);
        }
        let is_usable =
            |nic: &&Nic| self.devices.iter().any(|d| d.name == nic.name && d.error.is_none());
        let trial = Session::new(Provider::Ours, None).and_then(|session| {
            let nics = helper::survey(supervisor, &session)?;
            nics.iter().filter(is_usable).try_for_each(|nic| nic.ensure_served_by(Provider::Ours))
        });
        match trial {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => self.note(
                "provider_fails",
                error,
                "Install qedr-rs again. If that does not help, report it with this output.",
            ),
            Ok(()) => return Ok(true),
        }
        Ok(false)
    }

    fn check_configuration(&mut self, libibverbs: &Libibverbs) -> Result<()> {
        let files = libibverbs.config_directory.as_deref().map(DriverFiles::read).transpose()?;
        let Some(directory) = files.and_then(|files| files.enabled_directory()) else {
            return Ok(());
        };
        self.enabled = true;
        self.enabled_directory = Some(directory.canonicalize().unwrap_or(directory.clone()));
        let enabled: PathBuf = directory.join(PROVIDER.file_name);
        if fs::read(&enabled).ok().as_deref() != PROVIDER.contents().ok().as_deref() {
            let problem = format!("the enabled {} is not this command's build", enabled.display());
            self.note("stale_provider", problem, "Run `sudo qedr-rs enable` again.");
        }
        let mut served = self.devices.iter().filter(|nic| nic.error.is_none());
        if let Err(error) = served.try_for_each(|nic| nic.ensure_served_by(Provider::Ours)) {
            let remedy =
                "Unset RDMAV_DRIVERS and IBV_DRIVERS, and run `sudo qedr-rs enable` again.";
            self.note("enabled_but_unused", error, remedy);
        }
        Ok(())
    }

    /// Whether a job that is started from here would use the NIC, and this provider.
    fn check_middleware(&mut self, supervisor: &Supervisor) -> Result<()> {
        // Otherwise every stack would only repeat the NIC's own problem.
        let is_ready = |nic: &Nic| {
            nic.port_active == Some(true)
                && (nic.protocol == Protocol::Iwarp || nic.has_routable_gid())
        };
        if !self.devices.iter().any(is_ready) {
            return Ok(());
        }
        for stack in stacks::examine(supervisor, &self.devices)? {
            self.check_stack(&stack);
            self.middleware.push(stack);
        }
        Ok(())
    }

    fn check_stack(&mut self, stack: &Stack) {
        let transport = stack.transport.as_deref().unwrap_or_default();
        if let Some(error) = &stack.error {
            self.note("middleware_fails", format!("{stack} {error}"), stack.remedy());
        } else if stack.has_old_ucx {
            self.note(
                "old_ucx",
                format!("{stack} would use {transport}, as this NIC needs UCX 1.16 or later"),
                "Upgrade UCX, or use an MPI on libfabric.",
            );
        } else if stack.uses_rdma == Some(false) {
            let problem = format!("{stack} would use {transport}, and not the NIC");
            self.note("middleware_off_nic", problem, stack.remedy());
        }
        let is_on_stock = stack.provider.as_deref().map(Provider::of) == Some(Provider::Stock);
        if let Some(library) = stack.libibverbs.as_ref().filter(|_| self.enabled && is_on_stock) {
            self.note(
                "middleware_on_stock",
                format!("{stack} would get the stock provider from {}", library.display()),
                format!("{}.", configuration::USE_ENV),
            );
        }
    }
}

impl Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let enabled = if self.enabled { "enabled" } else { "not enabled" };
        writeln!(out, "qedr-rs      {}, {enabled} system-wide", self.version)?;
        let libibverbs = self.libibverbs.as_ref().map_or("missing".into(), Libibverbs::describe);
        writeln!(out, "libibverbs   {libibverbs}")?;
        let in_kib = |bytes| format!("{} KiB", bytes >> 10);
        writeln!(out, "memlock      {}", self.memlock_bytes.map_or("unlimited".into(), in_kib))?;

        for nic in &self.devices {
            let either = |fact, yes, no| match fact {
                Some(true) => yes,
                Some(false) => no,
                None => "unknown",
            };
            writeln!(out, "\n{nic}{}", if self.emulated { " (emulated)" } else { "" })?;
            match &nic.provider {
                Some(path) => {
                    writeln!(out, "  provider   {}, {}", Provider::of(path), path.display())
                }
                None => writeln!(out, "  provider   none"),
            }?;
            writeln!(out, "  port       {}", either(nic.port_active, "active", "down"))?;
            if let Some(index) = nic.gid_index {
                writeln!(out, "  GID index  {index}")?;
            }
            for (name, fact) in [("EDPM", nic.edpm), ("LDPM", nic.ldpm), ("atomics", nic.atomics)] {
                writeln!(out, "  {name:<10} {}", either(fact, "available", "not available"))?;
            }
            if let Some(shortcuts) = nic.shortcuts {
                let state = if shortcuts.on { "on" } else { "off" };
                writeln!(out, "  shortcuts  {state} with qedr-rs, because {}", shortcuts.reason)?;
            }
        }

        if !self.devices.is_empty() {
            let whose = if access::is_root() { "" } else { " (yours only; root sees all)" };
            let none = if self.processes.is_empty() { " none" } else { "" };
            writeln!(out, "\nProcesses that use a FastLinQ{whose}:{none}")?;
        }
        self.processes.iter().try_for_each(|process| process.describe(out))?;

        for stack in &self.middleware {
            stack.describe(out)?;
        }

        for Hint { hint, remedy, .. } in &self.hints {
            writeln!(out, "\nHint: {hint}.\n  {remedy}")?;
        }
        if self.problems.is_empty() {
            writeln!(out, "\nNo problem found.")?;
        }
        for Problem { problem, remedy, .. } in &self.problems {
            writeln!(out, "\nProblem: {problem}.\n  {remedy}")?;
        }
        Ok(())
    }
}
