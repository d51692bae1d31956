//! What a poster and a poller share: the counts of a queue, and what each completion will say. It
//! is private, because nothing that the NIC can write is trusted to say which requests exist.

use qedr_hsi::RdmaSqWqeFlags;
use rdma_core_sys::verbs::ibv_wc_opcode;

use crate::error::{Refusal, Result};
use crate::hw::cpu::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::hw::cpu::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};
use crate::hw::cpu::unlikely;
use crate::hw::heap::Shared;

/// An SQ's or an RQ's, from one RESET to the next.
pub type Ledger<Entry> = Shared<Counts, Entry>;

pub fn new_ledger<Entry: Default>(depth: u16) -> Result<Ledger<Entry>> {
    Shared::with_items(Counts::default(), depth)
}

/// The NIC's counts are the low 16 bits of these.
#[derive(Default)]
pub struct Counts {
    posted: AtomicU64,
    /// The furthest that a CQE is known to reach, polled or not. It may be far behind `completed`,
    /// so it is too wide to wrap.
    finished: AtomicU64,
    completed: AtomicU16,
    /// The queue was reset or destroyed, so its CQEs complete nothing.
    pub is_retired: AtomicBool,
    /// Its CQ has been asked to flush it, and has not yet.
    pub awaits_flush: AtomicBool,
}

impl Counts {
    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted.load(Acquire)
    }

    /// Hands entries to the poller. This must come before the NIC hears of them.
    #[inline(always)]
    pub fn set_posted(&self, count: u64) {
        self.posted.store(count, Release);
    }

    #[inline(always)]
    pub fn completed(&self) -> u16 {
        self.completed.load(Acquire)
    }

    /// The count before the oldest outstanding request, if there is one.
    #[inline(always)]
    pub fn oldest(&self) -> Option<u16> {
        Some(self.completed()).filter(|completed| *completed != self.posted() as u16)
    }

    /// Hands entries back to the poster. The NIC must already know that the CQ has room for them.
    #[inline(always)]
    pub fn set_completed(&self, count: u16) {
        self.completed.store(count, Release);
    }

    #[inline(always)]
    pub fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// Whether a CQE's count `end` is that of a request after the first `completed`.
    #[inline(always)]
    pub fn is_outstanding(&self, end: u16, completed: u16) -> bool {
        end.wrapping_sub(completed).wrapping_sub(1) < (self.posted() as u16).wrapping_sub(completed)
    }

    /// A CQE has shown that the NIC is done with requests up to `end`, which is outstanding.
    #[inline(always)]
    pub fn note_finished(&self, end: u16) {
        let posted = self.posted();
        let finished = posted.wrapping_sub((posted as u16).wrapping_sub(end).into());
        self.finished.store(finished.max(self.finished.load(Relaxed)), Release);
    }
}

/// What a send's completion will say.
#[derive(Default)]
pub struct SendEntry {
    wr_id: AtomicU64,
    summary: AtomicU64,
}

/// From the lowest bits: the length, a byte of opcode, the WQE's flags as the program asked for
/// them, and two of our own.
#[derive(Clone, Copy)]
pub struct Summary(u64);

impl Summary {
    /// The WQE asks for a CQE that the program did not.
    const ADDED_SIGNAL: u64 = 1 << 48;
    /// The CQ still keeps a slot for that CQE.
    const HOLDS_SLOT: u64 = 1 << 49;

    #[inline(always)]
    pub fn new(length: u32, opcode: ibv_wc_opcode, flags: RdmaSqWqeFlags) -> Self {
        Self(u64::from(length) | u64::from(opcode | u32::from(flags.bits()) << 8) << 32)
    }

    #[inline(always)]
    pub fn with_added_signal(self) -> Self {
        Self(self.0 | Self::ADDED_SIGNAL | Self::HOLDS_SLOT)
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub fn opcode(self) -> ibv_wc_opcode {
        ((self.0 >> 32) as u8).into()
    }

    #[inline(always)]
    pub fn is_signalled(self) -> bool {
        RdmaSqWqeFlags::from_bits((self.0 >> 40) as u8).comp_flg()
    }

    #[inline(always)]
    pub fn has_added_signal(self) -> bool {
        self.0 & Self::ADDED_SIGNAL != 0
    }

    #[inline(always)]
    pub fn holds_slot(self) -> bool {
        self.0 & Self::HOLDS_SLOT != 0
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

    /// Gives up the CQ slot of an added signal, and returns how many that was: one, at most once.
    #[inline(always)]
    pub fn give_up_slot(&self) -> u32 {
        let summary = self.summary();
        if summary.holds_slot() {
            self.summary.store(summary.0 & !Summary::HOLDS_SLOT, Relaxed);
        }
        summary.holds_slot().into()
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

/// A QP that receives from an SRQ, or an XRC SRQ itself.
pub struct SrqUser {
    pub srq: Shared<SrqCounts>,
    pub is_retired: AtomicBool,
}

impl SrqUser {
    pub fn of(srq: &Shared<SrqCounts>) -> Result<Shared<Self>> {
        Shared::new(Self { srq: srq.clone(), is_retired: AtomicBool::new(false) })
    }
}

/// What an SQ or an RQ does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueState {
    /// Refuses it.
    Closed,
    /// Gives it to the NIC.
    Open,
    /// Completes it with a flush error. The QP is in ERR, and the firmware never knew this queue.
    Flushing,
}

impl QueueState {
    /// How many requests a queue of `depth` admits.
    pub fn admits(self, depth: u16) -> u16 {
        if self == Self::Closed { 0 } else { depth }
    }
}

/// Refuses a request if `outstanding` ones are all that the queue `admits`.
#[inline(always)]
pub fn admit(outstanding: u16, admits: u16) -> std::result::Result<(), Refusal> {
    if outstanding >= admits {
        unlikely();
        return Err(if admits == 0 { Refusal::WrongState } else { Refusal::Full });
    }
    Ok(())
}
