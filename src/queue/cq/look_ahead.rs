//! All that a poster does with its CQ. It reads CQEs that nobody has polled, to learn that its
//! queue is idle, and it keeps its added signals within their allowance. It never waits.

use qedr_hsi::{CQE_BYTES, RdmaCqeRequester, RdmaCqeType};
use zerocopy::transmute;

use super::CompletionQueue;
use super::table::Handle;
use crate::hw::cq_ring::Position;
use crate::os::cpu::atomic::Ordering::{Acquire, Relaxed};
use crate::os::cpu::atomic::fence;
use crate::os::cpu::unlikely;
use crate::os::heap::Shared;
use crate::queue::ledger::{Counts, Polled};

/// The most CQEs that one post looks at.
const MOST_PER_POST: u32 = 64;
/// A program that will sleep on a CQ has mostly read an event by its QP's 64th send.
const WARM_UP_SENDS: u16 = 64;

/// One send queue's view of its CQ.
#[repr(C)]
pub struct LookAhead {
    cq: Shared<CompletionQueue>,
    /// The CQEs before it are of no more use to this queue.
    cursor: Position,
    /// Where it was before it passed the last CQE that was looked for.
    found_at: Position,
    handle: Handle,
    /// Signals added since RESET. The poller counts those that it has consumed.
    signals: u16,
    allowance: u16,
    /// Sends before the first added signal.
    warm_up: u16,
}

impl LookAhead {
    pub fn new(cq: &Shared<CompletionQueue>, handle: Handle) -> Self {
        let cursor = if cq.shared.stock_doorbells { Position::NEVER } else { Position::START };
        let warm_up = if cq.shared.has_channel { WARM_UP_SENDS } else { 0 };
        Self { cq: cq.clone(), cursor, found_at: cursor, handle, signals: 0, allowance: 0, warm_up }
    }

    /// Whether the ring shows that the sends up to `count` succeeded.
    #[inline(always)]
    pub fn find(&mut self, count: u16, counts: &Counts) -> bool {
        let ring = &self.cq.shared.ring;
        let mut position = self.cursor.max(ring.head());
        let mut left = MOST_PER_POST;
        while let Some(slot) = ring.written(position) {
            self.cursor = ring.advance(position, 1);
            if slot.is_success(RdmaCqeType::REQUESTER) && Handle::in_slot(slot) == self.handle {
                let cqe: RdmaCqeRequester = transmute!(slot.words([true, false, false, false]));
                if cqe.sq_cons == count {
                    self.found_at = position;
                    counts.next_cqe.store(slot.address() + CQE_BYTES, Relaxed);
                    // Once the head has passed a slot, the NIC may write it again as we read it.
                    fence(Acquire);
                    return ring.head() <= position;
                }
            }
            unlikely();
            (position, left) = (self.cursor, left - 1);
            if left == 0 {
                break;
            }
        }
        false
    }

    /// For a post that gives up, so that the next finds the same CQE.
    #[inline(always)]
    pub fn look_again(&mut self) {
        self.cursor = self.found_at;
    }

    /// Whether a queue that has `posted` sends may add a signal. `None` if that needs a call.
    #[inline(always)]
    pub fn take_credit<const MAY_CALL: bool>(
        &mut self,
        posted: u16,
        polled: &Polled,
    ) -> Option<bool> {
        let cq = &self.cq.shared;
        if !cq.arming().welcomes_signals() {
            return Some(false);
        }
        if self.signals.wrapping_sub(polled.signals.get()) >= self.allowance {
            unlikely();
            let is_warm = self.allowance > 0 || posted >= self.warm_up;
            if !is_warm || !cq.credits.has_free() {
                return Some(false);
            }
            match MAY_CALL.then(|| cq.credits.ask(self.allowance))? {
                0 => return Some(false),
                grant => self.allowance += grant,
            }
        }
        self.signals = self.signals.wrapping_add(1);
        Some(true)
    }

    /// The queue's CQEs must have left the ring. It keeps its allowance.
    pub fn restart(&mut self) {
        self.signals = 0;
    }
}

impl Drop for LookAhead {
    fn drop(&mut self) {
        // An added signal may have raised an event that the program has yet to read.
        if self.allowance > 0 {
            self.cq.shared.with_doorbell(|doorbell| doorbell.arming.expect_hidden_cqes());
        }
        self.cq.shared.credits.give_back(self.allowance);
    }
}
