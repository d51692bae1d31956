//! Send requests, as both posting interfaces give them.

use qedr_hsi::Be32;
use rdma_core_sys::verbs::{ibv_send_flags, ibv_sge};

use super::inline::Inline;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opcode {
    #[default]
    Send,
    SendWithImm,
    SendWithInv,
    Write,
    WriteWithImm,
    Read,
    CompareSwap,
    FetchAdd,
}

impl Opcode {
    #[inline(always)]
    pub fn takes_inline_data(self) -> bool {
        use Opcode::*;
        match self {
            Send | SendWithImm | SendWithInv | Write | WriteWithImm => true,
            Read | CompareSwap | FetchAdd => false,
        }
    }

    #[inline(always)]
    pub fn is_atomic(self) -> bool {
        use Opcode::*;
        match self {
            CompareSwap | FetchAdd => true,
            Send | SendWithImm | SendWithInv | Write | WriteWithImm | Read => false,
        }
    }

    #[inline(always)]
    pub fn has_immediate(self) -> bool {
        use Opcode::*;
        match self {
            SendWithImm | WriteWithImm => true,
            Send | SendWithInv | Write | Read | CompareSwap | FetchAdd => false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// An opcode and its operands. Those that it does not use are zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub(super) opcode: Opcode,
    pub(super) remote: Remote,
    /// In host order.
    pub(super) imm_or_inv_rkey: u32,
    pub(super) compare: u64,
    pub(super) swap_or_add: u64,
}

impl Operation {
    #[inline(always)]
    fn new(opcode: Opcode, remote: Remote, imm_or_inv_rkey: u32) -> Self {
        Self { opcode, remote, imm_or_inv_rkey, compare: 0, swap_or_add: 0 }
    }

    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// Itself, with the operands that `opcode` does not use as constants too.
    #[inline(always)]
    pub(super) fn known_to_be(self, opcode: Opcode) -> Self {
        match opcode {
            Opcode::Send => Self::send(),
            Opcode::Write | Opcode::Read => Self::new(opcode, self.remote, 0),
            Opcode::SendWithImm
            | Opcode::SendWithInv
            | Opcode::WriteWithImm
            | Opcode::CompareSwap
            | Opcode::FetchAdd => Self { opcode, ..self },
        }
    }

    #[inline(always)]
    pub fn send() -> Self {
        Self::new(Opcode::Send, Remote::default(), 0)
    }

    #[inline(always)]
    pub fn send_with_imm(immediate: Be32) -> Self {
        Self::new(Opcode::SendWithImm, Remote::default(), immediate.get())
    }

    #[inline(always)]
    pub fn send_with_inv(rkey: u32) -> Self {
        Self::new(Opcode::SendWithInv, Remote::default(), rkey)
    }

    #[inline(always)]
    pub fn write(remote: Remote) -> Self {
        Self::new(Opcode::Write, remote, 0)
    }

    #[inline(always)]
    pub fn write_with_imm(remote: Remote, immediate: Be32) -> Self {
        Self::new(Opcode::WriteWithImm, remote, immediate.get())
    }

    #[inline(always)]
    pub fn read(remote: Remote) -> Self {
        Self::new(Opcode::Read, remote, 0)
    }

    #[inline(always)]
    pub fn compare_swap(remote: Remote, compare: u64, swap: u64) -> Self {
        Self { compare, swap_or_add: swap, ..Self::new(Opcode::CompareSwap, remote, 0) }
    }

    #[inline(always)]
    pub fn fetch_add(remote: Remote, add: u64) -> Self {
        Self { swap_or_add: add, ..Self::new(Opcode::FetchAdd, remote, 0) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub wr_id: u64,
    pub operation: Operation,
    /// `IBV_SEND_FENCE`, `_SIGNALED` and `_SOLICITED`. Other bits are ignored.
    pub flags: ibv_send_flags,
    /// Ignored unless the QP is XRC.
    pub remote_srq: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Sges(&'a [ibv_sge]),
    Inline(Inline<'a>),
}

#[inline(always)]
pub fn refuse<T>(refusal: Refusal) -> Result<T, Refusal> {
    unlikely();
    Err(refusal)
}
