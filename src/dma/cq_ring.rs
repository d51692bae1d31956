//! The ring that the NIC writes CQEs into.

use std::mem::offset_of;

use qedr_hsi::{CQE_BYTES, RdmaCqeCommon, RdmaCqeFlags};
use zerocopy::transmute;

use super::Pages;
use crate::error::Result;
use crate::mmio::barrier;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::Relaxed;

/// A private copy of a CQE, which the NIC can no longer change.
pub type Cqe = [u64; CQE_BYTES / 8];

pub struct CqRing {
    /// The oldest unconsumed slot. Its low bit is the toggle that a CQE there will have, so that
    /// one load without the lock gives a consistent pair.
    head: AtomicPtr<Cqe>,
    end: usize,
    pages: Pages,
}

impl CqRing {
    /// At least `slots`, rounded up to whole pages as the kernel does.
    pub fn new(slots: u32) -> Result<Self> {
        let pages = Pages::zeroed(slots as usize * CQE_BYTES)?;
        let start = pages.start().as_ptr().cast::<Cqe>();
        let head = AtomicPtr::new(start.map_addr(|address| address | 1));
        Ok(Self { head, end: start.addr() + pages.bytes(), pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    pub fn slots(&self) -> u32 {
        (self.pages.bytes() / CQE_BYTES) as u32
    }

    #[inline(always)]
    pub fn cursor(&self) -> CqCursor<'_> {
        CqCursor { ring: self, tagged: self.head.load(Relaxed) }
    }
}

/// A slot of the ring, on a given lap.
#[derive(Clone, Copy)]
pub struct CqCursor<'a> {
    ring: &'a CqRing,
    tagged: *mut Cqe,
}

impl CqCursor<'_> {
    #[inline(always)]
    fn slot(self) -> *mut Cqe {
        self.tagged.map_addr(|address| address & !1)
    }

    #[inline(always)]
    fn toggle(self) -> bool {
        self.tagged.addr() & 1 != 0
    }

    /// Whether the NIC has written this slot on this lap.
    #[inline(always)]
    pub fn is_written(self) -> bool {
        let flags = self.slot().cast::<u8>().wrapping_add(offset_of!(RdmaCqeCommon, flags));
        // SAFETY: a cursor is always on a slot of the ring.
        RdmaCqeFlags::from_bits(unsafe { flags.read_volatile() }).toggle_bit() == self.toggle()
    }

    #[inline(always)]
    pub fn read(self) -> Option<Cqe> {
        if !self.is_written() {
            return None;
        }
        barrier::after_ownership();
        let words = self.slot().cast::<u64>();
        // SAFETY: a slot is four aligned words, and any bits are a valid `Cqe`.
        let word = |index| unsafe { words.add(index).read_volatile() };
        Some([word(0), word(1), word(2), word(3)])
    }

    /// Replaces a CQE that has not been consumed, which the NIC therefore leaves alone.
    pub fn overwrite(self, cqe: Cqe) {
        let mut common: RdmaCqeCommon = transmute!(cqe);
        common.flags = common.flags.with_toggle_bit(self.toggle());
        // SAFETY: a cursor is always on a slot of the ring.
        unsafe { self.slot().write_volatile(transmute!(common)) };
    }

    #[inline(always)]
    #[must_use]
    pub fn next(self) -> Self {
        let mut tagged = self.tagged.wrapping_add(1);
        if tagged.addr() >= self.ring.end {
            crate::queue::unlikely();
            tagged = tagged.map_addr(|address| (address - self.ring.pages.bytes()) ^ 1);
        }
        Self { tagged, ..self }
    }

    #[must_use]
    pub fn previous(self) -> Self {
        let mut tagged = self.tagged;
        if self.slot().cast() == self.ring.pages.start().as_ptr() {
            tagged = tagged.map_addr(|address| (address + self.ring.pages.bytes()) ^ 1);
        }
        Self { tagged: tagged.wrapping_sub(1), ..self }
    }

    /// Makes this slot the ring's head.
    #[inline(always)]
    pub fn commit(self) {
        self.ring.head.store(self.tagged, Relaxed);
    }
}
