//! DPM windows, and who may write a burst into each.
//!
//! The words of a burst do not name their queue, so a thread owns a window from the header to the
//! last fence.

use std::ptr::NonNull;
use std::sync::Arc;

use qedr_hsi::{DPM_WINDOW_STRIDE, DPM_WINDOW_WORDS};

use super::barrier::flush_doorbells;
use crate::dma::Pages;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Held, Sharing, SpinLock};

/// The NIC collects only about 8 bursts at a time.
const MAX_WINDOWS: usize = 16;
const WORD_BYTES: usize = 8;

/// A cache line each, or threads in different windows would slow each other.
#[derive(Default)]
#[repr(align(64))]
struct Window(SpinLock);

pub struct DoorbellPage {
    pages: Pages,
    window_count: usize,
    /// Words between two fences in a burst.
    transfer_words: usize,
    windows: [Window; MAX_WINDOWS],
}

impl DoorbellPage {
    /// `transfer_bytes` is the kernel's `edpm_trans_size`.
    pub fn new(pages: Pages, windows: usize, transfer_bytes: usize) -> Arc<Self> {
        let window_count = windows.min(pages.bytes() / DPM_WINDOW_STRIDE).clamp(1, MAX_WINDOWS);
        let transfer_words = match transfer_bytes / WORD_BYTES {
            0 => DPM_WINDOW_WORDS,
            words => words,
        };
        Arc::new(Self { pages, window_count, transfer_words, windows: Default::default() })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// Takes a window out of common use. Window 0 always stays.
    pub fn reserve_window(self: &Arc<Self>) -> Option<ReservedWindow> {
        let (index, held) =
            (1..self.window_count).rev().find_map(|index| Some((index, self.claim(index)?)))?;
        std::mem::forget(held);
        Some(ReservedWindow { page: self.clone(), index })
    }

    #[inline(always)]
    fn claim(&self, index: usize) -> Option<Held<'_>> {
        self.windows.get(index)?.0.try_lock()
    }

    /// `index` is below `window_count`.
    #[inline(always)]
    fn burst<'a>(&'a self, index: usize, held: Option<Held<'a>>) -> Burst<'a> {
        // SAFETY: `new` allowed no more windows than fit the pages, and any page holds window 0.
        let window = unsafe { self.pages.start().add(index * DPM_WINDOW_STRIDE) }.cast();
        let transfer_words = self.transfer_words;
        Burst { window, written: 0, next_fence: transfer_words, transfer_words, _held: held }
    }
}

/// A window that belongs to one thread domain.
pub struct ReservedWindow {
    page: Arc<DoorbellPage>,
    index: usize,
}

impl Drop for ReservedWindow {
    fn drop(&mut self) {
        if let Some(window) = self.page.windows.get(self.index) {
            window.0.unlock();
        }
    }
}

/// One send queue's way to a window.
pub struct Windows {
    page: Arc<DoorbellPage>,
    /// The window that was free last time. Busy threads drift apart, and a lone one stays in 0.
    usual: AtomicUsize,
    reserved: Option<Arc<ReservedWindow>>,
}

impl Windows {
    pub fn new(page: &Arc<DoorbellPage>, reserved: Option<Arc<ReservedWindow>>) -> Self {
        Self { page: page.clone(), usual: AtomicUsize::new(0), reserved }
    }

    /// Never waits: without a window the caller rings the plain doorbell.
    #[inline(always)]
    pub fn open(&self, sharing: Sharing) -> Option<Burst<'_>> {
        if let (Sharing::OneThread, Some(reserved)) = (sharing, &self.reserved) {
            return Some(reserved.page.burst(reserved.index, None));
        }
        let usual = self.usual.load(Relaxed);
        let (index, held) = match self.page.claim(usual) {
            Some(held) => (usual, held),
            None => self.claim_another()?,
        };
        Some(self.page.burst(index, Some(held)))
    }

    #[inline(always)]
    fn claim_another(&self) -> Option<(usize, Held<'_>)> {
        let claim = |index| Some((index, self.page.claim(index)?));
        let (index, held) = (0..self.page.window_count).find_map(claim)?;
        self.usual.store(index, Relaxed);
        Some((index, held))
    }
}

/// A burst in progress. Dropping it flushes it and frees the window.
pub struct Burst<'a> {
    window: NonNull<u64>,
    written: usize,
    next_fence: usize,
    transfer_words: usize,
    _held: Option<Held<'a>>,
}

impl Burst<'_> {
    #[inline(always)]
    pub fn push(&mut self, word: [u8; WORD_BYTES]) {
        if self.written == self.next_fence {
            // Write-combining buffers leave in any order, and the NIC aborts at a gap.
            flush_doorbells();
            self.next_fence += self.transfer_words;
        }
        debug_assert!(self.written < DPM_WINDOW_WORDS);
        let index = self.written % (DPM_WINDOW_STRIDE / WORD_BYTES);
        // SAFETY: the index is inside the window's stride, which is inside the page.
        unsafe { self.window.add(index).write_volatile(u64::from_ne_bytes(word)) };
        self.written += 1;
    }

    #[inline(always)]
    pub fn extend(&mut self, words: &[[u8; WORD_BYTES]]) {
        for word in words {
            self.push(*word);
        }
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        flush_doorbells();
    }
}
