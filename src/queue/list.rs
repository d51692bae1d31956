//! Posting several sends at once.
//!
//! The requests of a list are first *staged*: they are written to the ring, but nobody is told. One
//! doorbell then posts them all. Until then a list can still be abandoned, which is how an
//! `ibv_wr_*` batch posts all of its requests or none.

use super::request::Request;
use super::send::{SendQueue, Tail, count_burst, count_doorbell, count_if_small, write};
use super::wqe::Wqe;
use crate::counts::tally::Count;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;

/// Where the queue ended before a list was staged.
#[derive(Clone, Copy)]
pub struct ListStart {
    tail: Tail,
    ring_offset: usize,
}

impl SendQueue {
    #[inline(always)]
    pub fn start_list(&self) -> ListStart {
        ListStart { tail: self.tail, ring_offset: self.ring.offset() }
    }

    /// Stages one request, or changes nothing.
    #[inline(always)]
    pub fn stage(&mut self, request: Request) -> Result<(), Refusal> {
        let (ledger, tail) = (self.ledger.view(), self.tail);
        let wqe = Wqe::new(request, &self.encoding)?;
        ledger.check_room(tail.index, self.limit)?;
        self.tail = write(&wqe, tail, &ledger, &mut self.ring);
        Ok(())
    }

    /// Forgets the requests that were staged after `start`.
    pub fn abandon_list(&mut self, start: ListStart) {
        self.tail = start.tail;
        self.ring.seek(start.ring_offset);
    }

    /// Posts what was staged after `start`.
    ///
    /// If a poll has shown that the queue is idle, the first request may go by a burst, as it does on
    /// the stock provider. So `burst_head` is then called, to give it to [`Self::burst_head`].
    #[inline(always)]
    pub fn post_list(&mut self, start: ListStart, burst_head: impl FnOnce(&mut Self) -> bool) {
        let mut staged = self.tail.index.since(start.tail.index);
        if staged == 0 {
            return;
        }
        self.ledger.posted.set(self.tail.index);
        if self.ledger.polled.finished.get() == start.tail.index && burst_head(self) {
            staged -= 1;
        }
        if staged > 0 {
            self.ring_doorbell(self.tail.index);
        }
        if let Some(tally) = &mut self.tally {
            unlikely();
            if staged > 0 {
                count_doorbell(tally, Count::List, staged);
            }
            let mut index = start.tail.index;
            while index != self.tail.index {
                count_if_small(tally, self.ledger.view().entry(index).summary(), &self.encoding);
                index = index.next();
            }
        }
    }

    /// Sends `head`, which was staged at `start`, by a burst. False if it cannot go that way.
    #[inline(always)]
    pub fn burst_head(&mut self, start: ListStart, head: Request) -> bool {
        let Ok(wqe) = Wqe::new(head, &self.encoding) else { return false };
        let is_burst = self.bursts.can_carry(&wqe) && self.burst(&wqe, start.tail);
        if let Some(tally) = self.tally.as_mut().filter(|_| is_burst) {
            count_burst(tally, wqe.is_inline());
        }
        is_burst
    }
}
