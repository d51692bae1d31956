//! The fields of a work completion.

use qedr_hsi::{
    Be32, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use crate::os::cpu::unlikely;
use crate::queue::ledger::{SendEntry, Summary};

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
