//! The stores and fences of one DPM burst.

use std::ptr::NonNull;

use qedr_hsi::{DPM_WINDOW_STRIDE, DPM_WINDOW_WORDS};

use super::barrier::flush_doorbells;
use crate::sync::Held;

/// A fence follows this many bytes of a burst. It is every kernel's `edpm_trans_size`.
pub const TRANSFER_BYTES: usize = 64;
const WORD_BYTES: usize = 8;
const TRANSFER_WORDS: usize = TRANSFER_BYTES / WORD_BYTES;

type Word = [u8; WORD_BYTES];

/// A burst in progress. Dropping it flushes it and frees the window.
pub struct Burst<'a> {
    window: NonNull<u64>,
    written: usize,
    _held: Option<Held<'a>>,
}

impl<'a> Burst<'a> {
    /// # Safety
    /// `window` starts [`DPM_WINDOW_STRIDE`] aligned bytes that stay mapped for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(window: NonNull<u64>, held: Option<Held<'a>>) -> Self {
        Self { window, written: 0, _held: held }
    }

    #[inline(always)]
    pub fn push(&mut self, word: Word) {
        self.fence_if_due();
        self.store(&[word]);
    }

    /// The same as a `push` of each, with a test for each transfer in place of each word.
    #[inline(always)]
    pub fn extend(&mut self, words: &[Word]) {
        let room = self.written.next_multiple_of(TRANSFER_WORDS) - self.written;
        let Some((head, words)) = words.split_at_checked(room) else {
            return self.store_some(words);
        };
        self.store_some(head);
        let (transfers, tail) = words.as_chunks::<TRANSFER_WORDS>();
        for transfer in transfers {
            self.fence_if_due();
            self.store(transfer);
        }
        if !tail.is_empty() {
            self.fence_if_due();
            self.store_some(tail);
        }
    }

    #[inline(always)]
    fn fence_if_due(&self) {
        if self.written.is_multiple_of(TRANSFER_WORDS) && self.written > 0 {
            // Write-combining buffers leave in any order, and the NIC aborts at a gap.
            flush_doorbells();
        }
    }

    /// Fewer words than a transfer, with no loop.
    #[inline(always)]
    fn store_some(&mut self, words: &[Word]) {
        if let Some(four) = words.first_chunk::<4>() {
            self.store(four);
        }
        let (_, words) = words.as_chunks::<4>();
        if let Some(two) = words.first_chunk::<2>() {
            self.store(two);
        }
        if let (_, [one]) = words.as_chunks::<2>() {
            self.store(&[*one]);
        }
    }

    #[inline(always)]
    fn store<const COUNT: usize>(&mut self, words: &[Word; COUNT]) {
        const { assert!(COUNT <= TRANSFER_WORDS) };
        let start = self.next();
        for (index, word) in words.iter().enumerate() {
            // SAFETY: `next` leaves room for a transfer.
            unsafe { start.add(index).write_volatile(u64::from_ne_bytes(*word)) };
        }
        self.written += COUNT;
    }

    /// The place of the next word, with at least a transfer of the window's stride after it.
    #[inline(always)]
    fn next(&self) -> NonNull<u64> {
        const REACH: usize = DPM_WINDOW_STRIDE / WORD_BYTES / 2;
        const { assert!(DPM_WINDOW_WORDS <= REACH && TRANSFER_WORDS <= REACH) };
        debug_assert!(self.written <= DPM_WINDOW_WORDS);
        // SAFETY: the index is in the first half of the stride.
        unsafe { self.window.add(self.written % REACH) }
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        flush_doorbells();
    }
}
