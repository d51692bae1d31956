//! What the emulator tells the outside: counts, violations, `--record`, `--trace` and `--pcap`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;
use std::{fmt, process};

use nix::Result;
use qedr_emu_api::config::{PCAP_LINK, RECORD_LINK, TALLY_DIRECTORY};
use qedr_emu_api::{Counters, Record, RecordKind, TALLY_SLOTS, Tallied, Violation};

use crate::process::{complain, errno, memory};
use crate::run::Run;
use crate::wire::Datagram;

/// Further violations of a kind are only counted.
const VIOLATIONS_SHOWN: u64 = 10;

pub struct Output {
    pid: u32,
    tally: &'static [AtomicU64; TALLY_SLOTS],
    record: Option<Log>,
    trace: Option<Log>,
    pcap: Option<Log>,
}

/// A file that every process of the run appends whole entries to.
struct Log {
    /// Its option, with the file that the user named.
    name: String,
    file: File,
}

impl Output {
    pub fn new(run: &Run) -> Result<Self> {
        let Run { directory, config, .. } = run;
        let append = |link| File::options().append(true).open(directory.join(link));
        let named = |flag, link| {
            format!("{flag} {}", fs::read_link(directory.join(link)).unwrap_or_default().display())
        };
        let stderr = || io::stderr().as_fd().try_clone_to_owned().map(File::from);
        Ok(Self {
            pid: process::id(),
            tally: memory::map_counters(&new_tally(directory).map_err(errno)?)?,
            record: Log::new(
                named("--record", RECORD_LINK),
                config.record.then(|| append(RECORD_LINK)),
            )?,
            trace: Log::new("--trace".into(), config.trace.then(stderr))?,
            pcap: Log::new(named("--pcap", PCAP_LINK), config.pcap.then(|| append(PCAP_LINK)))?,
        })
    }

    /// Returns the count before.
    pub fn count(&self, what: impl Tallied) -> u64 {
        self.tally[what.slot()].fetch_add(1, Relaxed)
    }

    pub fn counters(&self) -> Counters {
        Counters::from_tally(&self.tally.each_ref().map(|count| count.load(Relaxed)))
    }

    pub fn violation(&mut self, nic: usize, violation: Violation, details: fmt::Arguments) {
        if self.count(violation) < VIOLATIONS_SHOWN {
            complain(format_args!("qedr{nic}: violation {violation}: {details}"));
        }
    }

    pub fn observe(&mut self, nic: usize, kind: RecordKind, queue: u16, offset: u32, bytes: &[u8]) {
        let pid = self.pid;
        Log::append(&mut self.record, || {
            let record = Record { pid, nic: nic as u8, kind, queue, offset, bytes: bytes.into() };
            (serde_json::to_string(&record).expect("a record is plain data") + "\n").into()
        });
        Log::append(&mut self.trace, || {
            let fields = qedr_nic::trace::describe(kind, bytes);
            format!("[{pid}] qedr{nic} {kind} {queue} +{offset:#x}: {fields}\n").into()
        });
    }

    pub fn capture(&mut self, datagram: &Datagram) {
        Log::append(&mut self.pcap, || {
            let frame = datagram.route.ethernet_frame(&datagram.bytes);
            let (time, length) =
                (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len() as u32);
            let header = [time.as_secs() as u32, time.subsec_micros(), length, length];
            [header.map(u32::to_le_bytes).as_flattened(), &frame].concat()
        });
    }
}

impl Log {
    fn new(name: String, file: Option<io::Result<File>>) -> Result<Option<Self>> {
        let file = file.transpose().inspect_err(|error| complain(format_args!("{name}: {error}")));
        Ok(file.map_err(errno)?.map(|file| Self { name, file }))
    }

    /// Writes at once, as the program may exit as soon as it sees the effect of what is logged.
    fn append(slot: &mut Option<Self>, entry: impl FnOnce() -> Vec<u8>) {
        if let Some(Self { name, file }) = slot
            && let Err(error) = file.write_all(&entry())
        {
            complain(format_args!("{name} stops here: {error}"));
            *slot = None;
        }
    }
}

/// A process id comes round again after `exec`, so the name has a second number.
fn new_tally(directory: &Path) -> io::Result<File> {
    let path = |number| directory.join(TALLY_DIRECTORY).join(format!("{}-{number}", process::id()));
    let is_taken = |file: &io::Result<File>| matches!(file, Err(error) if error.kind() == ErrorKind::AlreadyExists);
    let mut files = (0_u64..).map(|number| File::create_new(path(number)));
    files.find(|file| !is_taken(file)).expect("the numbers do not run out")
}
