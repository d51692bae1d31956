//! Every store that the NIC hears: plain doorbells and DPM bursts, with their fences and their
//! recovery records.
//!
//! A doorbell is a store to a page of the NIC's own memory, which says "queue N now has M
//! requests". The page is write-combining (`qedr_mmap`, in Linux's `qedr/verbs.c`). So the CPU may
//! hold stores to it back, merge them and reorder them, until a fence sends them on.
//!
//! A busy NIC may drop doorbells. Each queue therefore keeps its last one in a recovery record, and
//! the kernel rings all the records again after a drop (`qed_db_rec_handler`).

use std::ptr::NonNull;

use qedr_hsi::{DPM_WINDOW_STRIDE, DPM_WINDOW_WORDS, RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::transmute;

use super::barrier::fence_doorbells;
use super::pages::Pages;
use super::window::{DoorbellPage, Window};
use crate::os::cpu::prefetch;
use crate::os::error::{Error, Result};
use crate::os::heap::Shared;

/// A doorbell word, and the integer that one store instruction writes it as.
///
/// # Safety
/// `Raw` is `u32` or `u64`, so that it fits a recovery record.
pub unsafe trait Word: Copy {
    type Raw: Copy;
    fn raw(self) -> Self::Raw;
}

// SAFETY: it is `u32`.
unsafe impl Word for RdmaPwmVal16Data {
    type Raw = u32;
    #[inline(always)]
    fn raw(self) -> u32 {
        transmute!(self)
    }
}

// SAFETY: it is `u64`.
unsafe impl Word for RdmaPwmVal32Data {
    type Raw = u64;
    #[inline(always)]
    fn raw(self) -> u64 {
        transmute!(self)
    }
}

#[derive(Clone)]
pub struct Register<W: Word> {
    address: NonNull<W::Raw>,
    _page: Shared<DoorbellPage>,
}

// SAFETY: the register belongs to the page, which is kept alive, and is only ever stored to.
unsafe impl<W: Word> Send for Register<W> {}
// SAFETY: stores from several threads are what the NIC expects, as all queues share its registers.
unsafe impl<W: Word> Sync for Register<W> {}

impl<W: Word> Register<W> {
    pub fn new(page: &Shared<DoorbellPage>, offset: u32) -> Result<Self> {
        let address = page.pages().field(offset as usize);
        let address = address.ok_or(Error::invalid("the kernel gave a bad doorbell offset"))?;
        Ok(Self { address, _page: page.clone() })
    }

    /// Stores `word`. A fence must have followed the last store to the page.
    #[inline(always)]
    pub fn store_and_fence(&self, word: W) {
        // SAFETY: `new` checked that the address is aligned and inside the page.
        unsafe { self.address.write_volatile(word.raw()) };
        // Without this fence, the store could still be in CPU A's write-combining buffer when A
        // unlocks. CPU B would ring a later count first, and A's would then take the NIC back.
        // Or A would ring another queue at the same address, and the buffer would keep only that.
        fence_doorbells();
    }
}

/// The word that the kernel rings again after the NIC has dropped doorbells.
enum RecoveryRecord {
    Mapped(Pages),
    /// The kernel has no recovery. A word that nobody reads saves the data path a test.
    Unread(std::cell::Cell<u64>),
}

/// A register and its recovery record.
#[repr(C)]
pub struct Doorbell<W: Word> {
    record: NonNull<W::Raw>,
    register: Register<W>,
    _owner: Shared<RecoveryRecord>,
}

// SAFETY: a `Cell` record is stored to only through `&mut`, and a mapped one is the kernel's memory.
unsafe impl<W: Word> Send for Doorbell<W> {}

impl<W: Word> Doorbell<W> {
    pub fn new(register: Register<W>, record: Option<Pages>) -> Result<Self> {
        let owner =
            Shared::new(record.map_or(RecoveryRecord::Unread(0.into()), RecoveryRecord::Mapped))?;
        let record = match &*owner {
            RecoveryRecord::Mapped(pages) => pages.start().cast(),
            RecoveryRecord::Unread(word) => NonNull::from(word).cast(),
        };
        Ok(Self { record, register, _owner: owner })
    }

    pub fn register(&self) -> &Register<W> {
        &self.register
    }

    #[inline(always)]
    pub fn prefetch_record(&self) {
        prefetch(self.record.as_ptr());
    }

    /// Tells the kernel alone.
    #[inline(always)]
    pub fn record(&mut self, word: W) {
        // SAFETY: a record is at least 8 aligned, writable bytes, which `self` keeps alive.
        unsafe { self.record.write_volatile(word.raw()) };
    }

    #[inline(always)]
    pub fn ring(&mut self, word: W) {
        self.ring_recording(word, word);
    }

    /// Rings `word`, and has the kernel ring `record` if the NIC drops doorbells.
    #[inline(always)]
    pub fn ring_recording(&mut self, word: W, record: W) {
        // Without this fence, the doorbell could overtake the stores to the ring, and the NIC would
        // fetch the last lap's WQE. The same goes for the record, which the kernel may ring at once.
        fence_doorbells();
        // Record first, so that the kernel can replay a dropped doorbell even if we are preempted next.
        self.record(record);
        self.register.store_and_fence(word);
    }

    /// Announces `word` by the burst that `write` pushes.
    #[inline(always)]
    pub fn burst(&mut self, window: Window, word: W, write: impl FnOnce(&mut Burst)) {
        // If the NIC aborts the burst it fetches the WQE, which must be in memory by then.
        fence_doorbells();
        let mut burst = Burst { window, written: 0 };
        write(&mut burst);
        // Without this fence, the window's next owner could write on another CPU while the end of
        // this burst is still in our buffer, and the NIC would get the two mixed.
        fence_doorbells();
        // Record last, or the kernel's replay could announce the request before its burst arrives.
        self.record(word);
    }
}

/// A fence follows this many bytes of a burst. It is every kernel's `edpm_trans_size`.
pub const TRANSFER_BYTES: usize = 64;
const WORD_BYTES: usize = 8;
const TRANSFER_WORDS: usize = TRANSFER_BYTES / WORD_BYTES;

type BurstWord = [u8; WORD_BYTES];

pub struct Burst<'a> {
    window: Window<'a>,
    written: usize,
}

impl Burst<'_> {
    #[inline(always)]
    pub fn push(&mut self, word: BurstWord) {
        self.fence_if_due();
        self.store(&[word]);
    }

    /// The same as a `push` of each, with a test for each transfer in place of each word.
    #[inline(always)]
    pub fn extend(&mut self, words: &[BurstWord]) {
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
            // Each 64 bytes are in a buffer of their own, and buffers leave in any order. Without
            // this fence a later part could arrive first, and the NIC would abort the burst.
            fence_doorbells();
        }
    }

    /// Fewer words than a transfer, with no loop.
    #[inline(always)]
    fn store_some(&mut self, words: &[BurstWord]) {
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
    fn store<const COUNT: usize>(&mut self, words: &[BurstWord; COUNT]) {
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
        unsafe { self.window.start.add(self.written % REACH) }
    }
}
