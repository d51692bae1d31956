//! The commonest poll of all: one plain success, which completes one request and needs no doorbell.
//! It has no loop and no call, so an extended poll can afford it for each completion.

use qedr_hsi::{RdmaCqeResponder, RdmaCqeType};
use rdma_core_sys::verbs::IBV_WC_SUCCESS;
use zerocopy::transmute;

use super::decode::{WcSlot, is_success, received_plainly, sent, sq_cons};
use super::reader::Common;
use super::table::{Handle, Table};
use crate::hw::cpu::atomic::Ordering::Relaxed;

/// `None` if it did nothing.
#[inline(always)]
pub fn try_poll_one(cq: &Common, table: &Table, slot: &mut impl WcSlot) -> Option<()> {
    let head = cq.room.head();
    let cqe = cq.ring.read(head).filter(|_| !cq.is_unsettled())?;
    let after = cq.ring.advance(head, 1);
    if is_success(cqe, RdmaCqeType::REQUESTER) {
        let (ledger, qp_num) = table.send_queue(Handle::of(cqe))?;
        let count = ledger.oldest().filter(|count| count.wrapping_add(1) == sq_cons(cqe))?;
        let entry = ledger.items().at(count);
        let summary = Some(entry.summary()).filter(|summary| summary.is_signalled())?;
        cq.room.try_consume_quietly(after)?;
        slot.fill(sent(entry, summary, IBV_WC_SUCCESS, qp_num));
        ledger.set_completed(count.wrapping_add(1));
        return Some(());
    }
    let responder: RdmaCqeResponder = transmute!(cqe);
    if !is_success(cqe, RdmaCqeType::RESPONDER_RQ)
        || responder.flags.imm_flg() | responder.flags.inv_flg()
    {
        return None;
    }
    let (ledger, qp_num) = table.receive_queue(Handle::of(cqe))?;
    let count = ledger.oldest()?;
    cq.room.try_consume_quietly(after)?;
    slot.fill(received_plainly(&responder, ledger.items().at(count).load(Relaxed), qp_num));
    ledger.set_completed(count.wrapping_add(1));
    Some(())
}
