//! The bytes that stock does not write, which keep whatever the ring held a lap earlier.
//!
//! The offsets are written out, so that a mistake in `qedr-hsi` cannot hide a difference.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stale {
    /// `inv_key_or_imm_data`, for opcodes that have neither.
    UnusedImmediate,
    /// `xrc_srq`, on an RC QP.
    UnusedXrcSrq,
    AtomicLength,
    /// The last four bytes of an atomic's second element.
    AtomicPadding,
    /// `cmp_data` of a fetch-and-add.
    UnusedCompare,
    /// The rest of the last element of inline data.
    InlinePadding,
    /// The seven bytes after `num_sges`.
    SrqHeaderPadding,
}

/// Told of each field whose stale bytes differed from what we write.
type Report<'a> = &'a mut dyn FnMut(Stale);

impl Stale {
    pub const ALL: [Self; 7] = {
        use Stale::*;
        [
            UnusedImmediate,
            UnusedXrcSrq,
            AtomicLength,
            AtomicPadding,
            UnusedCompare,
            InlinePadding,
            SrqHeaderPadding,
        ]
    };

    fn replace(self, bytes: &mut [u8], ours: &[u8], report: Report) {
        if bytes != ours {
            report(self);
            bytes.copy_from_slice(ours);
        }
    }

    fn zero(self, wqe: &mut [u8], range: Range<usize>, report: Report) {
        self.replace(&mut wqe[range.clone()], &[0; 16][..range.len()], report);
    }
}

fn reverse_words(bytes: &mut [u8]) {
    bytes.chunks_mut(8).for_each(<[u8]>::reverse);
}

pub fn replace_in_send(wqe: &mut [u8], is_xrc: bool, report: Report) {
    let (req_type, is_inline) = (wqe[12], wqe[13] & 0x10 != 0);
    if ![1, 2, 4].contains(&req_type) {
        Stale::UnusedImmediate.zero(wqe, 0..4, report);
    }
    if !is_xrc {
        Stale::UnusedXrcSrq.zero(wqe, 8..12, report);
    }
    if req_type >= 6 {
        Stale::AtomicLength.replace(&mut wqe[4..8], &[8, 0, 0, 0], report);
        Stale::AtomicPadding.zero(wqe, 28..32, report);
    }
    if req_type == 7 {
        Stale::UnusedCompare.zero(wqe, 32..40, report);
    }
    if is_inline {
        let length = u32::from_le_bytes(wqe[4..8].try_into().unwrap()) as usize;
        let data = &mut wqe[32..];
        reverse_words(data);
        Stale::InlinePadding.zero(data, length..data.len(), report);
        reverse_words(data);
    }
}

/// After its header, the burst is a WQE with each word reversed.
pub fn replace_in_ldpm(burst: &mut [u8], is_xrc: bool, report: Report) {
    let wqe = &mut burst[8..];
    reverse_words(wqe);
    replace_in_send(wqe, is_xrc, report);
    reverse_words(wqe);
}

pub fn replace_in_shared_receive(wqe: &mut [u8], report: Report) {
    Stale::SrqHeaderPadding.zero(wqe, 9..16, report);
}
