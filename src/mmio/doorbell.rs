//! Plain doorbells and their recovery records.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use qedr_hsi::{RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::transmute;

use super::DoorbellPage;
use super::barrier::flush_doorbells;
use crate::dma::Pages;
use crate::error::{Error, Result};

/// A doorbell word, and the integer that one store instruction writes it as.
pub trait Word: Copy {
    type Raw: Copy;
    fn raw(self) -> Self::Raw;
}

impl Word for RdmaPwmVal16Data {
    type Raw = u32;
    #[inline(always)]
    fn raw(self) -> u32 {
        transmute!(self)
    }
}

impl Word for RdmaPwmVal32Data {
    type Raw = u64;
    #[inline(always)]
    fn raw(self) -> u64 {
        transmute!(self)
    }
}

pub struct Register<W: Word> {
    address: NonNull<W::Raw>,
    _page: Arc<DoorbellPage>,
}

// SAFETY: the register belongs to the page, which is kept alive, and is only ever stored to.
unsafe impl<W: Word> Send for Register<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Sync for Register<W> {}

impl<W: Word> Register<W> {
    pub fn new(page: &Arc<DoorbellPage>, offset: u32) -> Result<Self> {
        let address = page.pages().field(offset as usize);
        let address = address.ok_or(Error::invalid("the kernel gave a bad doorbell offset"))?;
        Ok(Self { address, _page: page.clone() })
    }

    /// Stores `word`. The last store to the page must have been flushed.
    #[inline(always)]
    pub fn store_and_flush(&self, word: W) {
        // SAFETY: `new` checked that the address is aligned and inside the page.
        unsafe { self.address.write_volatile(word.raw()) };
        // Unflushed, it could merge with another queue's store to the same address, or be
        // overtaken by the next lock holder's.
        flush_doorbells();
    }
}

/// The word that the kernel rings again after the NIC has dropped doorbells.
pub enum Record {
    Mapped(Pages),
    /// The kernel has no recovery. A word that nobody reads saves the data path a test.
    Unread(Box<AtomicU64>),
}

impl Record {
    pub fn none() -> Self {
        Self::Unread(Box::default())
    }
}

/// A register and its record.
pub struct Doorbell<W: Word> {
    register: Register<W>,
    record: NonNull<W::Raw>,
    _record: Box<Record>,
}

// SAFETY: the record is kept alive, and is only ever stored to, by one instruction.
unsafe impl<W: Word> Send for Doorbell<W> {}
// SAFETY: as above.
unsafe impl<W: Word> Sync for Doorbell<W> {}

impl<W: Word> Doorbell<W> {
    pub fn new(register: Register<W>, record: Record) -> Self {
        let owner = Box::new(record);
        let record = match &*owner {
            Record::Mapped(pages) => pages.start().cast(),
            Record::Unread(word) => NonNull::from(&**word).cast(),
        };
        Self { register, record, _record: owner }
    }

    /// Tells the kernel alone.
    #[inline(always)]
    pub fn record(&self, word: W) {
        // SAFETY: a record is at least 8 aligned, writable bytes.
        unsafe { self.record.write_volatile(word.raw()) };
    }

    /// What precedes a doorbell or a burst that announces `word`.
    #[inline(always)]
    pub fn prepare(&self, word: W) {
        // The NIC may read the ring as soon as it hears of it, from us or from the kernel.
        flush_doorbells();
        // Recorded first, a dropped doorbell is recovered however long this thread is preempted.
        self.record(word);
    }

    #[inline(always)]
    pub fn ring(&self, word: W) {
        self.prepare(word);
        self.register.store_and_flush(word);
    }
}
