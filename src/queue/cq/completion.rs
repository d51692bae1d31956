//! The program's completions: the fields of an `ibv_wc`, and the array that a poll fills.

use std::mem::{self, MaybeUninit};
use std::slice::IterMut;

use qedr_hsi::{
    Be32, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use crate::os::cpu::unlikely;
use crate::queue::ledger::{SendEntry, Summary};

/// What is left of the array that a poll fills.
pub struct Completions<'a>(IterMut<'a, MaybeUninit<ibv_wc>>);

impl<'a> Completions<'a> {
    #[inline(always)]
    pub fn new(room: &'a mut [MaybeUninit<ibv_wc>]) -> Self {
        Self(room.iter_mut())
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.0.as_slice().is_empty()
    }

    /// The caller must fill it.
    #[inline(always)]
    pub fn next_place(&mut self) -> Option<&'a mut MaybeUninit<ibv_wc>> {
        self.0.next()
    }

    /// Lends `work` the room. A function that is not inlined needs its argument in memory, and this
    /// way the original can stay in registers.
    #[inline(always)]
    pub fn lend<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let mut lent = Self(mem::take(&mut self.0));
        let result = work(&mut lent);
        *self = lent;
        result
    }
}

#[inline(always)]
pub fn sent(entry: &SendEntry, summary: Summary, status: ibv_wc_status, qp_num: u32) -> ibv_wc {
    ibv_wc { byte_len: summary.length(), ..blank(entry.wr_id(), status, summary.opcode(), qp_num) }
}

#[inline(always)]
pub fn received<'a>(
    place: &'a mut MaybeUninit<ibv_wc>,
    cqe: &RdmaCqeResponder,
    wr_id: u64,
    qp_num: u32,
) -> &'a mut ibv_wc {
    if cqe.status != ReceiveStatus::OK {
        return place.write(blank(wr_id, receive_error(cqe.status), IBV_WC_RECV, qp_num));
    }
    let success = blank(wr_id, IBV_WC_SUCCESS, IBV_WC_RECV, qp_num);
    let completion = place.write(ibv_wc { byte_len: cqe.length.get(), ..success });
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

pub fn received_by_xrc<'a>(
    place: &'a mut MaybeUninit<ibv_wc>,
    cqe: &RdmaCqeResponder,
) -> &'a mut ibv_wc {
    // The kernel makes an XRC target's handle its number.
    let completion = received(place, cqe, cqe.srq_wr_id.get(), cqe.qp_handle.get() as u32);
    if cqe.status == ReceiveStatus::OK {
        completion.src_qp = cqe.rq_cons_or_srq_id.get().into();
    }
    completion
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
