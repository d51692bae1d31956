//! The usual poll: successes, straight from the ring, while the NIC need not hear of them. It makes
//! no call. CQEs that follow each other for one queue share a lookup.

use qedr_hsi::{
    RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use zerocopy::transmute;

use super::completion::{Output, received, received_by_xrc};
use super::decode::Decoder;
use super::state::{CqShared, CqState};
use super::table::{Handle, Queue, Row, Table};
use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::{Run, Written};

/// Fills `output` until it or the ring runs out. False if it stopped at work for a slow poll.
#[inline(always)]
pub fn fast_poll(cq: &CqShared, state: &mut CqState, output: &mut impl Output) -> bool {
    let (head, has_backlog) = cq.ring.head_and_backlog();
    if has_backlog || cq.arming().wants_evidence() {
        unlikely();
        return false;
    }
    let mut poll = FastPoll { run: cq.ring.run(head, state.quiet_until), table: &state.table };
    let is_done = poll.take_all(output).is_some();
    cq.ring.set_head(poll.run.position(), false);
    is_done
}

struct FastPoll<'a> {
    run: Run<'a>,
    table: &'a Table,
}

impl<'a> FastPoll<'a> {
    #[inline(always)]
    fn take_all(&mut self, output: &mut impl Output) -> Option<()> {
        while !output.is_full() {
            let Some(slot) = self.run.peek() else {
                return (!self.run.is_over()).then_some(());
            };
            if slot.is_success(RdmaCqeType::REQUESTER) {
                self.sends(slot, output)?;
            } else if slot.is_success(RdmaCqeType::RESPONDER_RQ) {
                self.receives(slot, output)?;
            } else {
                self.shared_receives(slot, output)?;
            }
        }
        Some(())
    }

    /// Passes a CQE. Gives the next, if there is room for it and it is a like success of that QP.
    #[inline(always)]
    fn next_of(
        &mut self,
        handle: Handle,
        kind: RdmaCqeType,
        output: &impl Output,
    ) -> Option<Written<'a>> {
        self.run.step();
        if output.is_full() {
            return None;
        }
        self.run.peek().filter(|slot| slot.is_success(kind) && Handle::in_slot(*slot) == handle)
    }

    #[inline(always)]
    fn sends(&mut self, mut slot: Written<'a>, output: &mut impl Output) -> Option<()> {
        let handle = Handle::in_slot(slot);
        let row = self.table.qp(handle.send_index(), handle)?;
        let Queue::Send(ledger) = &row.queue else { return None };
        let mut sends = Decoder::for_sends(ledger, &ledger.polled, row.qp_num);
        loop {
            let words = slot.words([true, false, false, false]);
            let cqe = RdmaCqeRequester { status: SendStatus::OK, ..transmute!(words) };
            sends.decode::<false>(cqe, output).then_some(())?;
            match self.next_of(handle, RdmaCqeType::REQUESTER, output) {
                Some(next) => slot = next,
                None => return Some(()),
            }
        }
    }

    #[inline(always)]
    fn receives(&mut self, mut slot: Written<'a>, output: &mut impl Output) -> Option<()> {
        let handle = Handle::in_slot(slot);
        let row = self.table.qp(handle.receive_index(), handle)?;
        let Queue::Receive(ledger) = &row.queue else { return None };
        let mut receives = Decoder::for_receives(ledger, &ledger.polled, row.qp_num);
        loop {
            let cqe = success(slot, [false, false, true, false]);
            receives.decode::<false>(cqe, output).then_some(())?;
            match self.next_of(handle, RdmaCqeType::RESPONDER_RQ, output) {
                Some(next) => slot = next,
                None => return Some(()),
            }
        }
    }

    /// An SRQ has a poller for each CQ, so counting costs an atomic instruction. A run is decoded
    /// first and counted once, and what the SRQ never held is then left out.
    #[inline(always)]
    fn shared_receives(&mut self, slot: Written<'a>, output: &mut impl Output) -> Option<()> {
        let (handle, first) = (Handle::in_slot(slot), success(slot, [false, false, false, true]));
        let is_xrc = slot.is_success(RdmaCqeType::RESPONDER_XRC_SRQ);
        let row = match is_xrc {
            true => self.table.xrc_srq(first.rq_cons_or_srq_id.get()),
            false if slot.is_success(RdmaCqeType::RESPONDER_SRQ) => {
                self.table.qp(handle.receive_index(), handle)
            }
            false => None,
        };
        let Row { queue: Queue::Srq(srq), qp_num, .. } = row? else { return None };
        let (mut decoded, mut next) = (0, Some(slot));
        while let Some(slot) = next {
            if is_xrc {
                let cqe = success(slot, [true; 4]);
                if cqe.rq_cons_or_srq_id != first.rq_cons_or_srq_id {
                    break;
                }
                output.push(received_by_xrc(&cqe));
                next = self.next_of(handle, RdmaCqeType::RESPONDER_XRC_SRQ, output);
            } else {
                let cqe = success(slot, [true, false, true, false]);
                output.push(received(&cqe, cqe.srq_wr_id.get(), *qp_num));
                next = self.next_of(handle, RdmaCqeType::RESPONDER_SRQ, output);
            }
            decoded += 1;
        }
        let strays = decoded - srq.complete(decoded);
        if strays > 0 {
            unlikely();
            output.take_back(strays);
        }
        Some(())
    }
}

/// The `wanted` words of a responder's CQE that is known to be a success.
#[inline(always)]
fn success(slot: Written, wanted: [bool; 4]) -> RdmaCqeResponder {
    let (flags, status) = (slot.flags(), ReceiveStatus::OK);
    RdmaCqeResponder { flags, status, ..transmute!(slot.words(wanted)) }
}
