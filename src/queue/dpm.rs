//! Direct packet mode: doorbells that carry the request, so that the NIC need not fetch it.

use qedr_hsi::*;
use zerocopy::transmute;

use super::inline::partial_word;
use super::request::Wqe;
use crate::dma::words;
use crate::mmio::Burst;

const WORD_BYTES: usize = 8;

/// What the kernel offers, or what is left of it for one QP.
#[derive(Clone, Copy, Debug, Default)]
pub struct DpmOffer {
    /// The most data in an EDPM, if there is EDPM.
    pub edpm_limit: Option<u16>,
    /// The most data that the SGEs of an LDPM may name, if there is LDPM.
    pub ldpm_limit: Option<u16>,
    /// The firmware wants every EDPM to ask for an ACK, not only signalled ones.
    pub always_ack: bool,
}

/// The part of an EDPM's header that follows from whether it is solicited and signalled.
pub(super) struct EdpmParams([[DbRoceDpmParams; 2]; 2]);

impl EdpmParams {
    pub fn new(always_ack: bool) -> Self {
        let params = |solicited, signalled| {
            DbRoceDpmParams::default()
                .with_dpm_type(DbDpmType::ROCE)
                .with_ack_request(always_ack || signalled)
                .with_s_flg(solicited)
                .with_completion_flg(signalled)
        };
        Self(
            [false, true]
                .map(|solicited| [false, true].map(|signalled| params(solicited, signalled))),
        )
    }

    #[inline(always)]
    fn of(&self, flags: RdmaSqWqeFlags) -> DbRoceDpmParams {
        let index = 2 * usize::from(flags.se_flg()) + usize::from(flags.comp_flg());
        self.0.as_flattened().get(index).copied().unwrap_or_default()
    }
}

/// An EDPM: the packet itself, from after its base transport header.
#[inline(always)]
pub(super) fn enhanced(
    mut burst: Burst,
    producer: RdmaPwmVal16Data,
    wqe: &Wqe,
    mut data: &[u8],
    params: &EdpmParams,
) {
    let (opcode, has_remote, has_tag) = match wqe.operation.kind {
        RdmaSqReqType::SEND => (RoceOpcode::SEND_ONLY, false, false),
        RdmaSqReqType::SEND_WITH_IMM => (RoceOpcode::SEND_ONLY_WITH_IMM, false, true),
        RdmaSqReqType::SEND_WITH_INVALIDATE => (RoceOpcode::SEND_ONLY_WITH_INV, false, true),
        RdmaSqReqType::RDMA_WR => (RoceOpcode::RDMA_WRITE_ONLY, true, false),
        // No other kind takes inline data.
        _ => (RoceOpcode::RDMA_WRITE_ONLY_WITH_IMM, true, true),
    };
    let bytes = usize::from(has_remote) * size_of::<EdpmRdmaHeader>()
        + usize::from(has_tag) * size_of::<EdpmImmHeader>()
        + data.len();
    let params = params
        .of(wqe.flags)
        .with_size(1 + bytes.div_ceil(WORD_BYTES) as u32)
        .with_opcode(opcode)
        .with_wqe_size(bytes as u32);
    burst.push(header(producer, params));

    if has_remote {
        let [address, key_and_length] = transmute!(EdpmRdmaHeader {
            remote_va: wqe.operation.remote.address.into(),
            remote_key: wqe.operation.remote.key.into(),
            dma_length: wqe.length.into(),
        });
        burst.push(address);
        burst.push(key_and_length);
    }
    if has_tag {
        // The tag shares its word with the first four bytes of data.
        let tag = EdpmImmHeader { imm_data_or_inv_r_key: wqe.operation.tag.into() };
        let start: [u8; 4];
        (start, data) = match data.split_first_chunk() {
            Some((start, rest)) => (*start, rest),
            None => ((partial_word(data) as u32).to_le_bytes(), &[][..]),
        };
        burst.push(transmute!([transmute!(tag), start]));
    }
    let (words, rest) = data.as_chunks();
    burst.extend(words);
    if !rest.is_empty() {
        burst.push(partial_word(data).to_le_bytes());
    }
}

/// An LDPM: the WQE as it is in the ring, with each word reversed.
#[inline(always)]
pub(super) fn legacy(mut burst: Burst, producer: RdmaPwmVal16Data, wqe: &Wqe, previous_size: u8) {
    let size = 1 + u32::from(wqe.size()) * (ELEMENT_BYTES / WORD_BYTES) as u32;
    let params = DbRoceDpmParams::default().with_size(size).with_dpm_type(DbDpmType::LEGACY);
    burst.push(header(producer, params));
    wqe.elements(
        previous_size,
        #[inline(always)]
        |element| {
            let [low, high] = words(element);
            burst.push(low.swap_bytes().to_ne_bytes());
            burst.push(high.swap_bytes().to_ne_bytes());
        },
    );
}

#[inline(always)]
fn header(producer: RdmaPwmVal16Data, params: DbRoceDpmParams) -> [u8; WORD_BYTES] {
    transmute!(DbRoceDpmData { icid: producer.icid, prod_val: producer.value, params })
}
