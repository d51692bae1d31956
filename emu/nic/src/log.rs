//! The entries of `--record`, `--trace` and `--pcap`, the same on every host.

use std::time::SystemTime;

use qedr_emu_api::Record;

use crate::trace::describe;

/// Further violations of a kind are only counted.
pub const VIOLATIONS_SHOWN: u64 = 10;

/// Starts a capture of Ethernet frames.
pub fn pcap_header() -> Vec<u8> {
    [0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 65535, 1].map(u32::to_le_bytes).concat()
}

pub fn pcap_entry(frame: &[u8]) -> Vec<u8> {
    let (time, length) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), frame.len() as u32);
    let header = [time.as_secs() as u32, time.subsec_micros(), length, length];
    [header.map(u32::to_le_bytes).as_flattened(), frame].concat()
}

pub fn trace_line(record: &Record) -> Vec<u8> {
    let Record { pid, nic, kind, queue, offset, bytes } = record;
    format!("[{pid}] qedr{nic} {kind} {queue} +{offset:#x}: {}\n", describe(*kind, bytes)).into()
}

pub fn record_line(record: &Record) -> Vec<u8> {
    (serde_json::to_string(record).expect("a record is plain data") + "\n").into()
}
