//! The one decoder: what a CQE completes, and how it moves its queue's counts.
//!
//! Each function has two variants. With `ANY` false it takes only the commonest CQEs, with no loop,
//! and changes nothing for the others. Either returns whether the CQE is used up. If not, it stays
//! where it is, and decoding it again goes on from the counts.

use qedr_hsi::{
    RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus,
};
use rdma_core_sys::verbs::IBV_WC_SUCCESS;

use super::completion::{received, send_status, sent};
use super::output::Output;
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::unlikely;
use crate::os::heap::Items;
use crate::queue::ledger::{Ledger, Polled, ReceiveEntry, SendEntry, Signal, is_within};

/// An SQ or an RQ, in a form that stays in registers while its CQEs are decoded.
pub struct Decoder<'a, Entry> {
    entries: Items<'a, Entry>,
    posted: u16,
    /// A copy of the count that the next success starts from: an SQ's `hw_cons`, an RQ's `sw_cons`.
    cons: u16,
    polled: &'a Polled,
    qp_num: u32,
}

impl<'a> Decoder<'a, SendEntry> {
    #[inline(always)]
    pub fn for_sends(ledger: &'a Ledger<SendEntry>, polled: &'a Polled, qp_num: u32) -> Self {
        let (posted, cons) = (ledger.posted.get(), polled.hw_cons.get());
        Self { entries: ledger.items(), posted, cons, polled, qp_num }
    }

    /// A requester's CQE is about every send up to its count.
    #[inline(always)]
    pub fn decode<const ANY: bool>(
        &mut self,
        cqe: RdmaCqeRequester,
        output: &mut impl Output,
    ) -> bool {
        let (end, is_success) = (cqe.sq_cons.get(), cqe.status == SendStatus::OK);
        // An error reaches back past added signals, as it would without them.
        let start = if is_success { self.cons } else { self.polled.sw_cons.get() };
        if !is_within(end, start, self.posted) {
            unlikely();
            return ANY;
        }
        let last = self.entries.at(end.wrapping_sub(1));
        let summary = last.summary();
        if is_success && summary.last_signaled() == start {
            // No send before the last one asked for a CQE, so there is nothing to say of them.
            if summary.has(Signal::Program) {
                if !output.push(sent(last, summary, IBV_WC_SUCCESS, self.qp_num)) {
                    return false;
                }
                self.polled.sw_cons.set(end);
                self.finish(end, false);
                return true;
            }
            if summary.has(Signal::Added) {
                self.finish(end, true);
                return true;
            }
        }
        unlikely();
        ANY && self.decode_each(start, end, cqe.status, output)
    }

    /// For errors, and for a NIC that writes one CQE for several signalled sends.
    fn decode_each(
        &mut self,
        mut count: u16,
        end: u16,
        status: SendStatus,
        output: &mut impl Output,
    ) -> bool {
        // With no room, going on would free slots that separate CQEs keep until the next poll.
        while count != end && !output.is_full() {
            let (entry, is_news) = (self.entries.at(count), count == self.cons);
            let summary = entry.summary();
            count = count.wrapping_add(1);
            // A flush is about every send, and any other error about the last.
            let is_about_it = count == end || status == SendStatus::WORK_REQUEST_FLUSHED_ERR;
            let status = if is_about_it { send_status(status) } else { IBV_WC_SUCCESS };
            let is_reported = summary.has(Signal::Program) || status != IBV_WC_SUCCESS;
            if is_reported {
                output.push(sent(entry, summary, status, self.qp_num));
            }
            if is_reported || count == end && !summary.has(Signal::Added) {
                self.polled.sw_cons.set(count);
            }
            if is_news {
                self.finish(count, summary.has(Signal::Added));
            }
        }
        count == end
    }

    /// The NIC is done with the sends up to `count`. This is where an added signal is consumed.
    #[inline(always)]
    fn finish(&mut self, count: u16, has_added_signal: bool) {
        if has_added_signal {
            self.polled.signals.set(self.polled.signals.get().wrapping_add(1));
        }
        self.cons = count;
        self.polled.hw_cons.set(count);
    }
}

impl<'a> Decoder<'a, ReceiveEntry> {
    #[inline(always)]
    pub fn for_receives(ledger: &'a Ledger<ReceiveEntry>, polled: &'a Polled, qp_num: u32) -> Self {
        let (posted, cons) = (ledger.posted.get(), polled.sw_cons.get());
        Self { entries: ledger.items(), posted, cons, polled, qp_num }
    }

    /// A flush is about every receive up to its count, and any other CQE about the next.
    #[inline(always)]
    pub fn decode<const ANY: bool>(
        &mut self,
        cqe: RdmaCqeResponder,
        output: &mut impl Output,
    ) -> bool {
        let is_flush = cqe.status == ReceiveStatus::WORK_REQUEST_FLUSHED_ERR;
        let end = if is_flush { cqe.rq_cons_or_srq_id.get() } else { self.cons.wrapping_add(1) };
        if !is_within(end, self.cons, self.posted) {
            unlikely();
            return ANY;
        }
        while self.cons != end {
            let wr_id = self.entries.at(self.cons).load(Relaxed);
            if !output.push(received(&cqe, wr_id, self.qp_num)) {
                return false;
            }
            self.cons = self.cons.wrapping_add(1);
            self.polled.sw_cons.set(self.cons);
        }
        true
    }
}

impl<Entry> Decoder<'_, Entry> {
    /// How many requests a CQE has shown to be finished.
    pub fn finished(&self) -> u16 {
        self.cons
    }
}
