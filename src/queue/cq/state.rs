//! A CQ's state: what any thread may look at, and what its lock guards.

use super::arming::Status;
use super::backlog::Backlog;
use super::credits::SignalCredits;
use super::doorbell::CqDoorbell;
use super::table::Table;
use crate::counts::tally::Tally;
use crate::hw::cq_ring::{CqRing, Run};
use crate::os::cpu::atomic::Ordering::{Acquire, Release};
use crate::os::cpu::atomic::{AtomicU32, AtomicUsize};
use crate::os::lock::Lock;

/// What posts and empty polls read comes first, and shares a cache line.
#[repr(C)]
pub struct CqShared {
    pub ring: CqRing,
    /// The [`Status`] of the doorbell's arming.
    pub arming: AtomicU32,
    /// The address of the slot, in another CQ, that the reply to the next receive is likely to read.
    pub next_reply_cqe: AtomicUsize,
    pub credits: SignalCredits,
    /// How many consumed CQEs the NIC need not hear of. With 0, each poll that consumes one rings.
    pub slack: u32,
    pub has_channel: bool,
    pub stock_doorbells: bool,
    /// Any thread may arm or read an event, even inside an extended poll, so it has its own lock.
    pub doorbell: Lock<CqDoorbell>,
}

impl CqShared {
    #[inline(always)]
    pub fn arming(&self) -> Status {
        Status(self.arming.load(Acquire))
    }

    /// Publishes the arming's status after `work`, and so after any doorbell that it rings.
    pub fn with_doorbell<R>(&self, work: impl FnOnce(&mut CqDoorbell) -> R) -> R {
        let mut doorbell = self.doorbell.lock();
        let result = work(&mut doorbell);
        self.arming.store(doorbell.arming.status().0, Release);
        result
    }
}

#[repr(C)]
pub struct CqState {
    /// From the head, as far as that may move with no doorbell. It is empty while there is a backlog.
    pub quiet: Run,
    pub table: Table,
    /// A consumer count that the NIC has heard. An arming may have told it a later one.
    pub reported: u32,
    pub backlog: Backlog,
    pub tally: Option<Tally>,
}

impl CqState {
    /// Rings if the NIC must hear of the head, and sets how far a fast poll may then go.
    #[inline(always)]
    pub(super) fn report(&mut self, cq: &CqShared) {
        let (CqShared { ring, slack, .. }, head) = (cq, cq.ring.head());
        let consumed = ring.count(head);
        if consumed.wrapping_sub(self.reported) >= (*slack).max(1) {
            self.reported =
                cq.with_doorbell(|doorbell| doorbell.report(ring, *slack, !cq.stock_doorbells));
        }
        let quiet = slack.saturating_sub(consumed.wrapping_sub(self.reported));
        self.quiet.aim(head, if self.backlog.is_empty() { quiet } else { 0 });
    }
}
