//! The files of `--record`, `--trace` and `--pcap`, the same on every host.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use qedr_emu_api::{Record, Violation};

use crate::trace::describe;

/// Further violations of a kind are only counted.
const VIOLATIONS_SHOWN: u64 = 10;

/// Tells the user something, in one line.
pub type Complain = fn(fmt::Arguments);

pub struct Log {
    /// Its option, with the file that the user named.
    pub name: String,
    pub file: File,
}

#[derive(Default)]
pub struct Logs {
    pub pcap: Option<Log>,
    pub record: Option<Log>,
    pub trace: Option<Log>,
}

pub struct Writer {
    pub logs: Logs,
    pub complain: Complain,
}

/// Starts a capture of Ethernet frames.
pub fn pcap_header() -> Vec<u8> {
    [0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 65535, 1].map(u32::to_le_bytes).concat()
}

impl Writer {
    pub fn start_capture(&mut self) {
        append(&mut self.logs.pcap, self.complain, pcap_header);
    }

    pub fn capture<F: AsRef<[u8]>>(&mut self, frame: impl FnOnce() -> F) {
        append(&mut self.logs.pcap, self.complain, || pcap_entry(frame().as_ref()));
    }

    pub fn observe(&mut self, record: impl Fn() -> Record) {
        append(&mut self.logs.record, self.complain, || record_line(&record()));
        append(&mut self.logs.trace, self.complain, || trace_line(&record()));
    }

    /// `earlier` is how many of its kind there have been.
    pub fn violation(&self, nic: usize, kind: Violation, earlier: u64, details: fmt::Arguments) {
        if earlier < VIOLATIONS_SHOWN {
            (self.complain)(format_args!("qedr{nic}: violation {kind}: {details}"));
        }
    }
}

/// Writes an entry whole and at once: other processes share the file, and the program may exit as
/// soon as it sees the effect of what is logged.
fn append(slot: &mut Option<Log>, complain: Complain, entry: impl FnOnce() -> Vec<u8>) {
    if let Some(Log { name, file }) = slot
        && let Err(error) = file.write_all(&entry())
    {
        complain(format_args!("{name} stops here: {error}"));
        *slot = None;
    }
}

fn pcap_entry(frame: &[u8]) -> Vec<u8> {
    let (time, length) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len() as u32);
    let header = [time.as_secs() as u32, time.subsec_micros(), length, length];
    [header.map(u32::to_le_bytes).as_flattened(), frame].concat()
}

fn trace_line(record: &Record) -> Vec<u8> {
    let Record { pid, nic, kind, queue, offset, bytes } = record;
    format!("[{pid}] qedr{nic} {kind} {queue} +{offset:#x}: {}\n", describe(*kind, bytes)).into()
}

fn record_line(record: &Record) -> Vec<u8> {
    (serde_json::to_string(record).expect("a record is plain data") + "\n").into()
}
