//! Direct packet mode (DPM): a doorbell that carries its request with it.
//!
//! After a plain doorbell the NIC must fetch the WQE over PCIe, and then the data. A *burst* is a
//! run of stores to the doorbell page that spares it one fetch, or both.
//!
//! | Kind | For | The burst carries |
//! |---|---|---|
//! | Legacy (LDPM) | A request with SGEs | The WQE |
//! | Enhanced (EDPM) | Inline data | The packet itself |
//!
//! The first word of either is the firmware's `db_roce_dpm_data`. The kernel says which kinds there
//! are, and how large (`qedr_alloc_ucontext`). A NIC may abort any burst, and then reads the ring.

use qedr_hsi::*;
use zerocopy::transmute;

use super::inline::{InlineData, WORD_BYTES};
use super::request::{Opcode, Operation, Payload};
use super::wqe::{SendCaps, Wqe};
use crate::counts::tally::Count;
use crate::hw::doorbell::Burst;
use crate::hw::work_ring::words;

/// The most data that each kind of burst may carry or name, if there is that kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct DpmLimits {
    pub edpm: Option<u16>,
    pub ldpm: Option<u16>,
}

/// Which of a queue's requests may go by a burst, and what their bursts are.
#[repr(C)]
pub struct Bursts {
    /// Payloads shorter than these fit, so zero turns a kind off.
    edpm_below: u32,
    ldpm_below: u32,
    /// What the header of each of its EDPMs has.
    edpm_params: DbRoceDpmParams,
    limits: DpmLimits,
    is_loopback: bool,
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

impl Bursts {
    pub fn new(limits: DpmLimits, caps: SendCaps) -> Self {
        // No source gives the format of an EDPM on an XRC QP.
        let limits = DpmLimits { edpm: limits.edpm.filter(|_| !caps.xrc), ..limits };
        let edpm_params = DbRoceDpmParams::default()
            .with_dpm_type(DbDpmType::ROCE)
            .with_ack_request(caps.edpm_always_acks);
        let (edpm_below, ldpm_below) = (below(limits.edpm), below(limits.ldpm));
        Self { edpm_below, ldpm_below, edpm_params, limits, is_loopback: false }
    }

    /// Before firmware 8.59.1.0, an EDPM between two QPs of one port is lost until it is sent again
    /// (`release.txt`, in Marvell's driver).
    pub fn set_loopback(&mut self, is_loopback: bool) {
        self.edpm_below = below(self.limits.edpm.filter(|_| !is_loopback));
        self.is_loopback = is_loopback;
    }

    #[inline(always)]
    pub fn can_carry(&self, wqe: &Wqe) -> bool {
        wqe.length < if wqe.is_inline() { self.edpm_below } else { self.ldpm_below }
    }

    /// Why a lone request got the plain doorbell.
    #[inline(always)]
    pub fn why_not(&self, is_inline: bool, length: u32, is_idle: bool) -> Count {
        match if is_inline { self.limits.edpm } else { self.limits.ldpm } {
            None => Count::Unsupported,
            Some(_) if is_inline && self.is_loopback => Count::Loopback,
            Some(limit) if length > limit.into() => Count::TooLong,
            Some(_) if is_idle => Count::NoWindow,
            Some(_) => Count::Busy,
        }
    }

    /// `doorbell` is the plain one that the burst stands in for.
    #[inline(always)]
    pub fn write(
        &self,
        burst: &mut Burst,
        wqe: &Wqe,
        doorbell: RdmaPwmVal16Data,
        previous_size: u8,
    ) {
        match wqe.payload {
            Payload::Inline(data) => self.write_edpm(burst, wqe, doorbell, data),
            Payload::Sges(_) => write_ldpm(burst, wqe, doorbell, previous_size),
        }
    }

    /// The packet, from after its base transport header. It is big-endian, as on the wire.
    #[inline(always)]
    fn write_edpm(
        &self,
        burst: &mut Burst,
        wqe: &Wqe,
        doorbell: RdmaPwmVal16Data,
        data: InlineData,
    ) {
        let Operation { opcode, remote, imm_or_inv_rkey, .. } = wqe.operation;
        let (opcode, has_rdma_header, has_imm_header) = match opcode {
            Opcode::Send => (RoceOpcode::SEND_ONLY, false, false),
            Opcode::SendWithImm => (RoceOpcode::SEND_ONLY_WITH_IMM, false, true),
            Opcode::SendWithInv => (RoceOpcode::SEND_ONLY_WITH_INV, false, true),
            Opcode::Write => (RoceOpcode::RDMA_WRITE_ONLY, true, false),
            Opcode::WriteWithImm => (RoceOpcode::RDMA_WRITE_ONLY_WITH_IMM, true, true),
            // `Wqe::new` refuses these with inline data.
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
        let from_flags = EDPM_FLAGS.get(usize::from(wqe.flags().bits() % 32)).copied();
        let params =
            params.bits() | from_flags.unwrap_or_default().bits() | self.edpm_params.bits();
        burst.push(first_word(doorbell, DbRoceDpmParams::from_bits(params)));

        if has_rdma_header {
            let [address, key_and_length] = transmute!(EdpmRdmaHeader {
                remote_va: remote.address.into(),
                remote_key: remote.rkey.into(),
                dma_length: wqe.length.into(),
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
}

fn below(limit: Option<u16>) -> u32 {
    limit.map_or(0, |limit| u32::from(limit) + 1)
}

/// The WQE as it is in the ring, with each word reversed.
#[inline(always)]
fn write_ldpm(burst: &mut Burst, wqe: &Wqe, doorbell: RdmaPwmVal16Data, previous_size: u8) {
    let size = 1 + u32::from(wqe.size()) * (ELEMENT_BYTES / WORD_BYTES) as u32;
    let params = DbRoceDpmParams::default().with_size(size).with_dpm_type(DbDpmType::LEGACY);
    burst.push(first_word(doorbell, params));
    wqe.for_each_element(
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
fn first_word(doorbell: RdmaPwmVal16Data, params: DbRoceDpmParams) -> [u8; WORD_BYTES] {
    transmute!(DbRoceDpmData { icid: doorbell.icid, prod_val: doorbell.value, params })
}
