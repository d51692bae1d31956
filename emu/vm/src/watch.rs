//! Counts, violations, logs and injected faults, for the guest's command alone.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use qedr_emu_api::config::Faults;
use qedr_emu_api::{Counters, Fault, Record, TALLY_SLOTS, Tallied, Violation};
use qedr_nic::Injector;
use qedr_nic::log::{self, VIOLATIONS_SHOWN};

/// The files of `--pcap`, `--record` and `--trace`.
#[derive(Default)]
pub struct Logs {
    pub pcap: Option<Log>,
    pub record: Option<Log>,
    pub trace: Option<Log>,
}

pub struct Log {
    /// Its option, with the file that the user named.
    pub name: String,
    pub file: File,
}

pub struct Watch {
    /// Until this is set, the guest is booting and only violations count.
    has_started: Arc<AtomicBool>,
    tally: [u64; TALLY_SLOTS],
    pub has_served: bool,
    faults: Injector,
    logs: Logs,
}

impl Watch {
    pub fn new(faults: &Faults, mut logs: Logs, has_started: Arc<AtomicBool>) -> Self {
        append(&mut logs.pcap, log::pcap_header);
        let faults = Injector::new(faults);
        Self { has_started, tally: [0; TALLY_SLOTS], has_served: false, faults, logs }
    }

    pub fn has_started(&self) -> bool {
        self.has_started.load(SeqCst)
    }

    pub fn counters(&self) -> Counters {
        Counters::from_tally(&self.tally)
    }

    pub fn count(&mut self, what: impl Tallied) {
        self.tally[what.slot()] += u64::from(self.has_started());
    }

    pub fn strikes(&mut self, fault: Fault) -> bool {
        self.has_started() && self.faults.strikes(fault)
    }

    /// Decides whether `fault` strikes at this opportunity, and counts it if so.
    pub fn inject(&mut self, fault: Fault) -> bool {
        let strikes = self.strikes(fault);
        if strikes {
            self.count(fault);
        }
        strikes
    }

    pub fn violation(&mut self, nic: usize, violation: Violation, details: fmt::Arguments) {
        self.tally[violation.slot()] += 1;
        if self.tally[violation.slot()] <= VIOLATIONS_SHOWN {
            complain(format_args!("qedr{nic}: violation {violation}: {details}"));
        }
    }

    pub fn observe(&mut self, record: impl Fn() -> Record) {
        if self.has_started() {
            append(&mut self.logs.record, || log::record_line(&record()));
            append(&mut self.logs.trace, || log::trace_line(&record()));
        }
    }

    pub fn capture(&mut self, frame: &[u8]) {
        append(&mut self.logs.pcap, || log::pcap_entry(frame));
    }
}

fn append(slot: &mut Option<Log>, entry: impl FnOnce() -> Vec<u8>) {
    if let Some(Log { name, file }) = slot
        && let Err(error) = file.write_all(&entry())
    {
        complain(format_args!("{name} stops here: {error}"));
        *slot = None;
    }
}

/// One write, so that the line stays whole beside the command's output.
fn complain(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("qedr-rs: {message}\n").as_bytes());
}
