//! What a send asks for. In the verbs' words, everything on an SQ is a "send", even an RDMA read.

use rdma_core_sys::verbs::{ibv_send_flags, ibv_sge};

use super::inline::InlineData;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opcode {
    /// A message, which fills a receive that the peer has posted.
    #[default]
    Send,
    /// The same, with 32 bits of immediate data for the peer's completion.
    SendWithImm,
    /// The same, with a key that the peer is to invalidate.
    SendWithInv,
    /// Writes the peer's memory. The peer's program is not told.
    Write,
    /// The same, and it also completes one of the peer's receives, with immediate data.
    WriteWithImm,
    /// Reads the peer's memory.
    Read,
    /// An atomic, on 8 bytes of the peer's memory.
    CompareSwap,
    /// The other atomic.
    FetchAdd,
}

impl Opcode {
    #[inline(always)]
    pub fn takes_inline_data(self) -> bool {
        !(self == Self::Read || self.is_atomic())
    }

    #[inline(always)]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    #[inline(always)]
    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendWithImm | Self::WriteWithImm)
    }
}

/// Memory of the peer's, and the key that it gave us for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// An opcode and its operands. Those that it does not use are zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub opcode: Opcode,
    pub remote: Remote,
    /// In host order.
    pub imm_or_inv_rkey: u32,
    pub compare: u64,
    pub swap_or_add: u64,
}

/// Our side's data.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Scatter/gather entries: ranges of registered memory, which the NIC reads or fills by itself.
    Sges(&'a [ibv_sge]),
    /// Bytes that we copy into the request.
    Inline(InlineData<'a>),
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The program's name for it, which its completion gives back.
    pub wr_id: u64,
    pub operation: Operation,
    pub payload: Payload<'a>,
    /// `IBV_SEND_SIGNALED` asks for a completion. Of the other bits, only `IBV_SEND_FENCE` and
    /// `IBV_SEND_SOLICITED` are read.
    pub flags: ibv_send_flags,
    /// Ignored unless the QP is XRC.
    pub remote_srq: u32,
}

#[inline(always)]
pub fn refuse<T>(refusal: Refusal) -> Result<T, Refusal> {
    unlikely();
    Err(refusal)
}
