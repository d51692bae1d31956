//! A CQ's state: what any thread may look at, and what its lock guards.

use super::arming::Status;
use super::backlog::Backlog;
use super::credits::SignalCredits;
use super::doorbell::CqDoorbell;
use super::table::Table;
use crate::hw::cpu::atomic::AtomicU32;
use crate::hw::cpu::atomic::Ordering::{Acquire, Release};
use crate::hw::cq_ring::{CqRing, Position};
use crate::hw::lock::Lock;
use crate::queue::counts::Tally;

/// What posts and empty polls read comes first, and shares a cache line.
#[repr(C)]
pub struct CqShared {
    pub ring: CqRing,
    /// The [`Status`] of the doorbell's arming.
    pub arming: AtomicU32,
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
    /// The head may move up to here with no doorbell.
    pub quiet_until: Position,
    pub table: Table,
    /// A consumer count that the NIC has heard. An arming may have told it a later one.
    pub reported: u32,
    pub backlog: Backlog,
    pub tally: Option<Tally>,
}
