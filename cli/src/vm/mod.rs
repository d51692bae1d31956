//! `run --vm`: a command in a QEMU guest, on the real `qedr.ko` over the NIC model.
//!
//! This executable is also the guest's `init`: see [`guest`].

mod boot;
mod channel;
mod console;
pub mod guest;
mod initramfs;
mod job;
mod network;
mod qemu;
mod relay;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use qedr_emu_api::Stats;
use qedr_emu_api::config::KernelLimit;
use qedr_module::Kernel;
use qedr_vm::{Board, Hardware, Log, Logs, Settings};

use self::job::Job;
use self::qemu::Qemu;
use crate::emulation::Options;
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::{output, passes};

pub struct Outcome {
    pub ending: Ending,
    pub stats: Stats,
    /// What our provider counted in each process. The stock one counts nothing.
    pub provider_lines: Option<Vec<u8>>,
}

/// Runs `command` in a new guest. A kernel oops or warning is an error.
pub fn run(
    supervisor: &Supervisor,
    provider: Provider,
    options: &Options,
    command: &[OsString],
) -> Result<Outcome> {
    ensure!(cfg!(target_arch = "x86_64"), "--vm runs on x86-64 only");
    let settings = settings(options)?;
    let program = qemu::program()?;
    let mut job = Job::new(provider, command)?;
    let doorbells = passes::setting_for_model(&options.quirks);
    job.environment.extend(doorbells.map(|it| (it.name.into(), it.value.into())));
    let kernel = Kernel::find()?;
    let logs = logs(options)?;
    let modules = qedr_module::modules(&kernel, |make| {
        let ending = supervisor.run(make)?;
        supervisor.stop_if_interrupted()?;
        Ok(ending == Ending::SUCCESS)
    })?;
    let initramfs = initramfs::build(&job, &kernel, &modules)?;

    let (mut hardware, has_started) = (Hardware::default(), Arc::new(AtomicBool::new(false)));
    let board = Board::new(&settings, logs, Arc::clone(&has_started), &mut hardware)?;
    let (channel, theirs) = UnixStream::pair()?;
    let qemu = Qemu::start(&program, &kernel, initramfs, theirs, hardware)?;
    let board = thread::spawn(|| board.serve());
    let relayed = relay::run(channel, has_started);
    let remains = qemu.stop()?;
    let report = board.join().map_err(|_| anyhow!("the NIC model failed"))??;

    let relayed = relayed?;
    if let Some(trouble) = console::trouble(&remains.console) {
        bail!("the guest's kernel reported a fault:\n{trouble}");
    }
    let Some(ending) = relayed.ending else {
        bail!("the guest stopped before the command had ended\n{}", remains.last_words());
    };
    let library = relayed.provider.filter(|_| report.has_served);
    let stats = Stats { provider: library, counters: report.counters };
    let provider_lines = (provider == Provider::Ours).then_some(relayed.provider_lines);
    Ok(Outcome { ending, stats, provider_lines })
}

fn settings(options: &Options) -> Result<Settings> {
    let Options { device, quirks, faults, .. } = options;
    ensure!(!device.inert, "--inert needs --emulate, where the program can reach the NIC's rings");
    let is_of_card = |limit: &&_| {
        matches!(
            limit,
            KernelLimit::NoDpm
                | KernelLimit::NoAtomics
                | KernelLimit::KeepsQpNumbers
                | KernelLimit::LateQpNumbers
        )
    };
    if let Some(limit) = device.kernel.iter().find(|limit| !is_of_card(limit)) {
        let name = limit.to_possible_value().map(|value| value.get_name().to_owned());
        bail!("--kernel {} needs --emulate: the guest's is a real one", name.unwrap_or_default());
    }
    Ok(Settings { device: device.clone(), quirks: quirks.clone(), faults: faults.clone() })
}

fn logs(options: &Options) -> Result<Logs> {
    let stderr = || io::stderr().as_fd().try_clone_to_owned().map(File::from);
    let log = |flag, path: &Option<PathBuf>, create: fn(&Path) -> Result<File>| {
        let named = |path: &Path| {
            create(path).map(|file| Log { name: format!("{flag} {}", path.display()), file })
        };
        path.as_deref().map(named).transpose()
    };
    Ok(Logs {
        pcap: log("--pcap", &options.pcap, output::create_binary)?,
        record: log("--record", &options.record, output::create)?,
        trace: options
            .trace
            .then(stderr)
            .transpose()?
            .map(|file| Log { name: "--trace".into(), file }),
    })
}
