//! The usual poll: successes, straight from the ring, while the NIC need not hear of them. It makes
//! no call. CQEs that follow each other for one queue share a lookup.

use qedr_hsi::{
    CQE_BYTES, RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use zerocopy::transmute;

use super::completion::{received, received_by_xrc};
use super::decode::Decoder;
use super::output::Output;
use super::state::{CqShared, CqState};
use super::table::{Handle, Queue, Row, Table};
use crate::hw::cq_ring::{RunReader, Written};
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::{prefetch, unlikely};
use crate::queue::ledger::{Ledger, SendEntry};

/// Fills `output` until it or the ring runs out. False if it stopped at work for a slow poll. Only
/// the variant `WITH_XRC` takes XRC CQEs, so that the other has more registers.
#[inline(always)]
pub fn fast_poll<const WITH_XRC: bool>(
    cq: &CqShared,
    state: &mut CqState,
    output: &mut impl Output,
) -> bool {
    if output.is_full() {
        return true;
    }
    let mut poll = FastPoll { run: state.quiet.reader(), table: &state.table, cq };
    let mut slot = match poll.run.peek() {
        Ok(slot) if !cq.arming().wants_evidence() => slot,
        Ok(_) => return false,
        Err(is_done) => return is_done,
    };
    let is_done = loop {
        let next = if slot.is_success(RdmaCqeType::REQUESTER) {
            poll.sends(slot, output)
        } else if slot.is_success(RdmaCqeType::RESPONDER_RQ) {
            poll.receives(slot, output)
        } else if slot.is_success(RdmaCqeType::RESPONDER_SRQ) {
            poll.shared_receives::<false>(slot, output)
        } else if WITH_XRC && slot.is_success(RdmaCqeType::RESPONDER_XRC_SRQ) {
            poll.shared_receives::<true>(slot, output)
        } else {
            give_up()
        };
        match next {
            Ok(next) => slot = next,
            Err(is_done) => break is_done,
        }
    };
    cq.ring.set_head(poll.run.position(), false);
    is_done
}

/// The CQE to go on with, or else whether the poll is done.
type Next<'a> = Result<Written<'a>, bool>;

#[inline(always)]
fn give_up<'a>() -> Next<'a> {
    unlikely();
    Err(false)
}

struct FastPoll<'a> {
    run: RunReader<'a>,
    table: &'a Table,
    cq: &'a CqShared,
}

impl<'a> FastPoll<'a> {
    #[inline(always)]
    fn pass_cqe(&mut self, output: &impl Output) -> Next<'a> {
        self.run.step();
        if output.is_full() { Err(true) } else { self.run.peek() }
    }

    /// Fetches the CQE that a reply will look for, and notes that the next reply's follows it.
    #[inline(always)]
    fn prepare_for_reply(&self, replies: &Option<Ledger<SendEntry>>) {
        if let Some(address @ 1..) = replies.as_ref().map(|ledger| ledger.next_cqe.load(Relaxed)) {
            prefetch(address as *const u8);
            self.cq.next_reply_cqe.store(address + CQE_BYTES, Relaxed);
        }
    }

    #[inline(always)]
    fn sends(&mut self, mut slot: Written<'a>, output: &mut impl Output) -> Next<'a> {
        let handle = Handle::in_slot(slot);
        let Some(Row { queue: Queue::Send(ledger), qp_num, .. }) =
            self.table.qp(handle.send_index(), handle)
        else {
            return give_up();
        };
        let mut sends = Decoder::for_sends(ledger, &ledger.polled, *qp_num);
        loop {
            let words = slot.words([true, false, false, false]);
            let cqe = RdmaCqeRequester { status: SendStatus::OK, ..transmute!(words) };
            if !sends.decode::<false>(cqe, output) {
                return give_up();
            }
            slot = self.pass_cqe(output)?;
            if !slot.is_success(RdmaCqeType::REQUESTER) || Handle::in_slot(slot) != handle {
                return Ok(slot);
            }
        }
    }

    #[inline(always)]
    fn receives(&mut self, mut slot: Written<'a>, output: &mut impl Output) -> Next<'a> {
        let handle = Handle::in_slot(slot);
        let Some(Row { queue: Queue::Receive(ledger), qp_num, replies, .. }) =
            self.table.qp(handle.receive_index(), handle)
        else {
            return give_up();
        };
        self.prepare_for_reply(replies);
        let mut receives = Decoder::for_receives(ledger, &ledger.polled, *qp_num);
        loop {
            if !receives.decode::<false>(success(slot, [false, false, true, false]), output) {
                return give_up();
            }
            slot = self.pass_cqe(output)?;
            if !slot.is_success(RdmaCqeType::RESPONDER_RQ) || Handle::in_slot(slot) != handle {
                return Ok(slot);
            }
        }
    }

    /// An SRQ has a poller for each CQ, so counting costs an atomic instruction. A run is decoded
    /// first and counted once, and what the SRQ never held is then left out.
    #[inline(always)]
    fn shared_receives<const IS_XRC: bool>(
        &mut self,
        mut slot: Written<'a>,
        output: &mut impl Output,
    ) -> Next<'a> {
        let kind = if IS_XRC { RdmaCqeType::RESPONDER_XRC_SRQ } else { RdmaCqeType::RESPONDER_SRQ };
        let id = |slot| success(slot, [false, false, false, IS_XRC]).rq_cons_or_srq_id.get();
        let (handle, first_id) = (Handle::in_slot(slot), id(slot));
        let row = match IS_XRC {
            true => self.table.xrc_srq(first_id),
            false => self.table.qp(handle.receive_index(), handle),
        };
        let Some(Row { queue: Queue::Srq(srq), qp_num, replies, .. }) = row else {
            return give_up();
        };
        self.prepare_for_reply(replies);
        let mut decoded = 0;
        let next = loop {
            let cqe = success(slot, [true, IS_XRC, true, IS_XRC]);
            output.push(match IS_XRC {
                true => received_by_xrc(&cqe),
                false => received(&cqe, cqe.srq_wr_id.get(), *qp_num),
            });
            decoded += 1;
            match self.pass_cqe(output) {
                Ok(next)
                    if next.is_success(kind)
                        && Handle::in_slot(next) == handle
                        && id(next) == first_id =>
                {
                    slot = next
                }
                next => break next,
            }
        };
        let strays = decoded - srq.complete(decoded);
        if strays > 0 {
            output.take_back(strays);
            return give_up();
        }
        next
    }
}

/// The `wanted` words of a responder's CQE that is known to be a success.
#[inline(always)]
fn success(slot: Written, wanted: [bool; 4]) -> RdmaCqeResponder {
    let (flags, status) = (slot.flags(), ReceiveStatus::OK);
    RdmaCqeResponder { flags, status, ..transmute!(slot.words(wanted)) }
}
