//! The usual poll: successes, straight from the ring. CQEs that follow each other for one queue are
//! a *run*, and share a lookup. It stops at anything else, and leaves that in the ring for a `Pass`.

use std::mem;

use qedr_hsi::{RdmaCqeResponder, RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType};
use rdma_core_sys::verbs::IBV_WC_SUCCESS;
use zerocopy::transmute;

use super::decode::{
    WcSlot, is_success, received, received_by_xrc, received_plainly, sent, sq_cons,
};
use super::poll_one::try_poll_one;
use super::reader::Common;
use super::table::{Handle, Place, Queue, Table};
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::{Cqe, Position};
use crate::queue::ledger::{Ledger, ReceiveEntry, SendEntry};

/// A place in the ring, and the part of the caller's array that is free.
pub struct Poll<'a, 'o, Slot> {
    cq: &'a Common,
    table: &'a Table,
    head: Position,
    pub free: &'o mut [Slot],
}

impl<'a, 'o, Slot: WcSlot> Poll<'a, 'o, Slot> {
    #[inline(always)]
    pub fn new(cq: &'a Common, table: &'a Table, free: &'o mut [Slot]) -> Self {
        Self { cq, table, head: cq.room.head(), free }
    }

    /// Goes on until the ring or the array runs out. False if it stopped at something unusual.
    #[inline(always)]
    pub fn take_all(&mut self) -> bool {
        while !self.free.is_empty() {
            let Some(first) = self.cq.ring.read(self.head) else { return !self.cq.is_unsettled() };
            let (handle, room) = (Handle::of(first), self.free.len());
            let has_advanced = if is_success(first, RdmaCqeType::REQUESTER) {
                self.table.send_queue(handle).is_some_and(
                    #[inline(always)]
                    |(ledger, qp_num)| self.sends(handle, ledger, qp_num) || self.added_signal(),
                )
            } else if is_success(first, RdmaCqeType::RESPONDER_RQ) {
                self.table.receive_queue(handle).is_some_and(
                    #[inline(always)]
                    |(ledger, qp_num)| self.receives(handle, ledger, qp_num),
                )
            } else {
                self.shared_receives()
            };
            if !has_advanced {
                unlikely();
                return false;
            }
            if self.free.len() + 1 == room && room > 1 {
                self.take_singles();
            }
        }
        true
    }

    /// Where queues take turns, a run is not worth setting up.
    #[inline(always)]
    fn take_singles(&mut self) {
        let taken = poll_singles(self.cq, self.table, self.free);
        self.head = self.cq.room.head();
        self.keep(taken);
    }

    /// Fills the array for as long as `decode` takes the CQEs, up to `most`. Returns how many, which
    /// are then consumed. If the table has changed meanwhile they count for nothing, and that is 0.
    #[inline(always)]
    fn take_run(&mut self, most: usize, mut decode: impl FnMut(Cqe, &mut Slot) -> bool) -> usize {
        let mut taken = 0;
        let run = self.cq.ring.run(self.head, most.min(self.free.len()));
        for cqe in run {
            if !self.free.get_mut(taken).is_some_and(
                #[inline(always)]
                |slot| decode(cqe, slot),
            ) {
                break;
            }
            taken += 1;
        }
        if self.cq.is_unsettled() {
            unlikely();
            return 0;
        }
        self.head = self.cq.ring.advance(self.head, taken as u32);
        self.cq.room.consume_to(self.head);
        taken
    }

    #[inline(always)]
    fn keep(&mut self, completions: usize) -> bool {
        self.free = mem::take(&mut self.free).get_mut(completions..).unwrap_or_default();
        completions > 0
    }

    /// Takes CQEs that each end with the one signalled request among those that they cover.
    #[inline(always)]
    fn sends(&mut self, qp: Handle, ledger: &Ledger<SendEntry>, qp_num: u32) -> bool {
        let (entries, mut count, posted) = (ledger.items(), ledger.completed(), ledger.posted());
        let taken = self.take_run(
            (posted as u16).wrapping_sub(count).into(),
            #[inline(always)]
            |cqe, slot| {
                if !is_of(cqe, qp, RdmaCqeType::REQUESTER) {
                    return false;
                }
                let end = sq_cons(cqe);
                let last = end.wrapping_sub(1);
                let (entry, mut earlier) = (entries.at(last), count);
                let summary = entry.summary();
                let is_outstanding = last.wrapping_sub(count) < (posted as u16).wrapping_sub(count);
                if !is_outstanding || !summary.is_signalled() {
                    return false;
                }
                while earlier != last {
                    let summary = entries.at(earlier).summary();
                    if summary.is_signalled() | summary.holds_slot() {
                        return false;
                    }
                    earlier = earlier.wrapping_add(1);
                }
                slot.fill(sent(entry, summary, IBV_WC_SUCCESS, qp_num));
                count = end;
                true
            },
        );
        if taken > 0 {
            ledger.set_completed(count);
        }
        self.keep(taken)
    }

    #[inline(always)]
    fn receives(&mut self, qp: Handle, ledger: &Ledger<ReceiveEntry>, qp_num: u32) -> bool {
        let (entries, mut count) = (ledger.items(), ledger.completed());
        let taken = self.take_run(
            (ledger.posted() as u16).wrapping_sub(count).into(),
            #[inline(always)]
            |cqe, slot| {
                if !is_of(cqe, qp, RdmaCqeType::RESPONDER_RQ) {
                    return false;
                }
                fill_success(slot, cqe, entries.at(count).load(Relaxed), qp_num);
                count = count.wrapping_add(1);
                true
            },
        );
        if taken > 0 {
            ledger.set_completed(count);
        }
        self.keep(taken)
    }

    #[inline(always)]
    fn added_signal(&mut self) -> bool {
        let Some(head) = consume_added_signal(self.cq, self.table) else { return false };
        self.head = head;
        true
    }

    #[inline(always)]
    fn shared_receives(&mut self) -> bool {
        let Some(filled) = take_shared_receives(self.cq, self.table, self.free) else {
            return false;
        };
        self.head = self.cq.room.head();
        self.keep(filled);
        true
    }
}

#[inline(never)]
fn poll_singles(cq: &Common, table: &Table, free: &mut [impl WcSlot]) -> usize {
    free.iter_mut().map_while(|slot| try_poll_one(cq, table, slot)).count()
}

/// Returns the new head, if the old one was an added signal's CQE.
#[inline(never)]
fn consume_added_signal(cq: &Common, table: &Table) -> Option<Position> {
    let cqe = cq.ring.read(cq.room.head()).filter(|_| !cq.is_unsettled())?;
    let (added, head) = (table.note_finished(cqe)?, cq.ring.advance(cq.room.head(), 1));
    cq.room.consume_to(head);
    cq.room.return_slots(added.give_up_slot());
    Some(head)
}

/// An SRQ has a poller for each CQ, so counting costs an atomic instruction. The run is decoded
/// first and counted once, and what the SRQ never held is then left out. Returns the rest.
#[inline(never)]
fn take_shared_receives(cq: &Common, table: &Table, free: &mut [impl WcSlot]) -> Option<usize> {
    let mut poll = Poll::new(cq, table, free);
    let first = cq.ring.read(poll.head)?;
    let (place, row) = table.find(first)?;
    let Queue::Srq(user) = &row.queue else { return None };
    let qp_num = row.qp_num;
    let taken = poll.take_run(usize::MAX, |cqe, slot| {
        let responder: RdmaCqeResponder = transmute!(cqe);
        match place {
            Place::Qp(_) if is_of(cqe, Handle::of(first), RdmaCqeType::RESPONDER_SRQ) => {
                fill_success(slot, cqe, responder.srq_wr_id.get(), qp_num);
            }
            Place::XrcSrq(id)
                if is_success(cqe, RdmaCqeType::RESPONDER_XRC_SRQ)
                    && responder.rq_cons_or_srq_id == id =>
            {
                slot.fill(received_by_xrc(&responder));
            }
            _ => return false,
        }
        true
    });
    (taken > 0).then(|| user.srq.complete(taken as u32) as usize)
}

#[inline(always)]
fn fill_success(slot: &mut impl WcSlot, cqe: Cqe, wr_id: u64, qp_num: u32) {
    let success = RdmaCqeResponder { status: ReceiveStatus::OK, ..transmute!(cqe) };
    if success.flags.imm_flg() | success.flags.inv_flg() {
        slot.fill(received(&success, wr_id, qp_num));
    } else {
        slot.fill(received_plainly(&success, wr_id, qp_num));
    }
}

#[inline(always)]
fn is_of(cqe: Cqe, qp: Handle, kind: RdmaCqeType) -> bool {
    Handle::of(cqe) == qp && is_success(cqe, kind)
}
