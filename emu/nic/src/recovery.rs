//! Doorbell overflow: the NIC drops every doorbell until the kernel replays the recovery records.

use std::time::{Duration, Instant};

use qedr_emu_api::{Fault, Violation};

use crate::host::Host;

/// Linux waits 100 ms and repeats ten times. Starting sooner lets a test have many overflows, and
/// doubling the wait still covers a second.
const FIRST_WAIT: Duration = Duration::from_millis(1);
const REPLAYS: u32 = 11;
/// A provider writes its record a moment before or after the doorbell, so the two differ briefly.
const STALE_AFTER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Recovery {
    /// When the next replay is due, and how many there have been since the last overflow.
    next: Option<(Instant, u32)>,
}

/// Where a provider keeps a copy of a queue's last doorbell.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecoveryRecord {
    pub exists: bool,
    /// Unset until the provider maps the record, which holds zeros until then.
    pub address: Option<u64>,
    /// The count that it lacks, and since when.
    lacking: Option<(u32, Instant)>,
}

impl Recovery {
    /// Decides whether the NIC hears a doorbell.
    pub fn hears(&mut self, host: &mut dyn Host) -> bool {
        if !matches!(self.next, Some((_, 0))) {
            if !host.strikes(Fault::DroppedDoorbell) {
                return true;
            }
            self.next = Some((host.now() + FIRST_WAIT, 0));
        }
        host.count_fault(Fault::DroppedDoorbell);
        false
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next.map(|(deadline, _)| deadline)
    }

    /// Tells whether a replay is due, and if so plans the next.
    pub fn take_due(&mut self, now: Instant) -> bool {
        let Some((_, done)) = self.next.take_if(|(deadline, _)| *deadline <= now) else {
            return false;
        };
        self.next = (done + 1 < REPLAYS).then(|| (now + FIRST_WAIT * (1 << done), done + 1));
        true
    }
}

impl RecoveryRecord {
    pub fn read(&self, host: &dyn Host) -> Option<[u8; 8]> {
        match self.address {
            Some(address) => host.load(address).ok(),
            None => self.exists.then_some([0; 8]),
        }
    }

    /// Reports a record that goes on lacking the icid of its queue, or the count `rung`.
    pub fn judge(&mut self, host: &mut dyn Host, icid: u16, rung: u32, is_current: bool) {
        let now = host.now();
        self.lacking = match self.lacking.filter(|(count, _)| *count == rung) {
            _ if is_current => None,
            Some((_, since)) if now - since >= STALE_AFTER => {
                let details = format_args!("queue {icid} was rung with {rung}");
                host.violation(Violation::StaleRecoveryRecord, details);
                None
            }
            earlier => earlier.or(Some((rung, now))),
        };
    }
}
