//! Doorbell overflow: the NIC drops every doorbell until the kernel replays the recovery records.

use std::time::{Duration, Instant};

use qedr_emu_api::{Fault, Violation};
use qedr_hsi::{RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::transmute;

use crate::cq::Cq;
use crate::host::Host;
use crate::nic::Nic;
use crate::queue::{Queue, Wqe};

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
    fn read(&self, host: &dyn Host) -> Option<[u8; 8]> {
        host.load(self.address?).ok()
    }

    /// Reports a record that goes on lacking the count `rung`.
    fn judge(&mut self, host: &mut dyn Host, icid: u16, rung: u32, is_current: bool) {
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

impl Nic {
    pub(crate) fn replay(&mut self, host: &mut dyn Host) {
        host.count_fault(Fault::DoorbellReplay);
        for (_, cq) in &mut self.shared.cqs {
            replay_cq(host, cq);
        }
        for icid in self.qps.keys().copied().collect::<Vec<_>>() {
            self.with_qp(host, icid, |qp, env| {
                let (hears_sq, hears_rq) =
                    (qp.hears_sq(env.shared.iwarp), qp.hears_rq(env.shared.iwarp));
                if let Some(sq) = qp.sq.as_mut().filter(|_| hears_sq) {
                    replay_queue(env.host, sq);
                }
                if let Some(rq) = qp.rq.as_mut().filter(|_| hears_rq) {
                    replay_queue(env.host, rq);
                }
                qp.work(env);
            });
        }
    }
}

/// A count that is lower than the NIC's, or that no doorbell has given, has no effect.
fn replay_queue<W: Wqe>(host: &mut dyn Host, queue: &mut Queue<W>) {
    let Some(record) = queue.record.read(host) else { return };
    let [doorbell, _]: [RdmaPwmVal16Data; 2] = transmute!(record);
    let (value, posted) = (doorbell.value.get(), queue.posted());
    let is_ours = doorbell.icid == queue.id;
    if is_ours {
        queue.hear(value);
    }
    queue.record.judge(host, queue.id, posted.into(), value == posted && (is_ours || value == 0));
}

fn replay_cq(host: &mut dyn Host, cq: &mut Cq) {
    let Some(record) = cq.record.read(host) else { return };
    let doorbell: RdmaPwmVal32Data = transmute!(record);
    let (rung, is_behind) = (cq.consumed(), cq.is_behind(doorbell.value.get()));
    if doorbell.icid == cq.icid {
        cq.arm(host, doorbell.agg_flags);
    }
    cq.record.judge(host, cq.icid, rung, !is_behind);
}
