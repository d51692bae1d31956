//! The ring that the NIC writes CQEs into. It is the NIC's: two CQEs share a cache line, and a NIC
//! that writes whole lines would undo a store of ours. So nothing here can write to it.

use std::marker::PhantomData;
use std::mem::offset_of;

use qedr_hsi::{CQE_BYTES, RdmaCqeCommon, RdmaCqeFlags, RdmaCqeType};

use super::barrier;
use super::pages::{Pages, page_size};
use crate::os::cpu::atomic::AtomicU64;
use crate::os::cpu::atomic::Ordering::{Acquire, Release};
use crate::os::cpu::unlikely;
use crate::os::error::Result;
use crate::os::heap::Shared;

/// A private copy of a CQE, which the NIC can no longer change.
pub type Cqe = [u64; CQE_BYTES / 8];

const SLOT: u64 = CQE_BYTES as u64;
const LAP: u64 = 1 << 32;
const TOGGLE: u64 = 1;
/// Set only in the published head.
const HAS_BACKLOG: u64 = 2;

/// A place in the stream of CQEs; a later one is greater. It is one word, so that one atomic can
/// hold it: the lap, then the slot's offset, whose low bit is the toggle that a CQE there will have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(u64);

impl Position {
    pub const START: Self = Self(TOGGLE);
    /// Later than any CQE.
    pub const NEVER: Self = Self(!(SLOT - 1));

    #[inline(always)]
    fn offset(self) -> usize {
        self.0 as u32 as usize & !(CQE_BYTES - 1)
    }
}

#[repr(C)]
pub struct CqRing {
    /// The oldest CQE that is not consumed, and whether older ones wait in the CQ's backlog. One
    /// word, so that a poll cannot miss CQEs that are moving from the ring to the backlog.
    head: AtomicU64,
    start: *const u8,
    bytes: usize,
    pages: Shared<Pages>,
}

// SAFETY: the pointer is to pages that the ring keeps alive, and is only ever loaded from.
unsafe impl Send for CqRing {}
// SAFETY: the same loads are all that `&CqRing` allows.
unsafe impl Sync for CqRing {}

impl CqRing {
    /// At least `slots`, rounded up to whole pages as the kernel does.
    pub fn slots_for(slots: u32) -> u32 {
        slots.next_multiple_of((page_size() / CQE_BYTES) as u32)
    }

    /// With [`slots_for`](Self::slots_for) `slots`.
    pub fn new(slots: u32) -> Result<Self> {
        let pages = Shared::new(Pages::zeroed(slots as usize * CQE_BYTES)?)?;
        let (start, bytes) = (pages.start().as_ptr().cast_const(), pages.bytes());
        Ok(Self { head: AtomicU64::new(Position::START.0), start, bytes, pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline(always)]
    pub fn slots(&self) -> u32 {
        (self.bytes / CQE_BYTES) as u32
    }

    #[inline(always)]
    pub fn head(&self) -> Position {
        self.head_and_backlog().0
    }

    #[inline(always)]
    pub fn head_and_backlog(&self) -> (Position, bool) {
        let word = self.head.load(Acquire);
        (Position(word & !HAS_BACKLOG), word & HAS_BACKLOG != 0)
    }

    /// For the holder of the CQ's lock, which has finished reading the slots before `head`.
    #[inline(always)]
    pub fn set_head(&self, head: Position, has_backlog: bool) {
        self.head.store(head.0 | if has_backlog { HAS_BACKLOG } else { 0 }, Release);
    }

    /// Whether neither the ring nor the backlog has anything for a poll.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        let word = self.head.load(Acquire);
        self.written(Position(word)).is_none() && word & HAS_BACKLOG == 0
    }

    #[inline(always)]
    fn address(&self, position: Position) -> *const Cqe {
        self.start.wrapping_add(position.offset()).cast()
    }

    /// The slot at `position`, if the NIC has written it on that lap.
    #[inline(always)]
    pub fn written(&self, position: Position) -> Option<Written<'_>> {
        if position.offset() >= self.bytes {
            unlikely();
            return None;
        }
        // SAFETY: the offset is a multiple of a CQE's size and inside the pages, so the slot is.
        unsafe { Written::new(self.address(position), position.0 as u32 & 1) }
    }

    /// The position `cqes` later, which is at most a lap.
    #[inline(always)]
    pub fn advance(&self, position: Position, cqes: u32) -> Position {
        let later = Position(position.0.wrapping_add(u64::from(cqes) * SLOT));
        if later.offset() >= self.bytes {
            unlikely();
            return Position(later.0.wrapping_add(LAP - self.bytes as u64) ^ TOGGLE);
        }
        later
    }

    /// How many CQEs come before `position`, as the CQ's doorbell counts them.
    pub fn count(&self, position: Position) -> u32 {
        let laps = (position.0 / LAP) as u32;
        laps.wrapping_mul(self.slots()).wrapping_add((position.offset() / CQE_BYTES) as u32)
    }

    /// Where the NIC will write next. It must not be told of more room meanwhile.
    pub fn end_of_written(&self) -> Position {
        let head = self.head();
        let is_written = |cqes| self.written(self.advance(head, cqes)).is_some();
        // The written slots are in one run, so halving finds its end.
        let (mut written, mut unwritten) = (0, if is_written(0) { self.slots() } else { 0 });
        while written < unwritten {
            let middle = written.midpoint(unwritten);
            match is_written(middle) {
                true => written = middle + 1,
                false => unwritten = middle,
            }
        }
        self.advance(head, written)
    }
}

/// A slot whose toggle bit has shown that the NIC is done with it.
#[derive(Clone, Copy)]
pub struct Written<'a> {
    slot: *const Cqe,
    /// The flags without the toggle, then the status.
    tag: u32,
    ring: PhantomData<&'a CqRing>,
}

impl Written<'_> {
    /// # Safety
    /// `slot` is one of a ring that is borrowed for as long as the result lives.
    #[inline(always)]
    unsafe fn new(slot: *const Cqe, toggle: u32) -> Option<Self> {
        const FLAGS: usize = offset_of!(RdmaCqeCommon, flags);
        const { assert!(offset_of!(RdmaCqeCommon, status) == FLAGS + 1 && FLAGS.is_multiple_of(2)) };
        const { assert!(RdmaCqeFlags::from_bits(TOGGLE as u8).toggle_bit()) };
        // SAFETY: the flags and the status are one aligned pair of bytes inside the slot.
        let tag = u16::from_le(unsafe { slot.byte_add(FLAGS).cast::<u16>().read_volatile() });
        let tag = u32::from(tag) ^ toggle;
        if tag & 1 != 0 {
            return None;
        }
        barrier::after_ownership();
        Some(Self { slot, tag, ring: PhantomData })
    }

    /// The type and the status are neighbours, so this is one comparison.
    #[inline(always)]
    pub fn is_success(self, kind: RdmaCqeType) -> bool {
        let bits = |kind| u32::from(RdmaCqeFlags::default().with_cqe_type(kind).bits());
        self.tag & (0xff00 | bits(RdmaCqeFlags::from_bits(u8::MAX).cqe_type())) == bits(kind)
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.slot.addr()
    }

    #[inline(always)]
    pub fn flags(self) -> RdmaCqeFlags {
        RdmaCqeFlags::from_bits(self.tag as u8)
    }

    /// A copy in which only the `wanted` words are filled in, as each costs a load.
    #[inline(always)]
    pub fn words(self, [first, second, third, fourth]: [bool; 4]) -> Cqe {
        let word = |index, is_wanted| match is_wanted {
            // SAFETY: a slot is four aligned words of the ring.
            true => unsafe { self.slot.cast::<u64>().add(index).read_volatile() },
            false => 0,
        };
        [word(0, first), word(1, second), word(2, third), word(3, fourth)]
    }

    #[inline(always)]
    pub fn read(self) -> Cqe {
        self.words([true; 4])
    }
}

/// Slots that follow each other on one lap, so that stepping needs no test for the ring's end.
#[repr(C)]
pub struct Run {
    /// Adding a position of this lap to it gives that slot's address.
    origin: *const u8,
    start: u64,
    end: u64,
    toggle: u32,
    pages: Shared<Pages>,
}

// SAFETY: the pointer leads only into pages that the run keeps alive, and is only ever loaded from.
unsafe impl Send for Run {}

impl Run {
    /// It has no slots yet.
    pub fn new(ring: &CqRing) -> Self {
        Self { origin: ring.start, start: 0, end: 0, toggle: 0, pages: ring.pages.clone() }
    }

    /// Makes it up to `slots` from `start`. It stops before the lap's last slot.
    pub fn aim(&mut self, start: Position, slots: u32) {
        let lap = start.0 & (!(LAP - 1) | TOGGLE);
        let last = lap.wrapping_add(self.pages.bytes() as u64 - SLOT);
        self.origin = self.pages.start().as_ptr().wrapping_sub(lap as usize);
        // No real position is so late, and from one that is, steps could wrap round to before `end`.
        let is_real = start.0.cast_signed() >= 0;
        self.end = if is_real { (start.0 + u64::from(slots) * SLOT).min(last) } else { 0 };
        (self.start, self.toggle) = (start.0, start.0 as u32 & 1);
    }

    pub fn is_over(&self) -> bool {
        self.start >= self.end
    }

    #[inline(always)]
    pub fn reader(&mut self) -> RunReader<'_> {
        RunReader { next: self.start, run: self }
    }
}

/// A run's start in a register. The run gets it back on drop.
pub struct RunReader<'a> {
    run: &'a mut Run,
    next: u64,
}

impl<'a> RunReader<'a> {
    /// The next slot, if the NIC has written it. Otherwise, whether the run has such a slot at all.
    #[inline(always)]
    pub fn peek(&self) -> std::result::Result<Written<'a>, bool> {
        if self.next >= self.run.end {
            unlikely();
            return Err(false);
        }
        let slot = self.run.origin.wrapping_add(self.next as usize).cast();
        // SAFETY: `next` has moved by whole slots from a position of this lap, and is before `end`,
        // which is inside the pages that the borrowed run keeps alive.
        unsafe { Written::new(slot, self.run.toggle) }.ok_or(true)
    }

    /// Passes the slot that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn step(&mut self) {
        self.next += SLOT;
    }

    #[inline(always)]
    pub fn position(&self) -> Position {
        Position(self.next)
    }
}

impl Drop for RunReader<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.run.start = self.next;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn positions_grow_and_count_across_laps() {
        let ring = CqRing::new(300).unwrap();
        let mut position = Position::START;
        for step in 1..=1000 {
            let later = ring.advance(position, 77);
            assert!(later > position && ring.count(later) == 77 * step);
            assert_eq!(later.0 & TOGGLE == 1, (77 * step / ring.slots()).is_multiple_of(2));
            position = later;
        }
        assert!(ring.written(Position::NEVER).is_none());
        let mut run = Run::new(&ring);
        run.aim(Position::NEVER, 5);
        assert!(run.is_over());
    }
}
