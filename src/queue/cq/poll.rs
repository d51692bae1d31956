//! The usual poll: successes, straight from the ring. CQEs that follow each other for one queue
//! share a lookup. It stops at anything else, and leaves that in the ring for a `Pass`.

use std::mem;

use qedr_hsi::{
    RdmaCqeFlags, RdmaCqeResponder, RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::IBV_WC_SUCCESS;
use zerocopy::transmute;

use super::decode::{Output, WcSlot, is_success, received, received_by_xrc, sent, sq_cons};
use super::reader::Common;
use super::table::{Handle, Place, Queue, Table};
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::{Cqe, Position};
use crate::queue::ledger::{Ledger, ReceiveEntry, SendEntry};

/// What is at the head of the ring.
#[derive(Clone, Copy)]
pub enum Next {
    /// Nothing, or there is no room for it.
    End,
    Cqe(Cqe),
    Unusual,
}

/// A place in the ring and in the caller's array.
pub struct Poll<'a, 'o, Slot> {
    cq: &'a Common,
    table: &'a Table,
    head: Position,
    pub output: Output<'o, Slot>,
}

impl<'a, 'o, Slot: WcSlot> Poll<'a, 'o, Slot> {
    #[inline(always)]
    pub fn new(cq: &'a Common, table: &'a Table, output: &'o mut [Slot]) -> Self {
        Self { cq, table, head: cq.room.head(), output: Output(output) }
    }

    /// Takes successes of QPs' own queues. False if it stopped at something else.
    ///
    /// This ends: each CQE fills a completion or empties a queue's entries.
    #[inline(always)]
    pub fn take_usual(&mut self) -> bool {
        let mut next = self.read();
        loop {
            let cqe = match next {
                Next::Cqe(cqe) => cqe,
                Next::End => return true,
                Next::Unusual => return false,
            };
            next = if is_success(cqe, RdmaCqeType::REQUESTER)
                && let Some((ledger, qp_num)) = self.table.send_queue(Handle::of(cqe))
            {
                self.sends(cqe, ledger, qp_num)
            } else if is_success(cqe, RdmaCqeType::RESPONDER_RQ)
                && let Some((ledger, qp_num)) = self.table.receive_queue(Handle::of(cqe))
            {
                self.receives(cqe, ledger, qp_num)
            } else {
                return false;
            };
        }
    }

    /// Takes the CQE of an added signal, or a run of an SRQ's. False if the head is neither.
    #[inline(always)]
    pub fn take_fairly_usual(&mut self) -> bool {
        let Next::Cqe(cqe) = self.read() else { return false };
        if let Some(added) = self.table.note_finished(cqe) {
            self.step();
            self.cq.room.consume_to(self.head);
            self.cq.room.return_slots(added.give_up_slot());
            return true;
        }
        self.shared_receives(cqe)
    }

    #[inline(always)]
    fn read(&self) -> Next {
        if self.output.is_full() {
            return Next::End;
        }
        let cqe = self.cq.ring.read(self.head);
        if self.cq.is_unsettled() {
            unlikely();
            return Next::Unusual;
        }
        cqe.map_or(Next::End, Next::Cqe)
    }

    #[inline(always)]
    fn step(&mut self) {
        self.head = self.cq.ring.advance(self.head, 1);
    }

    /// Takes a run of one QP's successful sends, and returns what follows it.
    #[inline(always)]
    fn sends(&mut self, mut cqe: Cqe, ledger: &Ledger<SendEntry>, qp_num: u32) -> Next {
        let (qp, entries, mut count) = (Handle::of(cqe), ledger.items(), ledger.completed());
        let next = 'run: loop {
            let end = sq_cons(cqe);
            if !ledger.is_outstanding(end, count) {
                unlikely();
                break Next::Unusual;
            }
            let last = entries.at(end.wrapping_sub(1));
            let summary = last.summary();
            if !summary.is_signalled() {
                unlikely();
                break Next::Unusual;
            }
            while count.wrapping_add(1) != end {
                let earlier = entries.at(count).summary();
                if earlier.is_signalled() | earlier.holds_slot() {
                    unlikely();
                    break 'run Next::Unusual;
                }
                count = count.wrapping_add(1);
            }
            self.output.push(sent(last, summary, IBV_WC_SUCCESS, qp_num));
            count = end;
            self.step();
            match self.read() {
                Next::Cqe(next) if is_more(next, qp, RdmaCqeType::REQUESTER) => cqe = next,
                other => break other,
            }
        };
        self.cq.room.consume_to(self.head);
        ledger.set_completed(count);
        next
    }

    /// The same for its successful receives.
    #[inline(always)]
    fn receives(&mut self, mut cqe: Cqe, ledger: &Ledger<ReceiveEntry>, qp_num: u32) -> Next {
        let (qp, entries, mut count) = (Handle::of(cqe), ledger.items(), ledger.completed());
        let next = loop {
            if count == ledger.posted() as u16 {
                unlikely();
                break Next::Unusual;
            }
            let wr_id = entries.at(count).load(Relaxed);
            let success = RdmaCqeResponder { status: ReceiveStatus::OK, ..transmute!(cqe) };
            if success.flags.imm_flg() | success.flags.inv_flg() {
                self.output.push(received(&success, wr_id, qp_num));
            } else {
                // With no flags, most of the completion is constants.
                let plain = RdmaCqeResponder { flags: RdmaCqeFlags::default(), ..success };
                self.output.push(received(&plain, wr_id, qp_num));
            }
            count = count.wrapping_add(1);
            self.step();
            match self.read() {
                Next::Cqe(next) if is_more(next, qp, RdmaCqeType::RESPONDER_RQ) => cqe = next,
                other => break other,
            }
        };
        self.cq.room.consume_to(self.head);
        ledger.set_completed(count);
        next
    }

    /// An SRQ has a poller for each CQ, so counting costs an atomic instruction. The run is decoded
    /// first and counted once, and what the SRQ never held is then left out.
    #[inline(always)]
    fn shared_receives(&mut self, first: Cqe) -> bool {
        let Some((place, row)) = self.table.find(first) else { return false };
        let Queue::Srq(user) = &row.queue else { return false };
        let free = mem::take(&mut self.output.0);
        let (mut next, mut decoded) = (Some(first), 0);
        for completion in &mut *free {
            let Some(cqe) = next else { break };
            let cqe: RdmaCqeResponder = transmute!(cqe);
            completion.fill(match place {
                Place::Qp(_) => received(&cqe, cqe.srq_wr_id.get(), row.qp_num),
                Place::XrcSrq(_) => received_by_xrc(&cqe),
            });
            decoded += 1;
            self.step();
            next = self.cq.ring.read(self.head).filter(|next| {
                let following: RdmaCqeResponder = transmute!(*next);
                is_more(*next, Handle::of(first), cqe.flags.cqe_type())
                    && (matches!(place, Place::Qp(_))
                        || following.rq_cons_or_srq_id == cqe.rq_cons_or_srq_id)
                    && !self.cq.is_unsettled()
            });
        }
        self.cq.room.consume_to(self.head);
        self.output.0 = free.get_mut(user.srq.complete(decoded) as usize..).unwrap_or_default();
        true
    }
}

#[inline(always)]
fn is_more(cqe: Cqe, qp: Handle, kind: RdmaCqeType) -> bool {
    Handle::of(cqe) == qp && is_success(cqe, kind)
}
