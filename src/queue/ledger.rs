//! Where a poster tells a poller what is outstanding.
//!
//! A CQE says only "this queue has finished N requests so far". The rest of a completion, such as its
//! `wr_id`, comes from the queue's ledger: an entry for each request, in memory that the NIC cannot
//! write. The poster fills entries and moves `posted`. The poller reads them and moves `freed`.
//!
//! ```text
//!          freed              finished                posted
//!   ─────────┼───────────────────┼───────────────────────┼─────────▶
//!    free      an added signal     the NIC may still be    free
//!              showed these done   working on these
//! ```

use qedr_hsi::RdmaSqWqeFlags;
use rdma_core_sys::verbs::ibv_wc_opcode;

use crate::os::cpu::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::os::cpu::atomic::{AtomicU32, AtomicU64};
use crate::os::cpu::unlikely;
use crate::os::error::{Refusal, Result};
use crate::os::heap::{Shared, View};

/// A place in a work queue: how many requests come before it.
///
/// It wraps at 16 bits, as the NIC's do (`sq_cons` in a CQE), so only the low half counts. It has a
/// whole word because the compiler may load a narrow field together with its neighbour, and such a
/// load stalls until both of the last post's stores have reached the cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Index(u32);

impl Index {
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    #[inline(always)]
    pub fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }

    /// How many requests lie from `earlier` to this.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u16 {
        self.0.wrapping_sub(earlier.0) as u16
    }

    /// Whether this is after `start`, and no later than `end`.
    #[inline(always)]
    pub fn is_within(self, start: Self, end: Self) -> bool {
        self.previous().since(start) < end.since(start)
    }

    /// As the NIC has it.
    #[inline(always)]
    pub fn get(self) -> u16 {
        self.0 as u16
    }
}

impl From<u16> for Index {
    #[inline(always)]
    fn from(index: u16) -> Self {
        Self(index.into())
    }
}

impl PartialEq for Index {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

/// An index that one party writes and another reads.
#[derive(Default)]
pub struct Published(AtomicU32);

impl Published {
    #[inline(always)]
    pub fn get(&self) -> Index {
        Index(self.0.load(Acquire))
    }

    #[inline(always)]
    pub fn set(&self, index: Index) {
        self.0.store(index.0, Release);
    }
}

/// How far polls have got in one queue.
#[derive(Clone, Copy, Default)]
pub struct Progress<Place = Index> {
    /// The poster may use the slots of the requests before this again.
    pub freed: Place,
    /// A CQE has shown that the NIC is done with the sends before this. An added signal moves only
    /// this index, so that the queue is full at the same request as it would be without the signal.
    pub finished: Place,
    /// How many added signals polls have consumed.
    pub added_signals: Place,
}

/// What a [`Ledger`] has besides its entries.
#[derive(Default)]
pub struct Indices {
    /// The poster's. It moves before the NIC hears of a request, so no CQE can come before its entry.
    pub posted: Published,
    /// The poller's.
    pub polled: Progress<Published>,
}

impl Indices {
    #[inline(always)]
    pub fn publish(&self, progress: Progress) {
        self.polled.added_signals.set(progress.added_signals);
        self.polled.finished.set(progress.finished);
        self.polled.freed.set(progress.freed);
    }

    /// Refuses a request at `tail` if the queue holds its `limit`. A closed queue's limit is 0.
    #[inline(always)]
    pub fn check_room(&self, tail: Index, limit: u16) -> std::result::Result<(), Refusal> {
        if tail.since(self.polled.freed.get()) >= limit {
            unlikely();
            return Err(if limit == 0 { Refusal::WrongState } else { Refusal::Full });
        }
        Ok(())
    }

    pub fn has_outstanding(&self) -> bool {
        self.posted.get() != self.polled.freed.get()
    }

    /// For a control verb that has the queue, while no CQ has the ledger.
    pub fn restart(&self) {
        self.posted.set(Index::default());
        self.publish(Progress::default());
    }
}

/// An SQ's or an RQ's.
pub type Ledger<Entry> = Shared<Indices, Entry>;

impl<Entry: Default> Ledger<Entry> {
    pub fn with_depth(depth: u16) -> Result<Self> {
        Self::with_items(Indices::default(), depth)
    }
}

impl<'a, Entry> View<'a, Indices, Entry> {
    /// The entry of the request that starts at `index`.
    #[inline(always)]
    pub fn entry(&self, index: Index) -> &'a Entry {
        self.item(index.0)
    }
}

/// A receive's `wr_id`.
pub type ReceiveEntry = AtomicU64;

/// What a send's completion will say.
#[derive(Default)]
#[repr(align(16))]
pub struct SendEntry {
    wr_id: AtomicU64,
    summary: AtomicU64,
}

impl SendEntry {
    #[inline(always)]
    pub fn set(&self, wr_id: u64, summary: Summary) {
        self.wr_id.store(wr_id, Relaxed);
        self.summary.store(summary.0, Relaxed);
    }

    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        self.wr_id.load(Relaxed)
    }

    #[inline(always)]
    pub fn summary(&self) -> Summary {
        Summary(self.summary.load(Relaxed))
    }
}

/// The rest of a send's entry, in one word so that it takes one store.
#[derive(Clone, Copy)]
pub struct Summary(u64);

/// What may be true of a send. Each is a bit of the marks in its [`Summary`].
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Mark {
    /// It asks for a CQE. This is the same bit as in the WQE's flags.
    Signaled = RdmaSqWqeFlags::from_bits(0).with_comp_flg(true).bits(),
    /// It was we who asked, to learn when the queue is idle. The program never sees the completion.
    AddedSignal = 1 << 6,
    /// It is a send or a write whose data the NIC fetches.
    NotInline = 1 << 7,
}

impl Summary {
    #[inline(always)]
    pub fn new(length: u32, opcode: ibv_wc_opcode, marks: u32, previous_signal: Index) -> Self {
        let low = opcode << 24 | marks << 16 | u32::from(previous_signal.get());
        Self(u64::from(length) << 32 | u64::from(low))
    }

    #[inline(always)]
    pub fn has(self, mark: Mark) -> bool {
        self.0 & (mark as u64) << 16 != 0
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn opcode(self) -> ibv_wc_opcode {
        self.0 as u32 >> 24
    }

    /// The end of the latest send before this one that asked for a CQE. With it a poller passes
    /// over the unsignaled sends between the two in one step.
    #[inline(always)]
    pub fn previous_signal(self) -> Index {
        Index(self.0 as u32)
    }
}

/// An SRQ needs no entries, as its CQEs carry the `wr_id`. Its QPs may complete in several CQs.
#[derive(Default)]
pub struct SrqLedger {
    pub posted: AtomicU32,
    /// Most SRQs only ever complete in one CQ. That one has a count of its own, which its polls can
    /// move without an atomic addition.
    freed_by_first_cq: AtomicU32,
    freed_by_other_cqs: AtomicU32,
    /// The identity of the first CQ, once there is one.
    first_cq: AtomicU64,
}

impl SrqLedger {
    #[inline(always)]
    pub fn freed(&self) -> u32 {
        self.freed_by_first_cq.load(Acquire).wrapping_add(self.freed_by_other_cqs.load(Acquire))
    }

    /// Two CQs' stray CQEs could each free the last receive, so this may be below zero.
    #[inline(always)]
    fn outstanding(&self) -> i32 {
        let freed = self.freed();
        self.posted.load(Acquire).wrapping_sub(freed).cast_signed()
    }

    #[inline(always)]
    pub fn holds_more_than(&self, receives: i32) -> bool {
        self.outstanding() > receives
    }

    /// Whether the CQ with this identity, which is not 0, is the first that asked.
    pub fn is_first_cq(&self, cq: u64) -> bool {
        self.first_cq
            .compare_exchange(0, cq, Relaxed, Relaxed)
            .err()
            .is_none_or(|first| first == cq)
    }

    /// The same as [`free`](Self::free), as far as the SRQ holds that many.
    #[inline(always)]
    pub fn free_up_to(&self, receives: u32, is_first_cq: bool) {
        self.free(receives.min(self.outstanding().max(0).cast_unsigned()), is_first_cq);
    }

    /// Gives the poster back that many receives' room. The caller has the CQ's lock.
    #[inline(always)]
    pub fn free(&self, receives: u32, is_first_cq: bool) {
        let first = &self.freed_by_first_cq;
        match is_first_cq {
            true => first.store(first.load(Relaxed).wrapping_add(receives), Release),
            false => _ = self.freed_by_other_cqs.fetch_add(receives, AcqRel),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rdma_core_sys::verbs::IBV_WC_FETCH_ADD;

    use super::*;

    #[test]
    fn a_range_of_indices_may_cross_either_wrap() {
        for start in [0, 100, 65_533, 65_535, u32::MAX - 2].map(Index) {
            let inside = |length: u32| {
                let end = Index(start.0.wrapping_add(length));
                let all = (0..=u16::MAX).map(Index::from).filter(|at| at.is_within(start, end));
                let mut offsets = Vec::from_iter(all.map(|at| at.since(start)));
                offsets.sort();
                offsets
            };
            assert_eq!(inside(0), [0_u16; 0]);
            assert_eq!(inside(5), [1, 2, 3, 4, 5]);
        }
    }

    #[test]
    fn a_summary_keeps_its_fields_apart() {
        const MARKS: [Mark; 3] = [Mark::Signaled, Mark::AddedSignal, Mark::NotInline];
        for mark in MARKS {
            let summary = Summary::new(u32::MAX, IBV_WC_FETCH_ADD, mark as u32, Index(u32::MAX));
            let fields = (summary.length(), summary.opcode(), summary.previous_signal().get());
            assert_eq!(fields, (u32::MAX, IBV_WC_FETCH_ADD, u16::MAX));
            assert_eq!(MARKS.map(|it| summary.has(it)), MARKS.map(|it| it as u32 == mark as u32));
        }
    }

    #[test]
    fn an_srq_frees_no_more_than_it_holds_across_the_wrap() {
        for is_first_cq in [true, false] {
            let half = || AtomicU32::new(u32::MAX);
            let (freed_by_first_cq, freed_by_other_cqs, posted) = (half(), half(), 1.into());
            let srq =
                SrqLedger { posted, freed_by_first_cq, freed_by_other_cqs, first_cq: 0.into() };
            let left = [0, 2, 2, 2]
                .map(|receives| (srq.free_up_to(receives, is_first_cq), srq.outstanding()).1);
            assert_eq!((left, srq.freed()), ([3, 1, 0, 0], 1));
        }
    }

    #[test]
    fn only_one_cq_is_an_srqs_first() {
        let srq = SrqLedger::default();
        assert_eq!([7, 8, 7].map(|cq| srq.is_first_cq(cq)), [true, false, true]);
    }

    #[test]
    fn a_closed_queue_and_a_full_one_refuse_differently() {
        let check = |tail: u16, limit| Indices::default().check_room(tail.into(), limit);
        let outcomes = [check(0, 0), check(3, 4), check(4, 4)];
        assert_eq!(outcomes, [Err(Refusal::WrongState), Ok(()), Err(Refusal::Full)]);
    }
}
