//! From CQEs to work completions. A CQE that does not fit what was posted yields none.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use qedr_hsi::{
    Be32, RdmaCqeCommon, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus,
    RdmaCqeResponder, RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::ledger::{Entries, Ledger, ReceiveEntry, SendEntry, SharedLedger};
use super::unlikely;
use crate::dma::{Cqe, Lookup, Table};
use crate::sync::atomic::Ordering::Relaxed;

/// A QP's `qp_handle`: its index in each of its CQs, and a generation that no other QP has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub fn new(generation: u32, send_index: u16, receive_index: u16) -> Self {
        Self(u64::from(generation) << 32 | u64::from(receive_index) << 16 | u64::from(send_index))
    }

    #[inline(always)]
    pub fn send_index(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn receive_index(self) -> u16 {
        (self.0 >> 16) as u16
    }
}

/// XRC CQEs name their SRQ by its id alone.
#[inline(always)]
pub fn xrc_key(id: u16) -> u64 {
    u64::from(id) + 1
}

/// A QP that receives from an SRQ.
pub struct SrqUser {
    pub qp_num: u32,
    pub srq: Arc<SharedLedger>,
}

/// The queues that complete in one CQ, by type of CQE.
#[derive(Default)]
pub struct Queues {
    pub(super) send: Table<Ledger<SendEntry>>,
    pub(super) receive: Table<Ledger<ReceiveEntry>>,
    pub(super) shared: Table<SrqUser>,
    pub(super) xrc: Table<SharedLedger>,
}

/// The queue that a CQE claims to be about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Send(Handle),
    Receive(Handle),
    Shared(Handle),
    Xrc(u16),
}

impl Source {
    #[inline(always)]
    pub fn of(cqe: Cqe) -> Self {
        let common: RdmaCqeCommon = transmute!(cqe);
        let responder: RdmaCqeResponder = transmute!(cqe);
        let handle = Handle(common.qp_handle.get());
        match common.flags.cqe_type() {
            RdmaCqeType::REQUESTER => Self::Send(handle),
            RdmaCqeType::RESPONDER_RQ => Self::Receive(handle),
            RdmaCqeType::RESPONDER_SRQ => Self::Shared(handle),
            _ => Self::Xrc(responder.rq_cons_or_srq_id.get()),
        }
    }
}

/// The part of the caller's array that is still free.
pub struct Output<'a>(pub &'a mut [MaybeUninit<ibv_wc>]);

impl Output<'_> {
    /// False if there is no room.
    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) -> bool {
        let Some((first, rest)) = mem::take(&mut self.0).split_first_mut() else { return false };
        first.write(completion);
        self.0 = rest;
        true
    }
}

#[inline(always)]
pub fn sender<'a>(queues: &'a Lookup<Queues>, handle: Handle) -> Option<&'a Ledger<SendEntry>> {
    queues.get(|q| &q.send, handle.send_index(), handle.0)
}

#[inline(always)]
pub fn receiver<'a>(
    queues: &'a Lookup<Queues>,
    handle: Handle,
) -> Option<&'a Ledger<ReceiveEntry>> {
    queues.get(|q| &q.receive, handle.receive_index(), handle.0)
}

#[inline(always)]
pub fn srq_user<'a>(queues: &'a Lookup<Queues>, handle: Handle) -> Option<&'a SrqUser> {
    queues.get(|q| &q.shared, handle.receive_index(), handle.0)
}

/// Whether `end` is a count that the NIC can have reached.
#[inline(always)]
pub fn is_outstanding(end: u16, (posted, completed): (u16, u16)) -> bool {
    end.wrapping_sub(completed) <= posted.wrapping_sub(completed)
}

pub fn fail_sends(cqe: &RdmaCqeRequester, ledger: &Ledger<SendEntry>, output: &mut Output) -> bool {
    let end = cqe.sq_cons.get();
    let counts @ (_, completed) = ledger.counts_for_poller();
    if !is_outstanding(end, counts) {
        return true;
    }
    // A flush is about every request, and any other error about the last.
    let all_failed = cqe.status == SendStatus::WORK_REQUEST_FLUSHED_ERR;
    let error = send_error(cqe.status);
    let status = |is_last| if all_failed || is_last { error } else { IBV_WC_SUCCESS };
    let reached = report_sends(&ledger.entries(), completed, end, output, status);
    ledger.set_completed(reached);
    reached == end
}

/// Returns the count that it got to.
#[inline(always)]
pub fn report_sends(
    entries: &Entries<SendEntry>,
    mut count: u16,
    end: u16,
    output: &mut Output,
    status: impl Fn(bool) -> ibv_wc_status,
) -> u16 {
    while count != end {
        let next = count.wrapping_add(1);
        let status = status(next == end);
        if let Some(sent) = entries.at(count).to_report(status != IBV_WC_SUCCESS) {
            let completion = blank(sent.wr_id, status, sent.opcode, entries.qp_num);
            if !output.push(ibv_wc { byte_len: sent.length, ..completion }) {
                break;
            }
        }
        count = next;
    }
    count
}

pub fn fail_receives(
    cqe: &RdmaCqeResponder,
    ledger: &Ledger<ReceiveEntry>,
    output: &mut Output,
) -> bool {
    let counts @ (_, mut count) = ledger.counts_for_poller();
    // A flush is about every request up to its count, and any other error about the next.
    let is_flush = cqe.status == ReceiveStatus::WORK_REQUEST_FLUSHED_ERR;
    let end = if is_flush { cqe.rq_cons_or_srq_id.get() } else { count.wrapping_add(1) };
    if !is_outstanding(end, counts) {
        return true;
    }
    while count != end && report_receive(cqe, &ledger.entries(), count, output) {
        count = count.wrapping_add(1);
    }
    ledger.set_completed(count);
    count == end
}

#[inline(always)]
pub fn report_receive(
    cqe: &RdmaCqeResponder,
    entries: &Entries<ReceiveEntry>,
    count: u16,
    output: &mut Output,
) -> bool {
    let (wr_id, qp_num) = (entries.at(count).load(Relaxed), entries.qp_num);
    if cqe.flags.imm_flg() | cqe.flags.inv_flg() {
        return output.push(received(cqe, wr_id, qp_num));
    }
    // With no flags, most of the completion is constants.
    output.push(received(
        &RdmaCqeResponder { flags: RdmaCqeFlags::default(), ..*cqe },
        wr_id,
        qp_num,
    ))
}

#[inline(always)]
pub fn received(cqe: &RdmaCqeResponder, wr_id: u64, qp_num: u32) -> ibv_wc {
    let mut completion = blank(wr_id, IBV_WC_SUCCESS, IBV_WC_RECV, qp_num);
    if cqe.status != ReceiveStatus::OK {
        unlikely();
        completion.status = receive_error(cqe.status);
        return completion;
    }
    completion.byte_len = cqe.length.get();
    let tag = cqe.imm_data_or_inv_r_key.get();
    if cqe.flags.imm_flg() {
        completion.wc_flags = IBV_WC_WITH_IMM;
        completion.__bindgen_anon_1.imm_data = transmute!(Be32::new(tag));
        if cqe.flags.rdma_flg() {
            completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        }
    } else if cqe.flags.inv_flg() {
        completion.wc_flags = IBV_WC_WITH_INV;
        completion.__bindgen_anon_1.invalidated_rkey = tag;
    }
    completion
}

#[inline(always)]
pub fn received_by_xrc(cqe: &RdmaCqeResponder) -> ibv_wc {
    // The kernel chooses an XRC target's handle.
    let completion = received(cqe, cqe.srq_wr_id.get(), cqe.qp_handle.get() as u32);
    let srq = if cqe.status == ReceiveStatus::OK { cqe.rq_cons_or_srq_id.get() } else { 0 };
    ibv_wc { src_qp: srq.into(), ..completion }
}

#[inline(always)]
fn blank(wr_id: u64, status: ibv_wc_status, opcode: ibv_wc_opcode, qp_num: u32) -> ibv_wc {
    ibv_wc { wr_id, status, opcode, qp_num, ..ibv_wc::default() }
}

#[inline(always)]
fn send_error(status: SendStatus) -> ibv_wc_status {
    match status {
        SendStatus::BAD_RESPONSE_ERR => IBV_WC_BAD_RESP_ERR,
        SendStatus::LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
        SendStatus::LOCAL_QP_OPERATION_ERR => IBV_WC_LOC_QP_OP_ERR,
        SendStatus::LOCAL_PROTECTION_ERR => IBV_WC_LOC_PROT_ERR,
        SendStatus::MEMORY_MGT_OPERATION_ERR => IBV_WC_MW_BIND_ERR,
        SendStatus::REMOTE_INVALID_REQUEST_ERR => IBV_WC_REM_INV_REQ_ERR,
        SendStatus::REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
        SendStatus::REMOTE_OPERATION_ERR => IBV_WC_REM_OP_ERR,
        SendStatus::RNR_NAK_RETRY_CNT_ERR => IBV_WC_RNR_RETRY_EXC_ERR,
        SendStatus::TRANSPORT_RETRY_CNT_ERR => IBV_WC_RETRY_EXC_ERR,
        SendStatus::WORK_REQUEST_FLUSHED_ERR => IBV_WC_WR_FLUSH_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

#[inline(always)]
fn receive_error(status: ReceiveStatus) -> ibv_wc_status {
    match status {
        ReceiveStatus::LOCAL_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
        ReceiveStatus::LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
        ReceiveStatus::LOCAL_QP_OPERATION_ERR => IBV_WC_LOC_QP_OP_ERR,
        ReceiveStatus::LOCAL_PROTECTION_ERR => IBV_WC_LOC_PROT_ERR,
        ReceiveStatus::MEMORY_MGT_OPERATION_ERR => IBV_WC_MW_BIND_ERR,
        ReceiveStatus::REMOTE_INVALID_REQUEST_ERR => IBV_WC_REM_INV_RD_REQ_ERR,
        ReceiveStatus::WORK_REQUEST_FLUSHED_ERR => IBV_WC_WR_FLUSH_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}
