//! `qedr-rs selftest`.
//!
//! This process touches no NIC. For each [`link`], the [`runner`] starts a helper for one check on
//! one provider, and the helper does the [`work`] of one [`end`] or both.

mod checks;
mod conclusion;
mod end;
mod hosts;
mod link;
mod names;
mod peer;
mod ports;
mod report;
mod runner;
mod speed;
mod summary;
mod text;
mod work;

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::StringValueParser;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use qedr_emu_api::config::{Device, Faults, Quirks};
use qedr_emu_api::spelling::AnySpelling;

use self::checks::Check;
pub use self::conclusion::Conclusion;
use self::link::Link;
use self::names::{Names, Split};
pub use self::report::LinkReport;
use self::report::Report;
use self::runner::Runner;
pub use self::summary::{REQUEST_FOR_REPORT, Summary};
pub use self::work::work;
use crate::libibverbs::Libibverbs;
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::settings::{FAST_DOORBELLS, STOCK_DOORBELLS, Setting};
use crate::{emulation, nic, output, passes, settings, vm};

/// Longer than the link's retries, so that the NIC's own verdict comes first.
const HARDWARE_PATIENCE: u16 = 15;
/// The emulator's retries take at most their nominal 4.3 s.
const EMULATOR_PATIENCE: u16 = 6;
/// So that what is checked does not depend on how many CPUs there are.
const EMULATED_WINDOWS: u16 = 8;
/// Enough for the rings and buffers of 16 threads at each end.
const LOCKED_BYTES: u64 = 2 << 20;

/// The options that `enable` takes too.
#[derive(clap::Args)]
pub struct Options {
    /// One device, or two that can reach each other, of which the second may be any vendor's
    /// [default: the first two that are up]
    #[arg(long, value_name = "NAME[,NAME]", num_args = 1..)]
    #[arg(value_parser = Split(StringValueParser::new()))]
    device: Vec<Names<String>>,

    /// How long to wait for a completion; a check that takes several times as long is ended
    /// [default: 15, or 6 on the emulator]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<u16>,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Test two emulated NICs, which needs neither hardware nor root
    // The NIC model's options require the group, which allows one of its two hosts.
    #[arg(id = "emulator", long = "emulate", group = "emulate")]
    emulate: bool,

    /// Test in a QEMU guest with the real qedr.ko: between two emulated NICs, and with Soft-RoCE
    #[arg(long, group = "emulate", conflicts_with_all = ["listen", "connect"])]
    vm: bool,

    /// Also test between these devices
    #[arg(long, hide = true, value_delimiter = ',', conflicts_with_all = ["listen", "connect"])]
    second_link: Option<Vec<String>>,

    #[command(flatten)]
    options: Options,

    /// The GID table's entry to use [default: the first kind that works]
    #[arg(long, value_name = "N", value_parser = |text: &str| text.trim().parse::<u8>())]
    gid_index: Option<u8>,

    /// Wait for another host's --connect, on TCP port 18516 unless one is given
    #[arg(long, value_name = "ADDRESS[:PORT]", num_args = 0..=1, default_missing_value = "0.0.0.0")]
    listen: Option<String>,

    /// Test with another host, which runs --listen
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "listen")]
    connect: Option<String>,

    /// Run only these checks (comma-separated)
    #[arg(long, value_name = "NAME", num_args = 1..)]
    #[arg(value_parser = Split(AnySpelling::<Check>::default()))]
    check: Vec<Names<Check>>,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten, next_help_heading = "Emulated device")]
    emulated_device: Device,

    #[command(flatten, next_help_heading = "Emulated device")]
    quirks: Quirks,

    #[command(flatten, next_help_heading = "Injected faults")]
    faults: Faults,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    if arguments.vm {
        return run_in_guest(&arguments);
    }
    settings::warn_of_mistyped();
    let libibverbs = Libibverbs::find()?;
    libibverbs.ensure_supported()?;
    let (devices, asked_for) = (arguments.options.devices(), names::joined(&arguments.check));
    ensure!(
        devices.len() <= arguments.ends_here().into(),
        "--device takes two names, or one with --listen or --connect"
    );
    if !arguments.emulate {
        nic::ensure_any()?;
    }
    warn_of_low_memlock()?;

    // Before signals are held back, so that Ctrl-C ends the wait.
    let listened = arguments.listen.as_deref().map(hosts::listen);
    let other_host = listened.or(arguments.connect.as_deref().map(hosts::connect)).transpose()?;
    let patience = arguments.options.patience(arguments.emulate);
    let (wanted, patience) = match &other_host {
        Some(other_host) => hosts::agree_on(other_host, &asked_for, patience)?,
        None => (asked_for, patience),
    };
    let all = Check::value_variants().iter().copied();
    let checks = Vec::from_iter(all.filter(|check| wanted.is_empty() || wanted.contains(check)));

    let supervisor = Supervisor::new()?;
    let emulate = arguments.emulate.then(|| arguments.emulation());
    let shortcuts = Vec::from_iter(passes::setting_for_selftest());
    let runner =
        Runner::new(&supervisor, emulate.as_ref(), other_host.as_ref(), patience, shortcuts)?;
    let is_first = arguments.listen.is_none();
    let test = |devices: &Vec<_>| {
        Link::choose(&runner, devices, arguments.gid_index, is_first)?.test(&checks)
    };
    let links = [&devices].into_iter().chain(&arguments.second_link).map(test);
    let report = Report::new(libibverbs, links.collect::<Result<_>>()?);

    if arguments.json {
        output::print(format_args!("{}\n", serde_json::to_string_pretty(&report)?))?;
    } else {
        output::print(&report)?;
    }
    Ok(Ending::Code((!report.passed).into()))
}

/// Runs every check for `enable`. Its result is to hold for all programs, so the settings of the
/// user who runs it do not count.
pub struct Tester<'a> {
    with_shortcuts: Runner<'a>,
    without: Runner<'a>,
}

impl<'a> Tester<'a> {
    pub fn new(supervisor: &'a Supervisor, options: &Options) -> Result<Self> {
        ensure!(options.devices().len() <= 2, "--device takes one name or two");
        warn_of_low_memlock()?;
        let runner = |doorbells| {
            let settings = vec![doorbells, Setting { name: settings::DPM, value: "on" }];
            Runner::new(supervisor, None, None, options.patience(false), settings)
        };
        Ok(Self { with_shortcuts: runner(FAST_DOORBELLS)?, without: runner(STOCK_DOORBELLS)? })
    }

    /// One device is tested in loopback.
    pub fn test(&self, devices: &[String]) -> Result<LinkReport> {
        use Conclusion::*;
        let test =
            |runner| Link::choose(runner, devices, None, true)?.test(Check::value_variants());
        let report = test(&self.with_shortcuts)?;
        if matches!(report.conclusion, Passed | NoLink | WorseThanStock) {
            return Ok(report);
        }
        // The card will get stock's doorbells, with which most checks have not run yet.
        output::complain("That earns no pass, so testing again with stock's doorbells");
        let second = test(&self.without)?;
        Ok(if second.conclusion == WorseThanStock { second } else { report })
    }
}

/// Takes `15` or `15s`.
fn seconds(text: &str) -> Result<u16, &'static str> {
    let number = text.trim().trim_end_matches('s').trim_end().parse().ok();
    number.filter(|&seconds| seconds > 0).ok_or("expected whole seconds, from 1 to 65535")
}

/// It would fail checks on both providers, with an error that does not name it.
fn warn_of_low_memlock() -> Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    if limit < LOCKED_BYTES && !geteuid().is_root() {
        let (limit, needed) = (limit >> 10, LOCKED_BYTES >> 10);
        output::complain(format_args!(
            "qedr-rs: `ulimit -l` is {limit}, and some checks need {needed}; see `qedr-rs doctor`"
        ));
    }
    Ok(())
}

/// In the guest the NICs are a card like any other, so this same command tests them.
fn run_in_guest(arguments: &Arguments) -> Result<Ending> {
    let Arguments { gid_index, check, json, options: Options { device, timeout }, .. } = arguments;
    let (device, check) = (names::joined(device), names::joined(check));
    let mut options = Vec::from_iter(device.iter().map(|name| format!("--device={name}")));
    options.extend(device.is_empty().then(|| "--second-link=qedr0,rxe0".into()));
    options.extend(gid_index.map(|index| format!("--gid-index={index}")));
    options.extend(check.iter().map(|name| format!("--check={name}")));
    options.extend(timeout.map(|seconds| format!("--timeout={seconds}")));
    options.extend(json.then(|| "--json".into()));
    let mut command = vec![env::current_exe()?.into(), "selftest".into()];
    command.extend(options.into_iter().map(OsString::from));

    let supervisor = Supervisor::new()?;
    Libibverbs::find()?.ensure_supported()?;
    Ok(vm::run(&supervisor, Provider::Ours, &arguments.emulation(), &command)?.ending)
}

impl Options {
    pub fn devices(&self) -> Vec<String> {
        names::joined(&self.device)
    }

    fn patience(&self, starts_emulator: bool) -> Duration {
        let is_on_emulator = starts_emulator || qedr_emu_api::is_emulated();
        let usual = if is_on_emulator { EMULATOR_PATIENCE } else { HARDWARE_PATIENCE };
        Duration::from_secs(self.timeout.unwrap_or(usual).into())
    }
}

impl Arguments {
    fn ends_here(&self) -> u8 {
        if self.listen.is_some() || self.connect.is_some() { 1 } else { 2 }
    }

    fn emulation(&self) -> emulation::Options {
        let mut device = self.emulated_device.clone();
        device.dpm_windows.get_or_insert(EMULATED_WINDOWS);
        emulation::Options {
            nics: Some(self.ends_here()),
            device,
            quirks: self.quirks.clone(),
            faults: self.faults.clone(),
            ..Default::default()
        }
    }
}
