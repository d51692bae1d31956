//! How a poster learns that its queue is idle, so that it may burst.
//!
//! Only a CQE can show that. The stock provider learns of CQEs only when the program polls them,
//! and most programs poll late, or ask for a CQE on only one send in many. So they seldom burst.
//!
//! With the shortcuts, a poster helps itself in two ways:
//!
//! - It *looks ahead*: it reads CQEs that nobody has polled yet, for one of its own queue's.
//! - It *adds a signal*: it asks for a CQE that the program did not ask for, and never sees.
//!
//! A poster takes no lock of the CQ's and consumes no CQE, so it never waits.

use super::cq::{CompletionQueue, Handle};
use super::ledger::{Index, Indices};
use crate::hw::cq_ring::Position;
use crate::os::cpu::atomic::Ordering::Acquire;
use crate::os::cpu::atomic::fence;
use crate::os::cpu::unlikely;
use crate::os::heap::Shared;

/// The most CQEs that one post looks at.
const MOST_PER_POST: u32 = 64;
/// An added signal would wake a program that sleeps on the CQ. So on a CQ with a channel we wait this
/// many sends, by when such a program has usually read an event and so shown what it is.
const WARM_UP_SENDS: u16 = 64;

/// What a poster can tell of the requests that it has posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// A CQE has shown that all are finished.
    Idle,
    /// A CQE is still to come, and will tell a later post more.
    Busy,
    /// The latest ones asked for no CQE, so nothing will ever say when they are finished.
    Unknown,
}

/// One send queue's view of its CQ.
#[repr(C)]
pub struct IdleWatch {
    cq: Shared<CompletionQueue>,
    /// The CQEs before this are of no more use to this queue.
    cursor: Position,
    handle: Handle,
    /// How many signals it has added. The poller counts those that it has consumed.
    added_signals: Index,
    /// How many of them may wait to be polled: see [`credits`](super::credits).
    pub allowance: u16,
    /// How many sends must come before the first added signal.
    warm_up: u16,
    has_shortcuts: bool,
}

impl IdleWatch {
    pub fn new(cq: &Shared<CompletionQueue>, handle: Handle) -> Self {
        Self {
            cq: cq.clone(),
            cursor: cq.ring.head(),
            handle,
            added_signals: Index::default(),
            allowance: 0,
            warm_up: if cq.has_channel { WARM_UP_SENDS } else { 0 },
            has_shortcuts: cq.has_shortcuts,
        }
    }

    /// The queue ends at `tail`, and its latest request that asked for a CQE ends at `last_signal`.
    #[inline(always)]
    pub fn activity(&mut self, tail: Index, last_signal: Index, ledger: &Indices) -> Activity {
        let finished = ledger.polled.finished.get();
        if finished == tail {
            Activity::Idle
        } else if !self.has_shortcuts {
            Activity::Busy
        } else if !last_signal.is_within(finished, tail) {
            Activity::Unknown
        } else if !self.look_ahead_for(last_signal) {
            Activity::Busy
        } else if last_signal == tail {
            Activity::Idle
        } else {
            Activity::Unknown
        }
    }

    /// Whether the CQ's ring has a CQE which says that the sends before `index` succeeded.
    #[inline(always)]
    fn look_ahead_for(&mut self, index: Index) -> bool {
        let (ring, mut left) = (&self.cq.ring, MOST_PER_POST);
        let head = ring.head();
        let mut reader =
            ring.reader(if self.cursor.is_at_or_after(head) { self.cursor } else { head });
        while let Some(slot) = reader.peek() {
            let position = reader.position();
            reader.step();
            self.cursor = reader.position();
            if let Some(cqe) = slot.successful_sends()
                && Handle(cqe.qp_handle.get()) == self.handle
                && cqe.sq_cons == index.get()
            {
                // A poll on another CPU may have passed this slot since we read the head. The NIC
                // may then be writing it again, and our copy could be half old and half new. So we
                // read the head once more, and the fence keeps that after our loads of the slot.
                fence(Acquire);
                return position.is_at_or_after(ring.head());
            }
            unlikely();
            left -= 1;
            if left == 0 {
                break;
            }
        }
        false
    }

    /// Whether a signal may be added now. If so, it is counted.
    #[inline(always)]
    pub fn take_credit(&mut self, ledger: &Indices) -> bool {
        if !self.cq.welcomes_added_signals() {
            return false;
        }
        let unpolled = self.added_signals.since(ledger.polled.added_signals.get());
        if unpolled >= self.allowance && !self.enlarge_allowance(ledger) {
            return false;
        }
        self.added_signals = self.added_signals.next();
        true
    }

    #[cold]
    #[inline(never)]
    fn enlarge_allowance(&mut self, ledger: &Indices) -> bool {
        if ledger.posted.get().get() < self.warm_up {
            return false;
        }
        let grant = self.cq.credits.ask(self.allowance);
        (self.allowance, self.warm_up) = (self.allowance + grant, 0);
        grant > 0
    }

    /// The queue's CQEs must have left the ring. It keeps its allowance.
    pub fn restart(&mut self) {
        self.added_signals = Index::default();
    }
}
