//! Counts, violations, logs and injected faults, for the guest's command alone.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use qedr_emu_api::config::Faults;
use qedr_emu_api::{Counters, Fault, Record, TALLY_SLOTS, Tallied, Violation};
use qedr_nic::Injector;
use qedr_nic::log::{Logs, Writer};

pub struct Watch {
    /// Until this is set, the guest is booting and only violations count.
    has_started: Arc<AtomicBool>,
    tally: [u64; TALLY_SLOTS],
    pub has_served: bool,
    faults: Injector,
    writer: Writer,
}

impl Watch {
    pub fn new(faults: &Faults, logs: Logs, has_started: Arc<AtomicBool>) -> Self {
        let mut writer = Writer { logs, complain };
        writer.start_capture();
        let faults = Injector::new(faults);
        Self { has_started, tally: [0; TALLY_SLOTS], has_served: false, faults, writer }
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
        self.writer.violation(nic, violation, self.tally[violation.slot()], details);
        self.tally[violation.slot()] += 1;
    }

    pub fn observe(&mut self, record: impl Fn() -> Record) {
        if self.has_started() {
            self.writer.observe(record);
        }
    }

    pub fn capture(&mut self, frame: &[u8]) {
        self.writer.capture(|| frame);
    }
}

/// One write, so that the line stays whole beside the command's output.
fn complain(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("qedr-rs: {message}\n").as_bytes());
}
