//! From CQEs to work completions.

use std::mem::{self, MaybeUninit};

use qedr_hsi::{
    Be32, RdmaCqeCommon, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus,
    RdmaCqeResponder, RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::Cqe;
use crate::queue::counts::Tally;
use crate::queue::ledger::{SendEntry, Summary};

/// Room for one completion.
pub trait WcSlot {
    fn fill(&mut self, completion: ibv_wc);
}

/// The completion that an extended poll is at, without the fields that are always zero.
#[derive(Default)]
#[repr(C)]
pub struct Current {
    pub wr_id: u64,
    pub status: ibv_wc_status,
    pub opcode: ibv_wc_opcode,
    pub byte_len: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub imm_or_rkey: ibv_wc__bindgen_ty_1,
}

impl WcSlot for Current {
    #[inline(always)]
    fn fill(&mut self, completion: ibv_wc) {
        let ibv_wc { wr_id, status, opcode, byte_len, qp_num, src_qp, wc_flags, .. } = completion;
        let imm_or_rkey = completion.__bindgen_anon_1;
        *self = Self { wr_id, status, opcode, byte_len, qp_num, src_qp, wc_flags, imm_or_rkey };
    }
}

impl WcSlot for MaybeUninit<ibv_wc> {
    #[inline(always)]
    fn fill(&mut self, completion: ibv_wc) {
        self.write(completion);
    }
}

/// The part of the caller's array that is still free, and where errors are counted.
pub struct Output<'a, Slot>(pub &'a mut [Slot], pub &'a mut Option<Tally>);

impl<Slot: WcSlot> Output<'_, Slot> {
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.0.is_empty()
    }

    /// False if there is no room.
    #[inline(always)]
    pub fn push(&mut self, completion: ibv_wc) -> bool {
        let Some((first, rest)) = mem::take(&mut self.0).split_first_mut() else { return false };
        if let Some(tally) = self.1 {
            tally.add_error(completion.status);
        }
        first.fill(completion);
        self.0 = rest;
        true
    }
}

/// The type and the status are neighbours, so this is one comparison.
#[inline(always)]
pub fn is_success(cqe: Cqe, kind: RdmaCqeType) -> bool {
    let common: RdmaCqeCommon = transmute!(cqe);
    let word = |kind, status| {
        u16::from_le_bytes([RdmaCqeFlags::default().with_cqe_type(kind).bits(), status])
    };
    let mask = word(RdmaCqeFlags::from_bits(u8::MAX).cqe_type(), u8::MAX);
    u16::from_le_bytes([common.flags.bits(), common.status]) & mask == word(kind, 0)
}

/// How many sends a requester's CQE says that the NIC is done with.
#[inline(always)]
pub fn sq_cons(cqe: Cqe) -> u16 {
    let requester: RdmaCqeRequester = transmute!(cqe);
    requester.sq_cons.get()
}

#[inline(always)]
pub fn sent(entry: &SendEntry, summary: Summary, status: ibv_wc_status, qp_num: u32) -> ibv_wc {
    ibv_wc { byte_len: summary.length(), ..blank(entry.wr_id(), status, summary.opcode(), qp_num) }
}

/// A success with no immediate and no key, of which most is constants.
#[inline(always)]
pub fn received_plainly(cqe: &RdmaCqeResponder, wr_id: u64, qp_num: u32) -> ibv_wc {
    ibv_wc { byte_len: cqe.length.get(), ..blank(wr_id, IBV_WC_SUCCESS, IBV_WC_RECV, qp_num) }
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
    let imm_or_inv_rkey = cqe.imm_data_or_inv_r_key.get();
    if cqe.flags.imm_flg() {
        completion.wc_flags = IBV_WC_WITH_IMM;
        completion.__bindgen_anon_1.imm_data = transmute!(Be32::new(imm_or_inv_rkey));
        if cqe.flags.rdma_flg() {
            completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        }
    } else if cqe.flags.inv_flg() {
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
pub fn send_error(status: SendStatus) -> ibv_wc_status {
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
