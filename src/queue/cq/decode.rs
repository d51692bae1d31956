//! What one CQE completes.
//!
//! A CQE and a completion are not one to one. A send's CQE says "the first N sends are finished",
//! so it may stand for several completions, or for none if we added its signal. When a QP fails, one
//! CQE *flushes* a whole queue: every request that is left completes with an error. Linux decodes
//! them in `qedr_poll_cq_req` and `qedr_poll_cq_resp`.
//!
//! Handles and counts from the NIC are checked. A *stray* CQE, which is about no outstanding request,
//! completes nothing.

use std::mem::MaybeUninit;

use qedr_hsi::{
    RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::{IBV_WC_SUCCESS, ibv_wc};

use super::completion::{Completions, received, received_by_xrc, send_status, sent};
use super::table::{Flush, Name, Publish, Queue, Row, Table};
use crate::counts::tally::Tally;
use crate::hw::cq_ring::{Cqe, Slot};
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::unlikely;
use crate::queue::ledger::{Index, Mark, Progress, Summary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decoded {
    UsedUp,
    /// The completions are full, and the CQE stays where it is. Decoding it again goes on from there.
    NeedsRoom,
}

impl Table {
    /// Nearly all CQEs are one of three kinds of success. For each of those, the compiler drops all
    /// that concerns errors.
    #[inline(always)]
    pub fn decode_slot(&mut self, slot: Slot, when: Publish, out: &mut Completions) -> Decoded {
        if let Some(cqe) = slot.successful_sends() {
            self.sends(cqe, when, out)
        } else if let Some(cqe) = slot.successful_receive(RdmaCqeType::RESPONDER_RQ) {
            self.receives(cqe, when, out)
        } else if let Some(cqe) = slot.successful_receive(RdmaCqeType::RESPONDER_SRQ) {
            self.shared_receive(cqe, when, out)
        } else {
            unlikely();
            out.lend(
                #[inline(always)]
                |out| self.decode(slot.cqe(), when, out),
            )
        }
    }

    /// With no room at all, this uses up just the CQEs that no program could ever see.
    #[inline(never)]
    pub fn decode(&mut self, cqe: Cqe, when: Publish, out: &mut Completions) -> Decoded {
        match cqe.cqe_type() {
            RdmaCqeType::REQUESTER => self.sends(cqe.requester(), when, out),
            RdmaCqeType::RESPONDER_RQ => self.receives(cqe.responder(), when, out),
            RdmaCqeType::RESPONDER_SRQ => self.shared_receive(cqe.responder(), when, out),
            _ => self.xrc_receive(cqe.responder(), when, out),
        }
    }

    /// The CQE is about every send before its index.
    #[inline(always)]
    fn sends(&mut self, cqe: RdmaCqeRequester, when: Publish, out: &mut Completions) -> Decoded {
        let Some((row, tally)) = self.row_to_decode(Name::of_sends(&cqe), when) else {
            return nameless();
        };
        let (end, status) = (Index::from(cqe.sq_cons.get()), cqe.status);
        // Usually the last send alone asked for a CQE, and there is nothing to say of the others.
        if let Row { queue: Queue::Send(ledger), progress, qp_num, .. } = row
            && let (ledger, finished) = (ledger.view(), progress.finished)
            && status == SendStatus::OK
            && end.is_within(finished, ledger.posted.get())
            && let last = ledger.entry(end.previous())
            && let summary = last.summary()
            && summary.has(Mark::Signaled)
            && summary.previous_signal() == finished
        {
            if !summary.has(Mark::AddedSignal) {
                let Some(place) = out.next_place() else { return Decoded::NeedsRoom };
                place.write(sent(last, summary, IBV_WC_SUCCESS, *qp_num));
                progress.freed = end;
            }
            finish(progress, end, summary);
            if when == Publish::AtOnce {
                ledger.publish(*progress);
            }
            return Decoded::UsedUp;
        }
        unlikely();
        let decoded = out.lend(
            #[inline(always)]
            |out| each_send(row, end, status, out, tally),
        );
        if when == Publish::AtOnce {
            row.publish_progress();
        }
        decoded
    }

    /// A flush is about every receive up to its index, and any other CQE is about the next one.
    #[inline(always)]
    fn receives(&mut self, cqe: RdmaCqeResponder, when: Publish, out: &mut Completions) -> Decoded {
        let Some((row, tally)) = self.row_to_decode(Name::of_receives(&cqe), when) else {
            return nameless();
        };
        let Row { queue: Queue::Receive(ledger), progress, qp_num, flush, .. } = row else {
            return nameless();
        };
        let (ledger, mut index) = (ledger.view(), progress.freed);
        let is_flush = cqe.status == ReceiveStatus::WORK_REQUEST_FLUSHED_ERR;
        let end = if is_flush { cqe.rq_cons_or_srq_id.get().into() } else { index.next() };
        if is_flush && withhold(flush, end) {
            return Decoded::UsedUp;
        }
        if !end.is_within(index, ledger.posted.get()) {
            return stray(out);
        }
        while let Some(place) = out.next_place() {
            count(tally, received(place, &cqe, ledger.entry(index).load(Relaxed), *qp_num));
            index = index.next();
            progress.freed = index;
            if when == Publish::AtOnce {
                ledger.polled.freed.set(index);
            }
            if !is_flush || index == end {
                return Decoded::UsedUp;
            }
        }
        Decoded::NeedsRoom
    }

    /// The CQE is about one receive, and has its `wr_id`.
    #[inline(always)]
    fn shared_receive(
        &mut self,
        cqe: RdmaCqeResponder,
        when: Publish,
        out: &mut Completions,
    ) -> Decoded {
        let Some((row, tally)) = self.row_to_decode(Name::of_receives(&cqe), when) else {
            return nameless();
        };
        take_from_srq(
            row,
            when,
            out,
            #[inline(always)]
            |place, qp_num| count(tally, received(place, &cqe, cqe.srq_wr_id.get(), qp_num)),
        )
    }

    fn xrc_receive(
        &mut self,
        cqe: RdmaCqeResponder,
        when: Publish,
        out: &mut Completions,
    ) -> Decoded {
        let name = self.name_of_xrc_srq(&cqe);
        let Some((row, tally)) = self.row_to_decode(name, when) else { return nameless() };
        take_from_srq(row, when, out, |place, _| count(tally, received_by_xrc(place, &cqe)))
    }
}

/// Goes through the sends before `end` one at a time: for errors, and for a CQE that covers several
/// signaled sends.
#[inline(never)]
fn each_send(
    row: &mut Row,
    end: Index,
    status: SendStatus,
    out: &mut Completions,
    tally: &mut Option<Tally>,
) -> Decoded {
    let Row { queue: Queue::Send(ledger), progress, qp_num, flush, .. } = row else {
        return nameless();
    };
    let ledger = ledger.view();
    let is_flush = status == SendStatus::WORK_REQUEST_FLUSHED_ERR;
    if is_flush && withhold(flush, end) {
        return Decoded::UsedUp;
    }
    // An error starts at `freed`, so that a flush covers the same sends as without added signals.
    let mut index = if status == SendStatus::OK { progress.finished } else { progress.freed };
    if !end.is_within(index, ledger.posted.get()) {
        return stray(out);
    }
    while index != end {
        if out.is_full() {
            return Decoded::NeedsRoom;
        }
        let (entry, was_unfinished) = (ledger.entry(index), index == progress.finished);
        let summary = entry.summary();
        index = index.next();
        // A flush is about every send, and any other error is about the last.
        let status = if is_flush || index == end { send_status(status) } else { IBV_WC_SUCCESS };
        let is_ours = summary.has(Mark::AddedSignal);
        let is_reported = summary.has(Mark::Signaled) && !is_ours || status != IBV_WC_SUCCESS;
        if let Some(place) = is_reported.then(|| out.next_place()).flatten() {
            count(tally, place.write(sent(entry, summary, status, *qp_num)));
        }
        if is_reported || index == end && !is_ours {
            progress.freed = index;
        }
        if was_unfinished {
            finish(progress, index, summary);
        }
    }
    Decoded::UsedUp
}

/// `complete` is given a place for the completion, and the number of the row's QP.
#[inline(always)]
fn take_from_srq(
    row: &mut Row,
    when: Publish,
    out: &mut Completions,
    complete: impl FnOnce(&mut MaybeUninit<ibv_wc>, u32),
) -> Decoded {
    let Row { queue: Queue::Srq { ledger, is_first_cq }, progress, qp_num, .. } = row else {
        if let Queue::LeavingSrq(ledger) = &row.queue {
            ledger.free_up_to(1, false);
        }
        return nameless();
    };
    let (ledger, is_first_cq) = (&**ledger, *is_first_cq);
    if !ledger.holds_more_than(progress.freed.get().into()) {
        return stray(out);
    }
    let Some(place) = out.next_place() else { return Decoded::NeedsRoom };
    complete(place, *qp_num);
    match when {
        Publish::AtOnce => ledger.free(1, is_first_cq),
        Publish::AfterDoorbell => progress.freed = progress.freed.next(),
    }
    Decoded::UsedUp
}

/// Counts a completion if it is an error, and the user wants counts.
#[inline(always)]
fn count(tally: &mut Option<Tally>, completion: &ibv_wc) {
    if completion.status != IBV_WC_SUCCESS
        && let Some(tally) = tally
    {
        tally.add_error(completion.status);
    }
}

/// The NIC is done with the sends before `end`, of which the last has this summary.
#[inline(always)]
fn finish(progress: &mut Progress, end: Index, last: Summary) {
    progress.finished = end;
    if last.has(Mark::AddedSignal) {
        progress.added_signals = progress.added_signals.next();
    }
}

/// Keeps a flush of the requests before `end` from the program, if flushes are hidden.
#[inline(always)]
fn withhold(flush: &mut Flush, end: Index) -> bool {
    if *flush != Flush::Shown {
        *flush = Flush::Withheld(end.get());
    }
    *flush != Flush::Shown
}

/// For a CQE that names no queue.
#[inline(always)]
fn nameless() -> Decoded {
    unlikely();
    Decoded::UsedUp
}

/// Only a poll with room drops a stray. Armings and sweeps have none and keep it, so they do not
/// change when it is judged.
#[inline(always)]
fn stray(out: &Completions) -> Decoded {
    unlikely();
    if out.is_full() { Decoded::NeedsRoom } else { Decoded::UsedUp }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use qedr_hsi::RdmaCqeRequesterStatusEnum as SendStatus;
    use rdma_core_sys::verbs::*;

    use crate::example::{Example, inline_send, unsignaled};

    /// Sends 1 to 4 are outstanding, and all but the second are signaled.
    fn four_sends() -> Example {
        let mut qp = Example::new();
        for id in 1..=4 {
            let send = inline_send(id, b"ping");
            qp.post(if id == 2 { unsignaled(send) } else { send }).unwrap();
        }
        qp
    }

    #[test]
    fn one_cqe_completes_every_signaled_send_before_its_index() {
        let mut qp = four_sends();
        qp.nic_finishes_sends(3);
        assert_eq!(qp.poll(), [1, 3]);
    }

    #[test]
    fn a_cqe_that_does_not_fit_is_taken_up_by_the_next_poll() {
        let mut qp = four_sends();
        qp.nic_finishes_sends(4);
        let polls = [(); 3].map(|()| qp.poll_for(2).len());
        assert_eq!(polls, [2, 1, 0]);
    }

    #[test]
    fn an_error_is_about_the_last_send_and_a_flush_about_all_that_are_left() {
        let mut qp = four_sends();
        qp.nic_writes_send_cqe(2, SendStatus::REMOTE_ACCESS_ERR);
        qp.nic_writes_send_cqe(4, SendStatus::WORK_REQUEST_FLUSHED_ERR);
        let flushed = IBV_WC_WR_FLUSH_ERR;
        let expected =
            [(1, IBV_WC_SUCCESS), (2, IBV_WC_REM_ACCESS_ERR), (3, flushed), (4, flushed)];
        assert_eq!(qp.poll_for(8), expected);
    }

    #[test]
    fn a_cqe_for_sends_that_were_never_posted_completes_nothing() {
        let mut qp = four_sends();
        qp.nic_finishes_sends(5);
        qp.nic_finishes_sends(1);
        assert_eq!(qp.poll(), [1]);
    }
}
