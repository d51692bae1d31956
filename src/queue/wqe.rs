//! A send's bytes: its WQE in the ring, and its burst in direct packet mode (DPM), which carries
//! the request to the NIC so that the NIC need not fetch it.

use qedr_hsi::*;
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::inline::{Inline, WORD_BYTES};
use super::ledger::Summary;
use super::request::{Opcode, Operation, Payload, Request, refuse};
use crate::hw::doorbell::{Burst, Doorbell};
use crate::hw::ring::{Element, RingWriter, words};
use crate::hw::shuffle::Shuffle;
use crate::hw::window::Window;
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
    pub has_added_signal: bool,
    remote_srq: u32,
}

/// A queue's [`SendCaps`], worked out once into what each request needs of them.
pub struct Encoding {
    /// For each combination of [`SEND_FLAGS`].
    flags: [RdmaSqWqeFlags; 8],
    /// Keeps a request's SRQ number only for XRC.
    srq_mask: u32,
    edpm_params: DbRoceDpmParams,
    max_inline: u16,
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
        let edpm_params = DbRoceDpmParams::default()
            .with_dpm_type(DbDpmType::ROCE)
            .with_ack_request(caps.edpm_always_acks);
        let SendCaps { max_inline, atomics, immediates, .. } = caps;
        let (flags, srq_mask) = (std::array::from_fn(flags), if caps.xrc { u32::MAX } else { 0 });
        Self { flags, srq_mask, edpm_params, max_inline, atomics, immediates }
    }
}

/// What an EDPM's header repeats of each combination of a WQE's flags.
const EDPM_FLAGS: [DbRoceDpmParams; 32] = {
    let mut table = [DbRoceDpmParams::from_bits(0); 32];
    let (mut rest, mut bits) = (table.as_mut_slice(), 0);
    while let [params, later @ ..] = rest {
        let flags = RdmaSqWqeFlags::from_bits(bits);
        *params = params
            .with_ack_request(flags.comp_flg())
            .with_completion_flg(flags.comp_flg())
            .with_s_flg(flags.se_flg());
        (rest, bits) = (later, bits + 1);
    }
    table
};

impl<'a> Wqe<'a> {
    #[inline(always)]
    pub fn new(
        request: &Request,
        payload: Payload<'a>,
        encoding: &Encoding,
    ) -> Result<Self, Refusal> {
        let (operation, opcode) = (request.operation, request.operation.opcode);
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
        let flags = flags.unwrap_or_default();
        Ok(Self {
            wr_id: request.wr_id,
            operation,
            payload,
            length: length as u32,
            flags,
            has_added_signal: false,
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
    pub fn is_signalled(&self) -> bool {
        self.flags.comp_flg()
    }

    /// The program must not have asked for one.
    #[inline(always)]
    pub fn add_signal_if(&mut self, adds: bool) {
        let added = RdmaSqWqeFlags::default().with_comp_flg(adds);
        self.flags = RdmaSqWqeFlags::from_bits(self.flags.bits() | added.bits());
        self.has_added_signal = adds;
    }

    #[inline(always)]
    pub fn summary(&self, last_signaled: u16) -> Summary {
        let signals = u8::from(self.is_signalled()) + u8::from(self.has_added_signal);
        Summary::new(self.message_length(), self.opcodes().1, signals, last_signaled)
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
            data.write_to(ring, shuffle);
        }
    }

    /// Gives `store` each element in order, apart from inline data.
    #[inline(always)]
    fn elements(&self, previous_size: u8, mut store: impl FnMut(Element)) {
        let Operation { opcode, remote, imm_or_inv_rkey, compare, swap_or_add } = self.operation;
        let has_data = matches!(self.payload, Payload::Inline(data) if data.bytes() > 0);
        let kind = RdmaSqWqeFlags::default().with_inline_flg(has_data);
        store(transmute!(RdmaSqCommonWqe {
            inv_key_or_imm_data: imm_or_inv_rkey.into(),
            length: self.message_length().into(),
            xrc_srq: self.remote_srq.into(),
            req_type: self.opcodes().0,
            flags: RdmaSqWqeFlags::from_bits(self.flags.bits() | kind.bits()),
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
        encoding: &Encoding,
    ) {
        doorbell.burst(
            window,
            producer,
            #[inline(always)]
            |burst| match self.payload {
                Payload::Inline(data) => self.write_edpm(burst, producer, data, encoding),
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
        data: Inline,
        encoding: &Encoding,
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
        let rdma_bytes = usize::from(has_rdma_header) * size_of::<EdpmRdmaHeader>();
        let (bytes, words) = match has_imm_header {
            false => (data.bytes(), data.words()),
            true => {
                let bytes = size_of::<EdpmImmHeader>() + data.bytes();
                (bytes, bytes.div_ceil(WORD_BYTES))
            }
        };
        let params = DbRoceDpmParams::default()
            .with_opcode(opcode)
            .with_size((1 + rdma_bytes / WORD_BYTES + words) as u32)
            .with_wqe_size((rdma_bytes + bytes) as u32);
        let from_flags = EDPM_FLAGS.get(usize::from(self.flags.bits() % 32)).copied();
        let params =
            params.bits() | from_flags.unwrap_or_default().bits() | encoding.edpm_params.bits();
        let params = DbRoceDpmParams::from_bits(params);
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
        if !has_imm_header {
            burst.extend(data.body());
            data.last_word().inspect(|last| burst.push(last.to_le_bytes()));
            return;
        }
        // The header takes half a word, so each word of data is split over two.
        let header = EdpmImmHeader { imm_data_or_inv_r_key: imm_or_inv_rkey.into() };
        let mut carried = u64::from(u32::from_le_bytes(transmute!(header)));
        for word in data.body().iter().map(|word| u64::from_le_bytes(*word)) {
            burst.push((carried | word << 32).to_le_bytes());
            carried = word >> 32;
        }
        let last = data.last_word().unwrap_or(0);
        burst.push((carried | last << 32).to_le_bytes());
        if words > data.body().len() + 1 {
            burst.push((last >> 32).to_le_bytes());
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
