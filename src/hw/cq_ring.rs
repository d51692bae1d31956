//! The ring that the NIC writes CQEs into.
//!
//! Nothing tells us how far the NIC has got. Instead each CQE has a toggle bit, which the NIC sets
//! on the first lap of the ring and flips on each later one. So a slot holds a new CQE when its bit
//! is that of the lap that we are on (`is_valid_cqe`, in Linux's `qedr/verbs.c`).
//!
//! Two CQEs share a cache line, and a NIC that writes whole lines would undo a store of ours. So
//! nothing here can write to the ring.

use std::marker::PhantomData;
use std::mem::offset_of;

use qedr_hsi::{
    CQE_BYTES, RdmaCqeCommon, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeResponder, RdmaCqeType,
};
use zerocopy::transmute;

use super::barrier;
use super::pages::{Pages, page_size};
use crate::os::cpu::atomic::AtomicU64;
use crate::os::cpu::atomic::Ordering::{Acquire, Release};
use crate::os::cpu::unlikely;
use crate::os::error::Result;

type Words = [u64; CQE_BYTES / 8];

/// A private copy of a CQE, which the NIC can no longer change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cqe(pub Words);

impl Cqe {
    /// The fields that every type of CQE has.
    #[inline(always)]
    pub fn common(self) -> RdmaCqeCommon {
        transmute!(self.0)
    }

    #[inline(always)]
    pub fn cqe_type(self) -> RdmaCqeType {
        self.common().flags.cqe_type()
    }

    #[inline(always)]
    pub fn requester(self) -> RdmaCqeRequester {
        transmute!(self.0)
    }

    #[inline(always)]
    pub fn responder(self) -> RdmaCqeResponder {
        transmute!(self.0)
    }
}

/// A place in the endless stream of CQEs. Laps wrap round, so two places can be compared only if
/// they are near each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    lap: u32,
    /// Bytes from the start of the ring.
    offset: u32,
}

impl Position {
    /// Laps start just before their wrap, so that every test of a few laps crosses it. The low bit
    /// of a lap is its toggle.
    const START: Self = Self { lap: u32::MAX, offset: 0 };

    /// Whether this is `other`, or is after it by less than two laps.
    #[inline(always)]
    pub fn is_at_or_after(self, other: Self) -> bool {
        self.to_word().wrapping_sub(other.to_word()) < 2 << 32
    }

    #[inline(always)]
    fn to_word(self) -> u64 {
        u64::from(self.lap) << 32 | u64::from(self.offset)
    }

    #[inline(always)]
    fn from_word(word: u64) -> Self {
        Self { lap: (word >> 32) as u32, offset: word as u32 }
    }
}

/// A flag in the published head. No ring is so long that an offset has this bit.
const HAS_BACKLOG: u64 = 1 << 31;

#[repr(C)]
pub struct CqRing {
    /// The oldest CQE that is not consumed, and whether older ones wait in the CQ's backlog. It is
    /// one word, so that a poll cannot miss CQEs that are moving from the ring to the backlog.
    head: AtomicU64,
    pages: Pages,
}

impl CqRing {
    /// At least `slots`, rounded up to whole pages as the kernel does (`qedr_align_cq_entries`).
    pub fn slots_for(slots: u32) -> u32 {
        slots.next_multiple_of((page_size() / CQE_BYTES) as u32)
    }

    /// With [`slots_for`](Self::slots_for) `slots`.
    pub fn new(slots: u32) -> Result<Self> {
        let pages = Pages::zeroed(slots as usize * CQE_BYTES)?;
        Ok(Self { head: AtomicU64::new(Position::START.to_word()), pages })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline(always)]
    pub fn slots(&self) -> u32 {
        (self.pages.bytes() / CQE_BYTES) as u32
    }

    #[inline(always)]
    pub fn head(&self) -> Position {
        self.head_and_backlog().0
    }

    #[inline(always)]
    pub fn head_and_backlog(&self) -> (Position, bool) {
        let word = self.head.load(Acquire);
        (Position::from_word(word & !HAS_BACKLOG), word & HAS_BACKLOG != 0)
    }

    /// For the holder of the CQ's lock, which has finished reading the slots before `head`.
    #[inline(always)]
    pub fn set_head(&self, head: Position, has_backlog: bool) {
        self.head.store(head.to_word() | if has_backlog { HAS_BACKLOG } else { 0 }, Release);
    }

    /// Whether neither the ring nor the backlog has anything for a poll.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        // The backlog's flag puts the offset outside the ring, so one comparison tests both.
        let head = Position::from_word(self.head.load(Acquire));
        self.contains(head) && !self.is_written(head)
    }

    #[inline(always)]
    fn contains(&self, position: Position) -> bool {
        (position.offset as usize) < self.pages.bytes()
    }

    #[inline(always)]
    pub fn reader(&self, mut position: Position) -> Reader<'_> {
        if !self.contains(position) {
            unlikely();
            position.offset = 0;
        }
        Reader { ring: self, offset: position.offset as usize, lap: position.lap }
    }

    #[inline(always)]
    pub fn is_written(&self, position: Position) -> bool {
        self.reader(position).peek().is_some()
    }

    /// The position `cqes` later, which is at most a lap.
    #[inline(always)]
    pub fn advance(&self, position: Position, cqes: u32) -> Position {
        let later = Position { offset: position.offset + cqes * CQE_BYTES as u32, ..position };
        if !self.contains(later) {
            unlikely();
            let offset = later.offset - self.pages.bytes() as u32;
            return Position { lap: later.lap.wrapping_add(1), offset };
        }
        later
    }

    /// How many CQEs come before `position`. It wraps at 32 bits, as the CQ's doorbell does.
    #[inline(always)]
    pub fn count(&self, position: Position) -> u32 {
        let laps = position.lap.wrapping_sub(Position::START.lap);
        laps.wrapping_mul(self.slots()).wrapping_add(position.offset / CQE_BYTES as u32)
    }

    /// Where the NIC will write next. It must not be told of more room meanwhile.
    #[inline(always)]
    pub fn end_of_written(&self, head: Position) -> Position {
        // There are usually just a few, whose cache lines the next poll needs anyway.
        let mut reader = self.reader(head);
        for _ in 0..4 {
            if reader.peek().is_none() {
                return reader.position();
            }
            reader.step();
        }
        self.search_for_end(head)
    }

    /// The written slots are in one run. Steps that double find a slot beyond it without touching
    /// distant cache lines, and halving then finds its end.
    #[inline(never)]
    fn search_for_end(&self, head: Position) -> Position {
        let is_written = |cqes| self.is_written(self.advance(head, cqes));
        let (mut written, mut beyond) = (4, 8);
        while beyond < self.slots() && is_written(beyond) {
            (written, beyond) = (beyond + 1, self.slots().min(2 * beyond));
        }
        while written < beyond {
            let middle = written.midpoint(beyond);
            match is_written(middle) {
                true => written = middle + 1,
                false => beyond = middle,
            }
        }
        self.advance(head, written)
    }
}

/// A position that is known to be inside its ring.
pub struct Reader<'a> {
    ring: &'a CqRing,
    offset: usize,
    lap: u32,
}

impl<'a> Reader<'a> {
    /// The slot here, if the NIC has written it on this lap.
    #[inline(always)]
    pub fn peek(&self) -> Option<Slot<'a>> {
        const FLAGS: usize = offset_of!(RdmaCqeCommon, flags);
        const { assert!(offset_of!(RdmaCqeCommon, status) == FLAGS + 1 && FLAGS.is_multiple_of(2)) };
        const { assert!(RdmaCqeFlags::from_bits(1).toggle_bit()) };
        let words = self.ring.pages.start().as_ptr().wrapping_add(self.offset).cast::<Words>();
        // SAFETY: the slot is inside the pages, and its flags and status are an aligned pair of bytes.
        let tag =
            u16::from_le(unsafe { words.byte_add(FLAGS).cast::<u16>().read_volatile() }).into();
        if (tag ^ self.lap) & 1 != 0 {
            return None;
        }
        // Without this, the CPU could load the rest of the CQE early, and get the last lap's.
        barrier::after_ownership();
        Some(Slot { words, tag, ring: PhantomData })
    }

    #[inline(always)]
    pub fn step(&mut self) {
        self.offset += CQE_BYTES;
        if self.offset >= self.ring.pages.bytes() {
            unlikely();
            (self.offset, self.lap) = (0, self.lap.wrapping_add(1));
        }
    }

    #[inline(always)]
    pub fn position(&self) -> Position {
        Position { lap: self.lap, offset: self.offset as u32 }
    }
}

/// A slot that holds a new CQE. Each word of it costs a load, so the usual CQEs have readers that
/// load only what a completion needs.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    words: *const Words,
    /// The CQE's flags, and above them its status.
    tag: u32,
    ring: PhantomData<&'a CqRing>,
}

impl Slot<'_> {
    #[inline(always)]
    fn word(self, index: usize) -> u64 {
        // SAFETY: a slot is four aligned words of a ring that is borrowed.
        unsafe { self.words.cast::<u64>().add(index % 4).read_volatile() }
    }

    #[inline(always)]
    pub fn cqe(self) -> Cqe {
        Cqe([self.word(0), self.word(1), self.word(2), self.word(3)])
    }

    #[inline(always)]
    fn is_success(self, cqe_type: RdmaCqeType) -> bool {
        let bits = |cqe_type| u32::from(RdmaCqeFlags::default().with_cqe_type(cqe_type).bits());
        self.tag & (0xff00 | bits(RdmaCqeFlags::from_bits(u8::MAX).cqe_type())) == bits(cqe_type)
    }

    /// The CQE, if it says that sends have succeeded.
    #[inline(always)]
    pub fn successful_sends(self) -> Option<RdmaCqeRequester> {
        if !self.is_success(RdmaCqeType::REQUESTER) {
            return None;
        }
        Some(Cqe([self.word(0), self.word(1), 0, 0]).requester())
    }

    /// The CQE, if it is of this type and says that a receive has succeeded.
    #[inline(always)]
    pub fn successful_receive(self, cqe_type: RdmaCqeType) -> Option<RdmaCqeResponder> {
        if !self.is_success(cqe_type) {
            return None;
        }
        let srq_wr_id = if cqe_type == RdmaCqeType::RESPONDER_RQ { 0 } else { self.word(0) };
        let cqe = Cqe([srq_wr_id, self.word(1), self.word(2), 0]).responder();
        Some(RdmaCqeResponder { flags: RdmaCqeFlags::from_bits(self.tag as u8), ..cqe })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Plays the NIC.
    fn write(ring: &CqRing, position: Position) {
        let flags = RdmaCqeFlags::default().with_toggle_bit(position.lap % 2 == 1);
        let words = transmute!(RdmaCqeCommon { flags, ..Default::default() });
        // SAFETY: the slot is inside the pages, which nothing else uses.
        unsafe { ring.pages.start().add(position.offset as usize).cast::<Words>().write(words) };
    }

    #[test]
    fn a_ring_of_any_age_counts_orders_and_finds_its_cqes() {
        let ring = CqRing::new(300).unwrap();
        let lap_of_count_wrap = u32::MAX / ring.slots();
        for lap in [Position::START.lap, u32::MAX - 2, (1 << 31) - 2, lap_of_count_wrap - 2] {
            let mut head = Position { lap, offset: 0 };
            (0..ring.slots())
                .for_each(|slot| write(&ring, Position { lap: lap ^ 1, offset: 32 * slot }));
            for cqes in 0..100 {
                (0..cqes).for_each(|at| write(&ring, ring.advance(head, at)));
                ring.set_head(head, false);
                let end = ring.advance(head, cqes);
                assert_eq!((ring.end_of_written(head), ring.is_empty()), (end, cqes == 0));
                assert_eq!(ring.count(end).wrapping_sub(ring.count(head)), cqes);
                assert!(end.is_at_or_after(head) && head.is_at_or_after(end) == (cqes == 0));
                head = end;
            }
        }
    }

    #[test]
    fn a_place_that_was_left_long_ago_is_not_after_the_head() {
        let left = Position { lap: 5, offset: 64 };
        for laps in [1, 1 << 16, 1 << 31, (1 << 31) + 1, u32::MAX - 2] {
            assert!(!left.is_at_or_after(Position { lap: left.lap.wrapping_add(laps), offset: 0 }));
        }
    }

    #[test]
    fn a_backlog_keeps_a_cq_from_being_empty() {
        let ring = CqRing::new(1).unwrap();
        assert!(ring.is_empty() && ring.count(ring.head()) == 0);
        ring.set_head(ring.head(), true);
        assert!(!ring.is_empty() && ring.head() == Position::START);
    }
}
