//! A send's bytes: its WQE in the ring, and its burst in direct packet mode (DPM), which carries
//! the request to the NIC so that the NIC need not fetch it.

use qedr_hsi::*;
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::inline::{self, partial_word};
use super::ledger::{Signal, Summary};
use super::request::{Opcode, Operation, Payload, Request, refuse};
use crate::error::Refusal;
use crate::hw::doorbell::{Burst, Doorbell};
use crate::hw::ring::{Element, RingWriter, words};
use crate::hw::shuffle::Shuffle;
use crate::hw::window::Window;

const WORD_BYTES: usize = 8;
const SEND_FLAGS: ibv_send_flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;

/// What one send queue accepts, and adds to each request.
#[derive(Clone, Copy, Debug)]
pub struct SendCaps {
    pub max_inline: u16,
    pub sq_sig_all: bool,
    pub xrc: bool,
    pub atomics: bool,
    pub immediates: bool,
    /// The firmware wants every EDPM to ask for an ACK, not only signalled ones.
    pub edpm_always_acks: bool,
}

/// A valid request, from which nothing can fail any more.
#[derive(Clone, Copy)]
pub struct Wqe<'a> {
    pub wr_id: u64,
    operation: Operation,
    pub payload: Payload<'a>,
    /// Bytes in the payload.
    pub length: u32,
    flags: RdmaSqWqeFlags,
    pub signal: Signal,
    remote_srq: u32,
}

/// For each combination of [`SEND_FLAGS`].
const WQE_FLAGS: [RdmaSqWqeFlags; 8] = {
    let mut table = [RdmaSqWqeFlags::from_bits(0); 8];
    let (mut rest, mut asked) = (table.as_mut_slice(), 0);
    while let [flags, later @ ..] = rest {
        *flags = flags
            .with_comp_flg(asked & IBV_SEND_SIGNALED != 0)
            .with_rd_fence_flg(asked & IBV_SEND_FENCE != 0)
            .with_se_flg(asked & IBV_SEND_SOLICITED != 0);
        (rest, asked) = (later, asked + 1);
    }
    table
};

impl<'a> Wqe<'a> {
    #[inline(always)]
    pub fn new(request: &Request, payload: Payload<'a>, caps: &SendCaps) -> Result<Self, Refusal> {
        let (operation, opcode) = (request.operation, request.operation.opcode);
        if opcode.is_atomic() && !caps.atomics || opcode.has_immediate() && !caps.immediates {
            return refuse(Refusal::OpcodeNotOffered);
        }
        let length = match payload {
            Payload::Inline(_) if !opcode.takes_inline_data() => {
                return refuse(Refusal::InlineNotAllowed);
            }
            Payload::Inline(data) if data.len() > caps.max_inline.into() => {
                return refuse(Refusal::InlineTooLong);
            }
            Payload::Inline(data) => data.len() as u64,
            Payload::Sges(sges) if sges.len() > MAX_SGES => return refuse(Refusal::SgeCount),
            Payload::Sges(sges) if opcode.is_atomic() && sges.len() != 1 => {
                return refuse(Refusal::AtomicSgeCount);
            }
            Payload::Sges(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
        };
        if length > MAX_MESSAGE_BYTES.into() {
            return refuse(Refusal::MessageTooLong);
        }
        let asked = WQE_FLAGS.get((request.flags & SEND_FLAGS) as usize).copied();
        let implied = RdmaSqWqeFlags::default()
            .with_comp_flg(caps.sq_sig_all)
            .with_inline_flg(matches!(payload, Payload::Inline([_, ..])));
        let flags = RdmaSqWqeFlags::from_bits(asked.unwrap_or_default().bits() | implied.bits());
        Ok(Self {
            wr_id: request.wr_id,
            operation,
            payload,
            length: length as u32,
            flags,
            signal: if flags.comp_flg() { Signal::Program } else { Signal::Nobody },
            remote_srq: if caps.xrc { request.remote_srq } else { 0 },
        })
    }

    /// The size of the WQE, in elements.
    #[inline(always)]
    pub fn size(&self) -> u8 {
        let payload = match self.payload {
            Payload::Sges(sges) => sges.len(),
            Payload::Inline(data) => data.len().div_ceil(ELEMENT_BYTES),
        };
        2 + u8::from(self.operation.opcode.is_atomic()) + payload as u8
    }

    #[inline(always)]
    fn message_length(&self) -> u32 {
        if self.operation.opcode.is_atomic() { size_of::<u64>() as u32 } else { self.length }
    }

    #[inline(always)]
    pub fn add_signal(&mut self) {
        (self.flags, self.signal) = (self.flags.with_comp_flg(true), Signal::Added);
    }

    #[inline(always)]
    pub fn summary(&self, last_signaled: u16) -> Summary {
        Summary::new(self.message_length(), self.opcodes().1, self.signal, last_signaled)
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

    #[inline(always)]
    pub fn write_to(&self, ring: &mut RingWriter, previous_size: u8, shuffle: impl Shuffle) {
        self.elements(
            previous_size,
            #[inline(always)]
            |element| ring.push(element),
        );
        if let Payload::Inline(data) = self.payload {
            inline::write_to_ring(ring, data, shuffle);
        }
    }

    /// Gives `store` each element in order, apart from inline data.
    #[inline(always)]
    fn elements(&self, previous_size: u8, mut store: impl FnMut(Element)) {
        let Operation { opcode, remote, imm_or_inv_rkey, compare, swap_or_add } = self.operation;
        store(transmute!(RdmaSqCommonWqe {
            inv_key_or_imm_data: imm_or_inv_rkey.into(),
            length: self.message_length().into(),
            xrc_srq: self.remote_srq.into(),
            req_type: self.opcodes().0,
            flags: self.flags,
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

    /// Inline data goes by enhanced DPM, and SGEs by legacy DPM.
    #[inline(always)]
    pub fn burst(
        &self,
        doorbell: &mut Doorbell<RdmaPwmVal16Data>,
        window: Window,
        producer: RdmaPwmVal16Data,
        previous_size: u8,
        caps: &SendCaps,
    ) {
        doorbell.burst(
            window,
            producer,
            #[inline(always)]
            |burst| match self.payload {
                Payload::Inline(data) => self.write_edpm(burst, producer, data, caps),
                Payload::Sges(_) => self.write_ldpm(burst, producer, previous_size),
            },
        );
    }

    /// The packet itself, from after its base transport header.
    #[inline(always)]
    fn write_edpm(
        &self,
        burst: &mut Burst,
        producer: RdmaPwmVal16Data,
        mut data: &[u8],
        caps: &SendCaps,
    ) {
        let Operation { opcode, remote, imm_or_inv_rkey, .. } = self.operation;
        let (opcode, has_rdma_header, has_imm_header) = match opcode {
            Opcode::Send => (RoceOpcode::SEND_ONLY, false, false),
            Opcode::SendWithImm => (RoceOpcode::SEND_ONLY_WITH_IMM, false, true),
            Opcode::SendWithInv => (RoceOpcode::SEND_ONLY_WITH_INV, false, true),
            Opcode::Write => (RoceOpcode::RDMA_WRITE_ONLY, true, false),
            Opcode::WriteWithImm => (RoceOpcode::RDMA_WRITE_ONLY_WITH_IMM, true, true),
            // `new` refuses these inline data.
            Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd => return,
        };
        let bytes = usize::from(has_rdma_header) * size_of::<EdpmRdmaHeader>()
            + usize::from(has_imm_header) * size_of::<EdpmImmHeader>()
            + data.len();
        let params = DbRoceDpmParams::default()
            .with_dpm_type(DbDpmType::ROCE)
            .with_opcode(opcode)
            .with_ack_request(caps.edpm_always_acks | self.flags.comp_flg())
            .with_s_flg(self.flags.se_flg())
            .with_completion_flg(self.flags.comp_flg())
            .with_size(1 + bytes.div_ceil(WORD_BYTES) as u32)
            .with_wqe_size(bytes as u32);
        burst.push(header(producer, params));

        if has_rdma_header {
            let [address, key_and_length] = transmute!(EdpmRdmaHeader {
                remote_va: remote.address.into(),
                remote_key: remote.rkey.into(),
                dma_length: self.length.into(),
            });
            burst.push(address);
            burst.push(key_and_length);
        }
        if has_imm_header {
            // It shares its word with the first four bytes of data.
            let header = EdpmImmHeader { imm_data_or_inv_r_key: imm_or_inv_rkey.into() };
            let start: [u8; 4];
            (start, data) = match data.split_first_chunk() {
                Some((start, rest)) => (*start, rest),
                None => ((partial_word(data) as u32).to_le_bytes(), &[][..]),
            };
            burst.push(transmute!([transmute!(header), start]));
        }
        let (words, rest) = data.as_chunks();
        burst.extend(words);
        if !rest.is_empty() {
            burst.push(partial_word(data).to_le_bytes());
        }
    }

    /// The WQE as it is in the ring, with each word reversed.
    #[inline(always)]
    fn write_ldpm(&self, burst: &mut Burst, producer: RdmaPwmVal16Data, previous_size: u8) {
        let size = 1 + u32::from(self.size()) * (ELEMENT_BYTES / WORD_BYTES) as u32;
        let params = DbRoceDpmParams::default().with_size(size).with_dpm_type(DbDpmType::LEGACY);
        burst.push(header(producer, params));
        self.elements(
            previous_size,
            #[inline(always)]
            |element| {
                let [low, high] = words(element);
                burst.push(low.swap_bytes().to_ne_bytes());
                burst.push(high.swap_bytes().to_ne_bytes());
            },
        );
    }
}

#[inline(always)]
fn header(producer: RdmaPwmVal16Data, params: DbRoceDpmParams) -> [u8; WORD_BYTES] {
    transmute!(DbRoceDpmData { icid: producer.icid, prod_val: producer.value, params })
}
