//! From CQEs to work completions. A CQE that does not fit what was posted yields none.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use qedr_hsi::{
    Be32, RdmaCqeCommon, RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus,
    RdmaCqeResponder, RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::ledger::{Ledger, ReceiveEntry, SendEntry, SharedLedger};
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

/// Reports what `cqe` completes, given room for at least one completion.
///
/// False if there was not room for all. The ledger then remembers where to resume.
#[inline(always)]
pub fn decode(cqe: Cqe, queues: &Lookup<Queues>, output: &mut Output) -> bool {
    let responder: RdmaCqeResponder = transmute!(cqe);
    match Source::of(cqe) {
        Source::Send(handle) => match queues.get(|q| &q.send, handle.send_index(), handle.0) {
            Some(ledger) => complete_sends(&transmute!(cqe), ledger, output),
            None => skip(),
        },
        Source::Receive(handle) => {
            match queues.get(|q| &q.receive, handle.receive_index(), handle.0) {
                Some(ledger) => complete_receives(&responder, ledger, output),
                None => skip(),
            }
        }
        Source::Shared(handle) => match srq_user(queues, handle) {
            Some(user) if user.srq.complete_one() => {
                output.push(received(&responder, responder.srq_wr_id.get(), user.qp_num))
            }
            _ => skip(),
        },
        Source::Xrc(id) => match queues.get(|q| &q.xrc, id, xrc_key(id)) {
            Some(srq) if srq.complete_one() => {
                // The kernel chooses an XRC target's handle.
                let qp_num = responder.qp_handle.get() as u32;
                let src_qp = if responder.status == ReceiveStatus::OK { id.into() } else { 0 };
                let completion = received(&responder, responder.srq_wr_id.get(), qp_num);
                output.push(ibv_wc { src_qp, ..completion })
            }
            _ => skip(),
        },
    }
}

#[inline(always)]
pub fn srq_user<'a>(queues: &'a Lookup<Queues>, handle: Handle) -> Option<&'a SrqUser> {
    queues.get(|q| &q.shared, handle.receive_index(), handle.0)
}

#[inline(always)]
fn skip() -> bool {
    unlikely();
    true
}

/// Whether `end` is a count that the NIC can have reached.
#[inline(always)]
fn is_outstanding(end: u16, (posted, completed): (u16, u16)) -> bool {
    end.wrapping_sub(completed) <= posted.wrapping_sub(completed)
}

#[inline(always)]
fn complete_sends(cqe: &RdmaCqeRequester, ledger: &Ledger<SendEntry>, output: &mut Output) -> bool {
    let end = cqe.sq_cons.get();
    let counts @ (_, completed) = ledger.counts_for_poller();
    if !is_outstanding(end, counts) {
        return skip();
    }
    let reached = if cqe.status == SendStatus::OK {
        report_sends(ledger, completed, end, output, |_| IBV_WC_SUCCESS)
    } else {
        unlikely();
        // A flush is about every request, and any other error about the last.
        let all_failed = cqe.status == SendStatus::WORK_REQUEST_FLUSHED_ERR;
        let error = send_error(cqe.status);
        let status = |is_last| if all_failed || is_last { error } else { IBV_WC_SUCCESS };
        report_sends(ledger, completed, end, output, status)
    };
    ledger.set_completed(reached);
    reached == end
}

/// Returns the count that it got to.
#[inline(always)]
fn report_sends(
    ledger: &Ledger<SendEntry>,
    mut count: u16,
    end: u16,
    output: &mut Output,
    status: impl Fn(bool) -> ibv_wc_status,
) -> u16 {
    let entries = ledger.entries();
    while count != end {
        let next = count.wrapping_add(1);
        let status = status(next == end);
        let failed = status != IBV_WC_SUCCESS;
        if let Some(sent) = entries.at(count).and_then(|entry| entry.to_report(failed)) {
            let completion = blank(sent.wr_id, status, sent.opcode, ledger.qp_num);
            if !output.push(ibv_wc { byte_len: sent.length, ..completion }) {
                break;
            }
        }
        count = next;
    }
    count
}

#[inline(always)]
fn complete_receives(
    cqe: &RdmaCqeResponder,
    ledger: &Ledger<ReceiveEntry>,
    output: &mut Output,
) -> bool {
    let counts @ (posted, mut count) = ledger.counts_for_poller();
    let entries = ledger.entries();
    let mut report = |count| {
        let wr_id = entries.at(count).map_or(0, |entry| entry.load(Relaxed));
        output.push(received(cqe, wr_id, ledger.qp_num))
    };
    if cqe.status != ReceiveStatus::WORK_REQUEST_FLUSHED_ERR {
        if count == posted {
            return skip();
        }
        report(count);
        ledger.set_completed(count.wrapping_add(1));
        return true;
    }
    unlikely();
    let end = cqe.rq_cons_or_srq_id.get();
    if !is_outstanding(end, counts) {
        return skip();
    }
    while count != end && report(count) {
        count = count.wrapping_add(1);
    }
    ledger.set_completed(count);
    count == end
}

#[inline(always)]
fn received(cqe: &RdmaCqeResponder, wr_id: u64, qp_num: u32) -> ibv_wc {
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
