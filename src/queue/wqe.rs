//! A send's WQE: its bytes in the ring.
//!
//! A WQE is a run of 16-byte elements. The first says what to do, and the second names the peer's
//! memory. An atomic has its operands in a third. Then come the SGEs, or the inline data. The
//! layouts are the firmware's `rdma_sq_*` structs, which Linux fills in `__qedr_post_send`.

use qedr_hsi::*;
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::ledger::{Index, Mark, Summary};
use super::request::{Opcode, Operation, Payload, Request, refuse};
use crate::hw::work_ring::{Appender, Element};
use crate::os::error::Refusal;

const SEND_FLAGS: ibv_send_flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;

/// What one send queue accepts, and adds to each request.
#[derive(Clone, Copy, Debug)]
pub struct SendCaps {
    pub max_inline: u16,
    pub sq_sig_all: bool,
    pub xrc: bool,
    pub atomics: bool,
    pub immediates: bool,
    /// The firmware wants every EDPM to ask for an ACK, and not only signaled ones.
    pub edpm_always_acks: bool,
}

/// A queue's [`SendCaps`], worked out once into what each request needs of them.
pub struct Encoding {
    /// For each combination of [`SEND_FLAGS`].
    flags: [RdmaSqWqeFlags; 8],
    /// Keeps a request's SRQ number only for XRC.
    srq_mask: u32,
    pub max_inline: u16,
    atomics: bool,
    immediates: bool,
}

impl Encoding {
    pub fn new(caps: SendCaps) -> Self {
        let flags = |asked: usize| {
            let has = |flag| asked as u32 & flag != 0;
            RdmaSqWqeFlags::default()
                .with_comp_flg(has(IBV_SEND_SIGNALED) || caps.sq_sig_all)
                .with_rd_fence_flg(has(IBV_SEND_FENCE))
                .with_se_flg(has(IBV_SEND_SOLICITED))
        };
        let SendCaps { max_inline, atomics, immediates, .. } = caps;
        let (flags, srq_mask) = (std::array::from_fn(flags), if caps.xrc { u32::MAX } else { 0 });
        Self { flags, srq_mask, max_inline, atomics, immediates }
    }
}

/// A request that has been checked, so that nothing can fail any more.
#[derive(Clone, Copy)]
pub struct Wqe<'a> {
    pub wr_id: u64,
    pub operation: Operation,
    pub payload: Payload<'a>,
    /// Bytes in the payload.
    pub length: u32,
    /// The WQE's flags, and [`Mark::AddedSignal`] in a bit that they leave free.
    marks: u32,
    remote_srq: u32,
}

impl<'a> Wqe<'a> {
    #[inline(always)]
    pub fn new(request: Request<'a>, encoding: &Encoding) -> Result<Self, Refusal> {
        let Request { wr_id, operation, payload, .. } = request;
        let opcode = operation.opcode;
        if opcode.is_atomic() && !encoding.atomics || opcode.has_immediate() && !encoding.immediates
        {
            return refuse(Refusal::OpcodeNotOffered);
        }
        let length = match payload {
            Payload::Inline(_) if !opcode.takes_inline_data() => {
                return refuse(Refusal::InlineNotAllowed);
            }
            Payload::Inline(data) if data.is_over(encoding.max_inline) => {
                return refuse(Refusal::InlineTooLong);
            }
            Payload::Inline(data) => data.bytes() as u64,
            Payload::Sges(sges) if sges.len() > MAX_SGES => return refuse(Refusal::SgeCount),
            Payload::Sges(sges) if opcode.is_atomic() && sges.len() != 1 => {
                return refuse(Refusal::AtomicSgeCount);
            }
            Payload::Sges(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
        };
        if length > MAX_MESSAGE_BYTES.into() {
            return refuse(Refusal::MessageTooLong);
        }
        let flags = encoding.flags.get((request.flags & SEND_FLAGS) as usize).copied();
        Ok(Self {
            wr_id,
            operation,
            payload,
            length: length as u32,
            marks: flags.unwrap_or_default().bits().into(),
            remote_srq: request.remote_srq & encoding.srq_mask,
        })
    }

    /// The size of the WQE, in elements.
    #[inline(always)]
    pub fn size(&self) -> u8 {
        let payload = match self.payload {
            Payload::Sges(sges) => sges.len(),
            Payload::Inline(data) => data.elements(),
        };
        2 + u8::from(self.operation.opcode.is_atomic()) + payload as u8
    }

    #[inline(always)]
    fn message_length(&self) -> u32 {
        if self.operation.opcode.is_atomic() { size_of::<u64>() as u32 } else { self.length }
    }

    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        matches!(self.payload, Payload::Inline(_))
    }

    #[inline(always)]
    pub fn flags(&self) -> RdmaSqWqeFlags {
        RdmaSqWqeFlags::from_bits(self.marks as u8 & !(Mark::AddedSignal as u8))
    }

    /// Whether the NIC will write a CQE for it.
    #[inline(always)]
    pub fn is_signaled(&self) -> bool {
        self.marks & Mark::Signaled as u32 != 0
    }

    /// Asks for a CQE that the program did not ask for.
    #[inline(always)]
    pub fn add_signal(&mut self) {
        self.marks |= Mark::Signaled as u32 | Mark::AddedSignal as u32;
    }

    /// What its entry in the ledger is to hold.
    #[inline(always)]
    pub fn summary(&self, previous_signal: Index) -> Summary {
        let is_not_inline = self.operation.opcode.takes_inline_data() && !self.is_inline();
        let marks = self.marks | if is_not_inline { Mark::NotInline as u32 } else { 0 };
        Summary::new(self.message_length(), self.opcodes().1, marks, previous_signal)
    }

    /// What the WQE calls the opcode, and what its completion does.
    #[inline(always)]
    fn opcodes(&self) -> (RdmaSqReqType, ibv_wc_opcode) {
        match self.operation.opcode {
            Opcode::Send => (RdmaSqReqType::SEND, IBV_WC_SEND),
            Opcode::SendWithImm => (RdmaSqReqType::SEND_WITH_IMM, IBV_WC_SEND),
            Opcode::SendWithInv => (RdmaSqReqType::SEND_WITH_INVALIDATE, IBV_WC_SEND),
            Opcode::Write => (RdmaSqReqType::RDMA_WR, IBV_WC_RDMA_WRITE),
            Opcode::WriteWithImm => (RdmaSqReqType::RDMA_WR_WITH_IMM, IBV_WC_RDMA_WRITE),
            Opcode::Read => (RdmaSqReqType::RDMA_RD, IBV_WC_RDMA_READ),
            Opcode::CompareSwap => (RdmaSqReqType::ATOMIC_CMP_AND_SWAP, IBV_WC_COMP_SWAP),
            Opcode::FetchAdd => (RdmaSqReqType::ATOMIC_ADD, IBV_WC_FETCH_ADD),
        }
    }

    /// Each WQE also has the size of the one before it (`prev_wqe_size`).
    #[inline(always)]
    pub fn write_to(&self, ring: &mut Appender, previous_size: u8) {
        self.for_each_element(
            previous_size,
            #[inline(always)]
            |element| ring.push(element),
        );
        if let Payload::Inline(data) = self.payload {
            data.write_to(ring);
        }
    }

    /// Gives `store` each element in order, apart from inline data.
    #[inline(always)]
    pub fn for_each_element(&self, previous_size: u8, mut store: impl FnMut(Element)) {
        let Operation { opcode, remote, imm_or_inv_rkey, compare, swap_or_add } = self.operation;
        let kind = RdmaSqWqeFlags::default().with_inline_flg(self.is_inline() && self.length > 0);
        store(transmute!(RdmaSqCommonWqe {
            inv_key_or_imm_data: imm_or_inv_rkey.into(),
            length: self.message_length().into(),
            xrc_srq: self.remote_srq.into(),
            req_type: self.opcodes().0,
            flags: RdmaSqWqeFlags::from_bits(self.flags().bits() | kind.bits()),
            wqe_size: self.size(),
            prev_wqe_size: previous_size,
        }));
        store(transmute!(RdmaSqRdmaWqe2nd {
            remote_va: remote.address.into(),
            r_key: remote.rkey.into(),
            reserved: [0; 4],
        }));
        if opcode.is_atomic() {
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::example::{CAPS, inline_send};
    use crate::queue::request::Remote;

    const BUFFER: ibv_sge = ibv_sge { addr: 0x7f00_0000_1000, length: 4096, lkey: 0x500 };

    fn with_sges(opcode: Opcode, sges: &[ibv_sge]) -> Request<'_> {
        let remote = Remote { address: 0x2000, rkey: 0x900 };
        let operation = Operation { opcode, remote, ..Operation::default() };
        Request { operation, payload: Payload::Sges(sges), ..inline_send(1, b"") }
    }

    fn check(request: Request) -> Result<Wqe, Refusal> {
        Wqe::new(request, &Encoding::new(CAPS))
    }

    #[test]
    fn a_write_is_a_header_the_peers_memory_and_an_sge() {
        let mut elements = Vec::new();
        let wqe = check(with_sges(Opcode::Write, &[BUFFER])).unwrap();
        wqe.for_each_element(5, |element| elements.push(element));

        let [header, remote, sge] = elements[..] else { panic!("three elements") };
        let header: RdmaSqCommonWqe = transmute!(header);
        assert_eq!((header.req_type, header.length.get()), (RdmaSqReqType::RDMA_WR, 4096));
        assert_eq!((header.wqe_size, header.prev_wqe_size), (3, 5));
        let remote: RdmaSqRdmaWqe2nd = transmute!(remote);
        assert_eq!((remote.remote_va.get(), remote.r_key.get()), (0x2000, 0x900));
        let sge: RdmaSqSge = transmute!(sge);
        assert_eq!((sge.addr.get(), sge.l_key.get()), (BUFFER.addr, BUFFER.lkey));
    }

    #[test]
    fn inline_data_takes_an_element_for_each_16_bytes() {
        let size = |bytes| check(inline_send(1, &vec![0; bytes])).unwrap().size();
        assert_eq!([0, 1, 16, 17, 256].map(size), [2, 3, 3, 4, 18]);
    }

    #[test]
    fn a_request_that_the_nic_could_not_take_is_refused() {
        let refusal = |request| check(request).err();
        let huge = ibv_sge { length: 1 << 30, ..BUFFER };
        assert_eq!(refusal(inline_send(1, &[0; 257])), Some(Refusal::InlineTooLong));
        assert_eq!(refusal(with_sges(Opcode::Send, &[BUFFER; 5])), Some(Refusal::SgeCount));
        assert_eq!(refusal(with_sges(Opcode::FetchAdd, &[])), Some(Refusal::AtomicSgeCount));
        assert_eq!(check(with_sges(Opcode::Read, &[huge; 2])).err(), Some(Refusal::MessageTooLong));
    }
}
