//! The ring that the NIC writes CQEs into. It is the NIC's: two CQEs share a cache line, and a NIC
//! that writes whole lines would undo a store of ours. So nothing here can write to it.

use std::marker::PhantomData;
use std::mem::offset_of;

use qedr_hsi::{CQE_BYTES, RdmaCqeCommon, RdmaCqeFlags};

use super::barrier;
use super::cpu::unlikely;
use super::pages::Pages;
use crate::error::Result;

/// A private copy of a CQE, which the NIC can no longer change.
pub type Cqe = [u64; CQE_BYTES / 8];

/// A place in the stream of CQEs. It is one word, so that one atomic can hold it: the count of
/// earlier CQEs, then the slot's offset, whose low bit is the toggle that a CQE there will have.
#[derive(Clone, Copy)]
pub struct Position(pub u64);

impl Position {
    pub const START: Self = Self(1);

    #[inline(always)]
    pub fn count(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn offset(self) -> usize {
        self.0 as u32 as usize & !(CQE_BYTES - 1)
    }
}

pub struct CqRing(Pages);

impl CqRing {
    /// At least `slots`, rounded up to whole pages as the kernel does.
    pub fn new(slots: u32) -> Result<Self> {
        Pages::zeroed(slots as usize * CQE_BYTES).map(Self)
    }

    pub fn pages(&self) -> &Pages {
        &self.0
    }

    #[inline(always)]
    pub fn slots(&self) -> u32 {
        (self.0.bytes() / CQE_BYTES) as u32
    }

    /// The slot at `position`, if the NIC has written it on that lap.
    #[inline(always)]
    fn written(&self, position: Position) -> Option<Written<'_>> {
        if position.offset() >= self.0.bytes() {
            unlikely();
            return None;
        }
        let slot = self.0.start().as_ptr().wrapping_add(position.offset());
        // SAFETY: the offset is a multiple of a CQE's size and inside the pages, so the slot is.
        unsafe { Written::new(slot.cast(), position.0 as u8) }
    }

    #[inline(always)]
    pub fn is_written(&self, position: Position) -> bool {
        self.written(position).is_some()
    }

    #[inline(always)]
    pub fn read(&self, position: Position) -> Option<Cqe> {
        Some(self.written(position)?.read())
    }

    /// Up to `most` of the CQEs from `position` to the end of the ring.
    #[inline(always)]
    pub fn run(&self, position: Position, most: usize) -> Run<'_> {
        let to_end = self.0.bytes().saturating_sub(position.offset()) / CQE_BYTES;
        let next = self.0.start().as_ptr().wrapping_add(position.offset()).cast();
        Run { next, left: to_end.min(most), toggle: position.0 as u8 & 1, ring: PhantomData }
    }

    /// The position `cqes` later, which is at most a lap.
    #[inline(always)]
    pub fn advance(&self, position: Position, cqes: u32) -> Position {
        let later =
            Position(position.0.wrapping_add(u64::from(cqes) * (1 << 32 | CQE_BYTES as u64)));
        if later.offset() >= self.0.bytes() {
            unlikely();
            return Position((later.0 - self.0.bytes() as u64) ^ 1);
        }
        later
    }

    /// How many CQEs are written from `position` on. They are in one run, so halving finds its end.
    pub fn written_from(&self, position: Position) -> u32 {
        if !self.is_written(position) {
            return 0;
        }
        let (mut written, mut unwritten) = (1, self.slots());
        while written < unwritten {
            let middle = written.midpoint(unwritten);
            match self.is_written(self.advance(position, middle)) {
                true => written = middle + 1,
                false => unwritten = middle,
            }
        }
        written
    }
}

/// A slot whose toggle bit has shown that the NIC is done with it.
struct Written<'a>(*const Cqe, PhantomData<&'a CqRing>);

impl Written<'_> {
    /// The low bit of `toggle` is the lap's.
    ///
    /// # Safety
    /// `slot` is one of a ring that is borrowed for as long as the result lives.
    #[inline(always)]
    unsafe fn new(slot: *const Cqe, toggle: u8) -> Option<Self> {
        let flags = slot.cast::<u8>().wrapping_add(offset_of!(RdmaCqeCommon, flags));
        // SAFETY: the flags are inside the slot.
        let flags = RdmaCqeFlags::from_bits(unsafe { flags.read_volatile() });
        ((u8::from(flags.toggle_bit()) ^ toggle) & 1 == 0).then_some(Self(slot, PhantomData))
    }

    #[inline(always)]
    fn read(self) -> Cqe {
        barrier::after_ownership();
        // SAFETY: a slot is four aligned words of the ring, and any bits are a valid `Cqe`.
        let word = |index| unsafe { self.0.cast::<u64>().add(index).read_volatile() };
        [word(0), word(1), word(2), word(3)]
    }
}

/// CQEs that follow each other on one lap, so that reading them needs no test for the ring's end.
pub struct Run<'a> {
    next: *const Cqe,
    /// Slots of the ring from `next` on.
    left: usize,
    toggle: u8,
    ring: PhantomData<&'a CqRing>,
}

impl Iterator for Run<'_> {
    type Item = Cqe;

    #[inline(always)]
    fn next(&mut self) -> Option<Cqe> {
        self.left = self.left.checked_sub(1)?;
        // SAFETY: a slot was left, so `next` is one, and the ring is borrowed.
        let slot = unsafe { Written::new(self.next, self.toggle) }?;
        self.next = self.next.wrapping_add(1);
        Some(slot.read())
    }
}
