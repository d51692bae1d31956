//! All that a poster does with its CQ. It reads CQEs that nobody has polled, to learn that its
//! queue is idle, and it keeps its added signals within their allowance. It never waits.

use qedr_hsi::{RdmaCqeRequester, RdmaCqeType};
use zerocopy::transmute;

use super::CompletionQueue;
use super::table::Handle;
use crate::hw::cpu::atomic::Ordering::Acquire;
use crate::hw::cpu::atomic::fence;
use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::Position;
use crate::hw::heap::Shared;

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
    handle: Handle,
    /// Signals added since RESET. The poller counts those that it has consumed.
    signals: u16,
    allowance: u16,
    /// Sends before the first added signal.
    warm_up: u16,
}

/// Whether a send may add a signal.
#[derive(PartialEq, Eq)]
pub enum Credit {
    Available,
    /// Only after [`LookAhead::ask_for_credits`].
    MustAsk,
    Refused,
}

impl LookAhead {
    pub fn new(cq: &Shared<CompletionQueue>, handle: Handle) -> Self {
        let cursor = if cq.shared.stock_doorbells { Position::NEVER } else { Position::START };
        let warm_up = if cq.shared.has_channel { WARM_UP_SENDS } else { 0 };
        Self { cq: cq.clone(), cursor, handle, signals: 0, allowance: 0, warm_up }
    }

    /// Whether the ring shows that the sends up to `count` succeeded, and where to look next time.
    #[inline(always)]
    pub fn find(&self, count: u16) -> (bool, Position) {
        let ring = &self.cq.shared.ring;
        let mut next = self.cursor.max(ring.head());
        for _ in 0..MOST_PER_POST {
            let Some(slot) = ring.written(next) else { break };
            let position = next;
            next = ring.advance(position, 1);
            if slot.is_success(RdmaCqeType::REQUESTER) && Handle::in_slot(slot) == self.handle {
                let cqe: RdmaCqeRequester = transmute!(slot.words([true, false, false, false]));
                if cqe.sq_cons == count {
                    // Once the head has passed a slot, the NIC may write it again as we read it.
                    fence(Acquire);
                    return (ring.head() <= position, next);
                }
            }
        }
        (false, next)
    }

    #[inline(always)]
    pub fn move_to(&mut self, cursor: Position) {
        self.cursor = cursor;
    }

    /// For a queue that has `posted` sends, and whose poller has `consumed` added signals.
    #[inline(always)]
    pub fn credit(&self, posted: u16, consumed: u16) -> Credit {
        let cq = &self.cq.shared;
        if !cq.arming().welcomes_signals() {
            return Credit::Refused;
        }
        if self.signals.wrapping_sub(consumed) < self.allowance {
            return Credit::Available;
        }
        unlikely();
        let is_warm = self.allowance > 0 || posted >= self.warm_up;
        if is_warm && cq.credits.has_free() { Credit::MustAsk } else { Credit::Refused }
    }

    #[cold]
    #[inline(never)]
    pub fn ask_for_credits(&mut self) -> bool {
        let grant = self.cq.shared.credits.ask(self.allowance);
        self.allowance += grant;
        grant > 0
    }

    #[inline(always)]
    pub fn use_credit(&mut self) {
        self.signals = self.signals.wrapping_add(1);
    }

    /// The queue's CQEs must have left the ring. It keeps its allowance.
    pub fn restart(&mut self) {
        self.signals = 0;
    }
}

impl Drop for LookAhead {
    fn drop(&mut self) {
        self.cq.shared.credits.give_back(self.allowance);
    }
}
