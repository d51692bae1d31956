//! `qedr-rs selftest`: chooses the two ends, runs each round on its provider, and reports.

mod checks;
mod end;
mod latency;
mod peer;
mod report;

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qedr_emu_api::config::{Device, Faults};

use self::checks::Doorbell;
pub use self::end::work;
use self::end::{Ends, Job, Round};
use self::report::Report;
use crate::libibverbs::Libibverbs;
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{emulation, helper};

const DEFAULT_PORT: u16 = 18516;

#[derive(clap::Args)]
pub struct Arguments {
    /// Test two emulated NICs, which needs neither hardware nor root
    #[arg(long)]
    emulate: bool,

    /// One device, or two that can reach each other [default: the first two that are up]
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',')]
    device: Vec<String>,

    /// The GID table's entry to use [default: the best RoCE v2 one]
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,

    /// Wait for another host's --connect, on TCP port 18516 unless one is given
    #[arg(long, value_name = "ADDRESS[:PORT]", num_args = 0..=1, default_missing_value = "0.0.0.0")]
    listen: Option<String>,

    /// Test with another host, which runs --listen
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "listen")]
    connect: Option<String>,

    #[command(flatten, next_help_heading = "Emulated device")]
    emulated_device: Device,

    #[command(flatten, next_help_heading = "Injected faults")]
    faults: Faults,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    crate::settings::warn_of_mistyped();
    let libibverbs = Libibverbs::find()?;
    libibverbs.ensure_supported()?;
    let ends = match (&arguments.listen, &arguments.connect) {
        (Some(_), _) => Ends::Second,
        (_, Some(_)) => Ends::First,
        _ => Ends::Both,
    };
    let local_ends = if ends == Ends::Both { 2 } else { 1 };
    ensure!(
        arguments.device.len() <= local_ends.into(),
        "--device takes two names, or one with --listen or --connect"
    );
    if !arguments.emulate {
        crate::nic::ensure_any()?;
    }
    let emulate = arguments.emulate.then(|| emulation::Options {
        nics: Some(local_ends),
        device: arguments.emulated_device.clone(),
        faults: arguments.faults.clone(),
        ..Default::default()
    });

    // Before signals are held back, so that Ctrl-C ends the wait.
    let other_host = meet_other_host(&arguments)?;
    let supervisor = Supervisor::new()?;
    let round = |provider, doorbells: &[Doorbell]| -> Result<Round> {
        let uses_dpm = doorbells != [Doorbell::Plain];
        let job = Job {
            provider,
            ends,
            devices: arguments.device.clone(),
            gid_index: arguments.gid_index,
            doorbells: doorbells.into(),
            times: uses_dpm,
        };
        let session = Session::new(provider, emulate.as_ref())?;
        let mut command = helper::command(&session, "selftest")?;
        command.arg(serde_json::to_string(&job)?).env_remove("QEDR_RS_DPM");
        command.envs((!uses_dpm).then_some(("QEDR_RS_DPM", "off")));
        if let Some(stream) = &other_host {
            command.stdin(OwnedFd::from(stream.try_clone()?));
        }
        helper::ask(&supervisor, &mut command)
    };

    let plain = round(Provider::Ours, &[Doorbell::Plain])?;
    let dpm = round(Provider::Ours, &[Doorbell::Ldpm, Doorbell::Edpm]);
    supervisor.stop_if_interrupted()?;
    let stock = round(Provider::Stock, &[Doorbell::Ldpm, Doorbell::Edpm]);
    supervisor.stop_if_interrupted()?;

    let report = Report { libibverbs, two_hosts: other_host.is_some(), plain, dpm, stock };
    crate::output::print(&report)?;
    Ok(Ending::Code(report.has_failed().into()))
}

fn meet_other_host(arguments: &Arguments) -> Result<Option<TcpStream>> {
    let stream = if let Some(address) = &arguments.listen {
        let listener = TcpListener::bind(&resolve(address)?[..])
            .with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("Waiting for `qedr-rs selftest --connect` on {}", listener.local_addr()?);
        listener.accept()?.0
    } else if let Some(host) = &arguments.connect {
        let attempts = resolve(host)?.into_iter();
        let mut attempts =
            attempts.map(|to| TcpStream::connect_timeout(&to, Duration::from_secs(10)));
        let first = attempts.next().context("the host has no address")?;
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error)).with_context(|| {
            format!("cannot reach {host}, where `qedr-rs selftest --listen` must run first")
        })?
    } else {
        return Ok(None);
    };
    stream.set_nodelay(true)?;
    Ok(Some(stream))
}

fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let addresses = text.to_socket_addrs().or_else(|_| (text, DEFAULT_PORT).to_socket_addrs());
    Ok(addresses.with_context(|| format!("cannot find {text}"))?.collect())
}
