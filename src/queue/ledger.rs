//! What a poster and a poller share: the counts of a queue, and what each completion will say. It
//! is private, because nothing that the NIC can write is trusted to say which requests exist.
//!
//! Counts wrap at 16 bits, as the NIC's do. A request is named by the count *after* it, so the first
//! is request 1. Always `sw_cons <= hw_cons <= posted`, with at most 32,767 from first to last.

use rdma_core_sys::verbs::ibv_wc_opcode;

use crate::os::cpu::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::os::cpu::atomic::{AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use crate::os::cpu::unlikely;
use crate::os::error::{Refusal, Result};
use crate::os::heap::Shared;

/// An SQ's or an RQ's. The entry of the request after `count` is `items().at(count)`.
pub type Ledger<Entry> = Shared<Counts, Entry>;

pub fn new_ledger<Entry: Default>(depth: u16) -> Result<Ledger<Entry>> {
    Shared::with_items(Counts::default(), depth)
}

/// Whether `count` is after `start`, and no later than `end`.
#[inline(always)]
pub fn is_within(count: u16, start: u16, end: u16) -> bool {
    count.wrapping_sub(1).wrapping_sub(start) < end.wrapping_sub(start)
}

/// A count that one party publishes to another.
#[derive(Default)]
pub struct Published(AtomicU16);

impl Published {
    #[inline(always)]
    pub fn get(&self) -> u16 {
        self.0.load(Acquire)
    }

    #[inline(always)]
    pub fn set(&self, count: u16) {
        self.0.store(count, Release);
    }
}

#[derive(Default)]
pub struct Counts {
    /// The poster's. It hands entries to the poller, so it moves before the NIC hears of them.
    pub posted: Published,
    pub polled: Polled,
    /// The address of the CQ slot that the poster will look at next, for a prefetch.
    pub next_cqe: AtomicUsize,
}

/// The poller's counts. They move only when the NIC knows that the CQ has room for more CQEs.
#[derive(Default)]
pub struct Polled {
    /// Requests whose slots the poster has back.
    pub sw_cons: Published,
    /// Sends that a polled CQE has shown to be finished. An added signal moves only this count, so
    /// that a queue is full at the same request as without it.
    pub hw_cons: Published,
    /// Added signals among those sends.
    pub signals: Published,
}

impl Polled {
    pub fn copy_from(&self, other: &Self) {
        self.signals.set(other.signals.get());
        self.hw_cons.set(other.hw_cons.get());
        self.sw_cons.set(other.sw_cons.get());
    }
}

impl Counts {
    pub fn has_outstanding(&self) -> bool {
        self.posted.get() != self.polled.sw_cons.get()
    }

    /// For a control verb that has the queue, while no CQ has the ledger.
    pub fn restart(&self) {
        self.posted.set(0);
        self.polled.copy_from(&Polled::default());
    }
}

/// Who asked for a send's CQE. In a [`Summary`], 0 stands for nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Program = 1,
    /// The provider, to learn when the queue is idle. The program never sees the completion.
    Added = 2,
}

/// What a send's completion will say.
#[derive(Default)]
#[repr(align(16))]
pub struct SendEntry {
    wr_id: AtomicU64,
    summary: AtomicU64,
}

/// From the lowest bits: the previous signalled send, the [`Signal`], the opcode, and the length.
#[derive(Clone, Copy)]
pub struct Summary(u64);

impl Summary {
    #[inline(always)]
    pub fn new(length: u32, opcode: ibv_wc_opcode, signal: u8, last_signaled: u16) -> Self {
        let low = opcode << 24 | u32::from(signal) << 16 | u32::from(last_signaled);
        Self(u64::from(length) << 32 | u64::from(low))
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn opcode(self) -> ibv_wc_opcode {
        self.0 as u32 >> 24
    }

    #[inline(always)]
    pub fn has(self, signal: Signal) -> bool {
        self.0 & (signal as u64) << 16 != 0
    }

    /// The latest send before this one that asked for a CQE. With it a poller passes over the
    /// unsignalled sends between the two in one step.
    #[inline(always)]
    pub fn last_signaled(self) -> u16 {
        self.0 as u16
    }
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

/// A receive's `wr_id`.
pub type ReceiveEntry = AtomicU64;

/// An SRQ needs no entries, as its CQEs carry the `wr_id`. It has a poller for each CQ.
#[derive(Default)]
pub struct SrqCounts {
    pub posted: AtomicU32,
    pub completed: AtomicU32,
}

impl SrqCounts {
    pub fn outstanding(&self) -> u32 {
        let completed = self.completed.load(Acquire);
        self.posted.load(Acquire).wrapping_sub(completed)
    }

    /// Counts up to `wanted` completions, as far as receives are outstanding. Returns how many.
    #[inline(always)]
    pub fn complete(&self, wanted: u32) -> u32 {
        let mut counted = 0;
        // Acquire, so that `posted` is no older than what the last poller compared with.
        let _ = self.completed.fetch_update(AcqRel, Acquire, |completed| {
            counted = wanted.min(self.posted.load(Acquire).wrapping_sub(completed));
            Some(completed.wrapping_add(counted))
        });
        counted
    }
}

/// Refuses a request if `outstanding` ones are all that the queue `admits`. A closed one admits none.
#[inline(always)]
pub fn admit(outstanding: u16, admits: u16) -> std::result::Result<(), Refusal> {
    if outstanding >= admits {
        unlikely();
        return Err(if admits == 0 { Refusal::WrongState } else { Refusal::Full });
    }
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rdma_core_sys::verbs::IBV_WC_FETCH_ADD;

    use super::*;

    #[test]
    fn a_range_of_counts_may_cross_the_wrap() {
        for start in [0, 100, 65_533, u16::MAX] {
            let inside = |length: u16| {
                let end = start.wrapping_add(length);
                let counts = (0..=u16::MAX).filter(move |count| is_within(*count, start, end));
                let mut offsets = Vec::from_iter(counts.map(|count| count.wrapping_sub(start)));
                offsets.sort();
                offsets
            };
            assert_eq!(inside(0), [0_u16; 0]);
            assert_eq!(inside(5), [1, 2, 3, 4, 5]);
        }
    }

    #[test]
    fn a_summary_keeps_its_fields_apart() {
        for signal in [0, Signal::Program as u8, Signal::Added as u8] {
            let summary = Summary::new(u32::MAX, IBV_WC_FETCH_ADD, signal, u16::MAX);
            let fields = (summary.length(), summary.opcode(), summary.last_signaled());
            assert_eq!(fields, (u32::MAX, IBV_WC_FETCH_ADD, u16::MAX));
            for other in [Signal::Program, Signal::Added] {
                assert_eq!(summary.has(other), signal == other as u8);
            }
        }
    }

    #[test]
    fn an_srq_completes_no_more_than_it_holds() {
        let (posted, completed) = (AtomicU32::new(1), AtomicU32::new(u32::MAX - 1));
        let counts = SrqCounts { posted, completed };
        assert_eq!([counts.complete(2), counts.complete(2), counts.complete(2)], [2, 1, 0]);
    }

    #[test]
    fn a_closed_queue_and_a_full_one_refuse_differently() {
        let outcomes = [admit(0, 0), admit(3, 4), admit(4, 4)];
        assert_eq!(outcomes, [Err(Refusal::WrongState), Ok(()), Err(Refusal::Full)]);
    }
}
