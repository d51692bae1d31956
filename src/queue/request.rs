//! Send requests: checking them, and the elements that their WQEs are made of.

use qedr_hsi::*;
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::ledger::Sent;
use crate::dma::Element;
use crate::error::Refusal;

#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// An opcode and its operands. Those that it does not use are zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub(super) kind: RdmaSqReqType,
    pub(super) remote: Remote,
    /// The immediate's value, or the key to invalidate.
    pub(super) tag: u32,
    compare: u64,
    swap_or_add: u64,
}

impl Operation {
    #[inline(always)]
    fn new(kind: RdmaSqReqType, remote: Remote, tag: u32) -> Self {
        Self { kind, remote, tag, compare: 0, swap_or_add: 0 }
    }

    #[inline(always)]
    pub fn send() -> Self {
        Self::new(RdmaSqReqType::SEND, Remote::default(), 0)
    }

    #[inline(always)]
    pub fn send_with_imm(immediate: Be32) -> Self {
        Self::new(RdmaSqReqType::SEND_WITH_IMM, Remote::default(), immediate.get())
    }

    #[inline(always)]
    pub fn send_with_inv(key: u32) -> Self {
        Self::new(RdmaSqReqType::SEND_WITH_INVALIDATE, Remote::default(), key)
    }

    #[inline(always)]
    pub fn write(remote: Remote) -> Self {
        Self::new(RdmaSqReqType::RDMA_WR, remote, 0)
    }

    #[inline(always)]
    pub fn write_with_imm(remote: Remote, immediate: Be32) -> Self {
        Self::new(RdmaSqReqType::RDMA_WR_WITH_IMM, remote, immediate.get())
    }

    #[inline(always)]
    pub fn read(remote: Remote) -> Self {
        Self::new(RdmaSqReqType::RDMA_RD, remote, 0)
    }

    #[inline(always)]
    pub fn compare_swap(remote: Remote, compare: u64, swap: u64) -> Self {
        let plain = Self::new(RdmaSqReqType::ATOMIC_CMP_AND_SWAP, remote, 0);
        Self { compare, swap_or_add: swap, ..plain }
    }

    #[inline(always)]
    pub fn fetch_add(remote: Remote, add: u64) -> Self {
        Self { swap_or_add: add, ..Self::new(RdmaSqReqType::ATOMIC_ADD, remote, 0) }
    }

    /// Sends and writes.
    #[inline(always)]
    pub fn takes_inline_data(&self) -> bool {
        self.kind != RdmaSqReqType::RDMA_RD && !self.is_atomic()
    }

    #[inline(always)]
    pub(super) fn is_atomic(&self) -> bool {
        matches!(self.kind, RdmaSqReqType::ATOMIC_CMP_AND_SWAP | RdmaSqReqType::ATOMIC_ADD)
    }

    #[inline(always)]
    fn has_immediate(&self) -> bool {
        matches!(self.kind, RdmaSqReqType::SEND_WITH_IMM | RdmaSqReqType::RDMA_WR_WITH_IMM)
    }

    #[inline(always)]
    fn completion_opcode(&self) -> ibv_wc_opcode {
        match self.kind {
            RdmaSqReqType::RDMA_WR | RdmaSqReqType::RDMA_WR_WITH_IMM => IBV_WC_RDMA_WRITE,
            RdmaSqReqType::RDMA_RD => IBV_WC_RDMA_READ,
            RdmaSqReqType::ATOMIC_CMP_AND_SWAP => IBV_WC_COMP_SWAP,
            RdmaSqReqType::ATOMIC_ADD => IBV_WC_FETCH_ADD,
            _ => IBV_WC_SEND,
        }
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
    Inline(&'a [u8]),
}

/// What one send queue accepts, and adds to each request.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub max_inline: u16,
    pub signal_all: bool,
    pub xrc: bool,
    pub atomics: bool,
    pub immediates: bool,
}

/// [`Rules`], with what can be worked out before a request comes.
pub(super) struct Encoding {
    rules: Rules,
    /// For each combination of [`Self::SEND_FLAGS`].
    flags: [RdmaSqWqeFlags; 8],
    remote_srq_mask: u32,
}

impl Encoding {
    const SEND_FLAGS: ibv_send_flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;

    pub fn new(rules: Rules) -> Self {
        let flags = std::array::from_fn(|asked| {
            let has = |flag| asked as ibv_send_flags & flag != 0;
            RdmaSqWqeFlags::default()
                .with_comp_flg(has(IBV_SEND_SIGNALED) || rules.signal_all)
                .with_rd_fence_flg(has(IBV_SEND_FENCE))
                .with_se_flg(has(IBV_SEND_SOLICITED))
        });
        Self { rules, flags, remote_srq_mask: if rules.xrc { u32::MAX } else { 0 } }
    }
}

/// A valid request, from which nothing can fail any more.
#[derive(Clone, Copy)]
pub(super) struct Wqe<'a> {
    pub wr_id: u64,
    pub operation: Operation,
    pub payload: Payload<'a>,
    /// Bytes in the payload.
    pub length: u32,
    pub flags: RdmaSqWqeFlags,
    remote_srq: u32,
}

impl<'a> Wqe<'a> {
    #[inline(always)]
    pub fn new(
        request: &Request,
        payload: Payload<'a>,
        encoding: &Encoding,
    ) -> Result<Self, Refusal> {
        let (operation, rules) = (request.operation, &encoding.rules);
        if operation.is_atomic() && !rules.atomics || operation.has_immediate() && !rules.immediates
        {
            return refuse(Refusal::OpcodeNotOffered);
        }
        let length = match payload {
            Payload::Inline(_) if !operation.takes_inline_data() => {
                return refuse(Refusal::InlineNotAllowed);
            }
            Payload::Inline(data) if data.len() > rules.max_inline.into() => {
                return refuse(Refusal::InlineTooLong);
            }
            Payload::Inline(data) => data.len() as u64,
            Payload::Sges(sges) if sges.len() > MAX_SGES => return refuse(Refusal::SgeCount),
            Payload::Sges(sges) if operation.is_atomic() && sges.len() != 1 => {
                return refuse(Refusal::AtomicSgeCount);
            }
            Payload::Sges(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
        };
        if length > MAX_MESSAGE_BYTES.into() {
            return refuse(Refusal::MessageTooLong);
        }
        let asked = (request.flags & Encoding::SEND_FLAGS) as usize;
        let mut flags = encoding.flags.get(asked).copied().unwrap_or_default();
        if let Payload::Inline([_, ..]) = payload {
            flags = flags.with_inline_flg(true);
        }
        let remote_srq = request.remote_srq & encoding.remote_srq_mask;
        Ok(Self {
            wr_id: request.wr_id,
            operation,
            payload,
            length: length as u32,
            flags,
            remote_srq,
        })
    }

    /// The size of the WQE, in elements.
    #[inline(always)]
    pub fn size(&self) -> u8 {
        let payload = match self.payload {
            Payload::Sges(sges) => sges.len(),
            Payload::Inline(data) => data.len().div_ceil(ELEMENT_BYTES),
        };
        2 + u8::from(self.operation.is_atomic()) + payload as u8
    }

    #[inline(always)]
    fn message_length(&self) -> u32 {
        if self.operation.is_atomic() { size_of::<u64>() as u32 } else { self.length }
    }

    #[inline(always)]
    pub fn completion(&self) -> Sent {
        let opcode = self.operation.completion_opcode();
        Sent { wr_id: self.wr_id, length: self.message_length(), opcode }
    }

    /// Gives `store` each element in order, apart from inline data.
    #[inline(always)]
    pub fn elements(&self, previous_size: u8, mut store: impl FnMut(Element)) {
        let Operation { kind, remote, tag, compare, swap_or_add } = self.operation;
        store(transmute!(RdmaSqCommonWqe {
            inv_key_or_imm_data: tag.into(),
            length: self.message_length().into(),
            xrc_srq: self.remote_srq.into(),
            req_type: kind,
            flags: self.flags,
            wqe_size: self.size(),
            prev_wqe_size: previous_size,
        }));
        store(transmute!(RdmaSqRdmaWqe2nd {
            remote_va: remote.address.into(),
            r_key: remote.key.into(),
            reserved: [0; 4],
        }));
        if self.operation.is_atomic() {
            let (cmp_data, swap_data) = (compare.into(), swap_or_add.into());
            store(transmute!(RdmaSqAtomicWqe3rd { cmp_data, swap_data }));
        }
        if let Payload::Sges(sges) = self.payload {
            for sge in sges {
                let (length, addr, l_key) = (sge.length.into(), sge.addr.into(), sge.lkey.into());
                store(transmute!(RdmaSqSge { length, addr, l_key }));
            }
        }
    }
}

#[inline(always)]
pub(crate) fn refuse<T>(refusal: Refusal) -> Result<T, Refusal> {
    super::unlikely();
    Err(refusal)
}
