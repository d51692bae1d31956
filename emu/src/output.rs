//! What the emulator tells the outside: counts, violations, `--record`, `--trace` and `--pcap`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, process};

use nix::Result;
use qedr_emu_api::config::{PCAP_LINK, RECORD_LINK, SPOOL_EXTENSION, TALLY_DIRECTORY};
use qedr_emu_api::{Counters, Record, RecordKind, TALLY_SLOTS, Tallied, Violation};
use qedr_nic::log::{Log, Logs, Writer};

use crate::process::{complain, errno, memory};
use crate::run::Run;
use crate::wire::Datagram;

pub struct Output {
    pid: u32,
    tally: &'static [AtomicU64; TALLY_SLOTS],
    writer: Writer,
}

impl Output {
    pub fn new(run: &Run) -> Result<Self> {
        let Run { directory, config, .. } = run;
        let linked = |flag, link| {
            let link = directory.join(link);
            let name = format!("{flag} {}", fs::read_link(&link).unwrap_or_default().display());
            let open = |path: &Path| File::options().append(true).open(path);
            match open(&link) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    log(name, open(&link.with_extension(SPOOL_EXTENSION)))
                }
                file => log(name, file),
            }
        };
        let stderr = || io::stderr().as_fd().try_clone_to_owned().map(File::from);
        let logs = Logs {
            record: config.record.then(|| linked("--record", RECORD_LINK)).transpose()?,
            trace: config.trace.then(|| log("--trace".into(), stderr())).transpose()?,
            pcap: config.pcap.then(|| linked("--pcap", PCAP_LINK)).transpose()?,
        };
        let tally = memory::map_counters(&new_tally(directory).map_err(errno)?)?;
        Ok(Self { pid: process::id(), tally, writer: Writer { logs, complain } })
    }

    /// Returns the count before.
    pub fn count(&self, what: impl Tallied) -> u64 {
        self.tally[what.slot()].fetch_add(1, Relaxed)
    }

    pub fn counters(&self) -> Counters {
        Counters::from_tally(&self.tally.each_ref().map(|count| count.load(Relaxed)))
    }

    pub fn violation(&mut self, nic: usize, violation: Violation, details: fmt::Arguments) {
        self.writer.violation(nic, violation, self.count(violation), details);
    }

    pub fn observe(&mut self, nic: usize, kind: RecordKind, queue: u16, offset: u32, bytes: &[u8]) {
        let (pid, nic) = (self.pid, nic as u8);
        self.writer.observe(|| Record { pid, nic, kind, queue, offset, bytes: bytes.into() });
    }

    pub fn capture(&mut self, datagram: &Datagram) {
        self.writer.capture(|| datagram.route.ethernet_frame(&datagram.bytes));
    }
}

fn log(name: String, file: io::Result<File>) -> Result<Log> {
    let file = file.inspect_err(|error| complain(format_args!("{name}: {error}")));
    Ok(Log { name, file: file.map_err(errno)? })
}

/// A process id comes round again after `exec`, so the name has a second number.
fn new_tally(directory: &Path) -> io::Result<File> {
    let path = |number| directory.join(TALLY_DIRECTORY).join(format!("{}-{number}", process::id()));
    let is_taken = |file: &io::Result<File>| matches!(file, Err(error) if error.kind() == ErrorKind::AlreadyExists);
    let mut files = (0_u64..).map(|number| File::create_new(path(number)));
    files.find(|file| !is_taken(file)).expect("the numbers do not run out")
}
