//! Where `ibv_get_cq_event` leaves word of an event, for the next holder of the CQ's lock.
//!
//! A program that has read an event is about to arm the CQ or to poll it, and either takes the lock.
//! Nothing needs to know of the event before then, so it need not cost a lock of its own.
//!
//! Two threads that leave word at the same moment may be counted as one. That errs towards a spare
//! event, as all the rules of [`arming`](crate::queue::arming) do.

use crate::os::cpu::atomic::AtomicU8;
use crate::os::cpu::atomic::Ordering::{Acquire, Relaxed, Release};

/// An event must be seen to at once, under the lock.
const CLOSED: u8 = 0;
const EMPTY: u8 = 1;
const FULL: u8 = 2;

pub struct Mailbox(AtomicU8);

impl Mailbox {
    pub fn closed() -> Self {
        Self(AtomicU8::new(CLOSED))
    }

    /// False if it is closed or full.
    #[inline(always)]
    pub fn leave_event(&self) -> bool {
        self.0.load(Acquire) == EMPTY && (self.0.store(FULL, Release), true).1
    }

    #[inline(always)]
    pub fn has_event(&self) -> bool {
        self.0.load(Acquire) == FULL
    }

    /// Leaves a full one as it is, for the holder of the lock to empty.
    pub fn close_if_empty(&self) {
        let _ = self.0.compare_exchange(EMPTY, CLOSED, Release, Relaxed);
    }

    /// For the holder of the lock.
    #[inline(always)]
    pub fn empty(&self, is_open: bool) {
        self.0.store(if is_open { EMPTY } else { CLOSED }, Release);
    }
}
