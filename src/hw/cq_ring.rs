//! The ring that the NIC writes CQEs into. It is the NIC's: two CQEs share a cache line, and a NIC
//! that writes whole lines would undo a store of ours. So nothing here can write to it.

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
    fn written(&self, position: Position) -> Option<*const u64> {
        if position.offset() >= self.0.bytes() {
            unlikely();
            return None;
        }
        let slot = self.0.start().as_ptr().wrapping_add(position.offset());
        // SAFETY: the offset is a multiple of a CQE's size and inside the pages, so the slot is.
        let flags = unsafe { slot.add(offset_of!(RdmaCqeCommon, flags)).read_volatile() };
        let toggle = u8::from(RdmaCqeFlags::from_bits(flags).toggle_bit());
        ((toggle ^ position.0 as u8) & 1 == 0).then_some(slot.cast())
    }

    #[inline(always)]
    pub fn is_written(&self, position: Position) -> bool {
        self.written(position).is_some()
    }

    #[inline(always)]
    pub fn read(&self, position: Position) -> Option<Cqe> {
        let words = self.written(position)?;
        barrier::after_ownership();
        // SAFETY: a slot is four aligned words of the ring, and any bits are a valid `Cqe`.
        let word = |index| unsafe { words.add(index).read_volatile() };
        Some([word(0), word(1), word(2), word(3)])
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
        let (mut written, mut unwritten) = (0, self.slots());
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
