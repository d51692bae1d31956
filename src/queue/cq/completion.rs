//! The fields of a work completion, and where a poll puts it.

use qedr_hsi::{
    Be32, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use crate::hw::cpu::unlikely;
use crate::queue::counts::Tally;
use crate::queue::ledger::{SendEntry, Summary};

/// Where a poll puts its completions.
pub trait Output {
    fn is_full(&self) -> bool;
    /// False if there is no room.
    fn push(&mut self, completion: ibv_wc) -> bool;
    /// Forgets the last few.
    fn take_back(&mut self, completions: u32);
}

/// Room for one completion, which `put` is given.
pub struct Single<Put> {
    put: Put,
    is_full: bool,
}

impl<Put: FnMut(ibv_wc)> Single<Put> {
    #[inline(always)]
    pub fn new(put: Put) -> Self {
        Self { put, is_full: false }
    }
}

impl<Put: FnMut(ibv_wc)> Output for Single<Put> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.is_full
    }

    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) -> bool {
        let has_room = !std::mem::replace(&mut self.is_full, true);
        has_room.then(|| (self.put)(completion)).is_some()
    }

    #[inline(always)]
    fn take_back(&mut self, completions: u32) {
        self.is_full &= completions == 0;
    }
}

/// For passing over CQEs that complete nothing.
pub struct NoRoom;

impl Output for NoRoom {
    fn is_full(&self) -> bool {
        true
    }

    fn push(&mut self, _: ibv_wc) -> bool {
        false
    }

    fn take_back(&mut self, _: u32) {}
}

/// Counts the errors on their way to an output.
pub struct Counted<'a>(pub &'a mut dyn Output, pub &'a mut Option<Tally>);

impl Output for Counted<'_> {
    fn is_full(&self) -> bool {
        self.0.is_full()
    }

    fn push(&mut self, completion: ibv_wc) -> bool {
        let is_taken = self.0.push(completion);
        if let Some(tally) = self.1.as_mut().filter(|_| is_taken) {
            tally.add_error(completion.status);
        }
        is_taken
    }

    fn take_back(&mut self, completions: u32) {
        self.0.take_back(completions);
    }
}

#[inline(always)]
pub fn sent(entry: &SendEntry, summary: Summary, status: ibv_wc_status, qp_num: u32) -> ibv_wc {
    ibv_wc { byte_len: summary.length(), ..blank(entry.wr_id(), status, summary.opcode(), qp_num) }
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
    if !(cqe.flags.imm_flg() | cqe.flags.inv_flg()) {
        return completion;
    }
    unlikely();
    let imm_or_inv_rkey = cqe.imm_data_or_inv_r_key.get();
    if cqe.flags.imm_flg() {
        completion.wc_flags = IBV_WC_WITH_IMM;
        completion.__bindgen_anon_1.imm_data = transmute!(Be32::new(imm_or_inv_rkey));
        if cqe.flags.rdma_flg() {
            completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        }
    } else {
        completion.wc_flags = IBV_WC_WITH_INV;
        completion.__bindgen_anon_1.invalidated_rkey = imm_or_inv_rkey;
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
pub fn send_status(status: SendStatus) -> ibv_wc_status {
    match status {
        SendStatus::OK => IBV_WC_SUCCESS,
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
