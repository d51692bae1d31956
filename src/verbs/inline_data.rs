//! Which requests are inline, and their bytes.
//!
//! The SGEs of an inline request name plain memory of the program's. The CPU reads it during the
//! post, so it need not be registered.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use qedr_hsi::MAX_INLINE_ROCE;
use rdma_core_sys::verbs::{IBV_SEND_FENCE, IBV_SEND_INLINE, ibv_sge};

use super::work_request::{SendWr, array, takes_inline_data};
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::heap::Shared;
use crate::queue::request::refuse;

/// Where inline data is copied to, if it must be.
pub type Buffer = MaybeUninit<[u8; MAX_INLINE_ROCE]>;

const LIMIT: (usize, Refusal) = (MAX_INLINE_ROCE, Refusal::InlineTooLong);

/// `QEDR_RS_INLINE=on`: small sends and writes are inline, whether or not they are flagged.
pub struct InlineAll {
    has_translated_region: Shared<AtomicBool>,
    max_inline: u16,
}

impl InlineAll {
    /// # Safety
    /// Until `has_translated_region` is set, the address in any SGE of the QP's is a pointer to
    /// memory that the CPU can read. That is what the user promises with the variable.
    pub unsafe fn new(has_translated_region: Shared<AtomicBool>, max_inline: u16) -> Self {
        Self { has_translated_region, max_inline }
    }

    /// A fenced request waits for earlier reads, which may bring its data. And once a region has
    /// an iova of its own, an SGE's address may be that and not a pointer.
    #[inline(always)]
    fn covers(&self, wr: &SendWr, sges: &[ibv_sge]) -> bool {
        // A NULL address is left for the NIC to fail, as it would without the variable.
        let length = |sge: &ibv_sge| match sge.addr == 0 && sge.length > 0 {
            true => u64::from(u32::MAX),
            false => sge.length.into(),
        };
        sges.iter().map(length).sum::<u64>() <= self.max_inline.into()
            && !wr.has_flag(IBV_SEND_FENCE)
            && !self.has_translated_region.load(Relaxed)
    }
}

/// What a request has for its data.
pub enum Data<'a> {
    Sges(&'a [ibv_sge]),
    Inline(&'a [u8]),
}

impl SendWr {
    /// The flag means nothing on a read or an atomic. Inline data in several SGEs is joined in `buffer`.
    #[inline(always)]
    pub fn data<'a>(
        &'a self,
        inline_all: &Option<InlineAll>,
        buffer: Option<&'a mut Buffer>,
    ) -> Result<Data<'a>, Refusal> {
        let sges = self.sges()?;
        let is_inline = self.has_flag(IBV_SEND_INLINE)
            || inline_all.as_ref().is_some_and(|all| (unlikely(), all.covers(self, sges)).1);
        if !is_inline || !takes_inline_data(self.opcode()) {
            return Ok(Data::Sges(sges));
        }
        // SAFETY: the request is flagged inline, or `InlineAll` vouches for its addresses.
        let piece = |sge: &ibv_sge| unsafe {
            bytes(ptr::with_exposed_provenance(sge.addr as usize), sge.length as usize)
        };
        match sges {
            [only] => piece(only),
            _ => gather(buffer.ok_or(Refusal::SgeCount)?, sges.iter().map(piece)),
        }
        .map(Data::Inline)
    }
}

/// One piece of inline data.
///
/// # Safety
/// As for [`array`].
#[inline(always)]
pub unsafe fn bytes<'a>(start: *const u8, length: usize) -> Result<&'a [u8], Refusal> {
    // SAFETY: the caller's promise.
    unsafe { array(start, length, LIMIT) }
}

/// Joins `pieces` in `buffer`.
#[inline(always)]
pub fn gather<'a, 'b>(
    buffer: &'a mut Buffer,
    pieces: impl Iterator<Item = Result<&'b [u8], Refusal>>,
) -> Result<&'a [u8], Refusal> {
    let (start, mut length) = (buffer.as_mut_ptr().cast::<u8>(), 0);
    for piece in pieces {
        let piece = piece?;
        if piece.len() > MAX_INLINE_ROCE - length {
            return refuse(Refusal::InlineTooLong);
        }
        // SAFETY: the piece fits in what is left of the buffer.
        unsafe { copy_short(piece, start.add(length)) };
        length += piece.len();
    }
    // SAFETY: that many bytes have been written, and the buffer is borrowed for `'a`.
    Ok(unsafe { slice::from_raw_parts(start, length) })
}

/// Copies by moves that may overlap. A call of `memcpy` would cost more than these few bytes do.
///
/// # Safety
/// `to` has room for `from`.
#[inline(always)]
unsafe fn copy_short(from: &[u8], to: *mut u8) {
    /// Copies the first `N` bytes and the last `N`, if there are that many.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(from: &[u8], to: *mut u8) -> bool {
        let Some((first, last)) = from.first_chunk::<N>().zip(from.last_chunk::<N>()) else {
            return false;
        };
        // SAFETY: both ranges are inside the first `from.len()` bytes of `to`.
        unsafe {
            to.cast::<[u8; N]>().write(*first);
            to.add(from.len() - N).cast::<[u8; N]>().write(*last);
        }
        true
    }
    // SAFETY: each copy stays inside the first `from.len()` bytes of `to`.
    unsafe {
        if from.len() <= 16 {
            let _ = both_ends::<8>(from, to)
                || both_ends::<4>(from, to)
                || both_ends::<2>(from, to)
                || both_ends::<1>(from, to);
        } else if from.len() <= 32 {
            both_ends::<16>(from, to);
        } else if from.len() <= 64 {
            both_ends::<32>(from, to);
        } else if from.len() <= 128 {
            both_ends::<64>(from, to);
        } else {
            both_ends::<{ MAX_INLINE_ROCE / 2 }>(from, to);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_length_are_joined_whole_up_to_the_limit() {
        let data = Vec::from_iter((0..=255).chain([7]));
        for length in 0..=MAX_INLINE_ROCE + 1 {
            for cut in [0, 1, length / 3, length].map(|cut| cut.min(length)) {
                let (pieces, mut buffer) = (data[..length].split_at(cut), Buffer::zeroed());
                let joined = gather(&mut buffer, [Ok(pieces.0), Ok(pieces.1)].into_iter());
                assert_eq!(joined, data[..256].get(..length).ok_or(Refusal::InlineTooLong));
            }
        }
    }
}
