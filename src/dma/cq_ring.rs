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
    fn first(&self) -> *mut Cqe {
        self.pages.start().as_ptr().cast()
    }

    #[inline(always)]
    pub fn cursor(&self) -> CqCursor<'_> {
        let head = self.head.load(Relaxed);
        let slot = head.map_addr(|address| address & !1);
        CqCursor { ring: self, slot, toggle: head.addr() as u8 & 1 }
    }
}

/// A slot of the ring, on a given lap.
#[derive(Clone, Copy)]
pub struct CqCursor<'a> {
    ring: &'a CqRing,
    slot: *mut Cqe,
    /// 0 or 1.
    toggle: u8,
}

impl CqCursor<'_> {
    /// Whether the NIC has written this slot on this lap.
    #[inline(always)]
    pub fn is_written(self) -> bool {
        let flags = self.slot.cast::<u8>().wrapping_add(offset_of!(RdmaCqeCommon, flags));
        // SAFETY: a cursor is always on a slot of the ring.
        let flags = RdmaCqeFlags::from_bits(unsafe { flags.read_volatile() });
        u8::from(flags.toggle_bit()) == self.toggle
    }

    #[inline(always)]
    pub fn read(self) -> Option<Cqe> {
        if !self.is_written() {
            return None;
        }
        barrier::after_ownership();
        let words = self.slot.cast::<u64>();
        // SAFETY: a slot is four aligned words, and any bits are a valid `Cqe`.
        let word = |index| unsafe { words.add(index).read_volatile() };
        Some([word(0), word(1), word(2), word(3)])
    }

    /// Replaces a CQE that has not been consumed, which the NIC therefore leaves alone.
    pub fn overwrite(self, cqe: Cqe) {
        let mut common: RdmaCqeCommon = transmute!(cqe);
        common.flags = common.flags.with_toggle_bit(self.toggle == 1);
        // SAFETY: a cursor is always on a slot of the ring.
        unsafe { self.slot.write_volatile(transmute!(common)) };
    }

    #[inline(always)]
    #[must_use]
    pub fn next(self) -> Self {
        let slot = self.slot.wrapping_add(1);
        if slot.addr() == self.ring.end {
            crate::queue::unlikely();
            return Self { slot: self.ring.first(), toggle: self.toggle ^ 1, ..self };
        }
        Self { slot, ..self }
    }

    #[must_use]
    pub fn previous(self) -> Self {
        if self.slot == self.ring.first() {
            let last = self.slot.with_addr(self.ring.end).wrapping_sub(1);
            return Self { slot: last, toggle: 1 - self.toggle, ..self };
        }
        Self { slot: self.slot.wrapping_sub(1), ..self }
    }

    /// Makes this slot the ring's head.
    #[inline(always)]
    pub fn commit(self) {
        let head = self.slot.map_addr(|address| address | usize::from(self.toggle));
        self.ring.head.store(head, Relaxed);
    }
}
