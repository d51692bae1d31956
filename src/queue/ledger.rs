//! What a poller needs to know of the requests in a queue. It is private: nothing that the NIC can
//! write is trusted to say which requests exist.

use std::sync::Arc;

use qedr_hsi::RdmaSqWqeFlags;
use rdma_core_sys::verbs::ibv_wc_opcode;

use crate::dma::{Cycle, CycleView};
use crate::error::{Refusal, Result};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

/// One poster and one poller at a time. Counts wrap as the NIC's do.
pub struct Ledger<Entry> {
    posted: AtomicU16,
    completed: AtomicU16,
    pub qp_num: u32,
    entries: Cycle<Entry>,
}

impl<Entry: Default> Ledger<Entry> {
    pub fn new(depth: u16, qp_num: u32) -> Result<Arc<Self>> {
        let entries = Cycle::new(depth)?;
        let [posted, completed] = [0, 0].map(AtomicU16::new);
        Ok(Arc::new(Self { posted, completed, qp_num, entries }))
    }
}

impl<Entry> Ledger<Entry> {
    #[inline(always)]
    pub fn entries(&self) -> Entries<'_, Entry> {
        Entries { slots: self.entries.view(), qp_num: self.qp_num }
    }

    /// For the poster: requests posted, and requests completed.
    #[inline(always)]
    pub fn counts_for_poster(&self) -> (u16, u16) {
        (self.posted.load(Relaxed), self.completed.load(Acquire))
    }

    /// For the poller: the same.
    #[inline(always)]
    pub fn counts_for_poller(&self) -> (u16, u16) {
        (self.posted(), self.completed())
    }

    #[inline(always)]
    pub fn completed(&self) -> u16 {
        self.completed.load(Relaxed)
    }

    #[inline(always)]
    pub fn posted(&self) -> u16 {
        self.posted.load(Acquire)
    }

    /// Hands entries to the poller. This must come before the NIC hears of them.
    #[inline(always)]
    pub fn set_posted(&self, count: u16) {
        self.posted.store(count, Release);
    }

    /// Hands entries back to the poster.
    #[inline(always)]
    pub fn set_completed(&self, count: u16) {
        self.completed.store(count, Release);
    }

    /// Both the poster and the poller must be kept out.
    pub fn clear(&self) {
        self.set_posted(0);
        self.set_completed(0);
    }
}

/// A ledger's entries, in a form that stays in registers through a loop.
pub struct Entries<'a, Entry> {
    slots: CycleView<'a, Entry>,
    pub qp_num: u32,
}

impl<'a, Entry> Entries<'a, Entry> {
    /// The entry of the request that has `count` before it.
    #[inline(always)]
    pub fn at(&self, count: u16) -> &'a Entry {
        self.slots.at(count)
    }
}

/// How many requests a queue admits: its depth, or none while the QP's state forbids posting.
pub struct Admission {
    is_open: AtomicBool,
    depth: u16,
}

impl Admission {
    pub fn closed(depth: u16) -> Self {
        Self { is_open: AtomicBool::new(false), depth }
    }

    pub fn set_open(&self, open: bool) {
        self.is_open.store(open, Relaxed);
    }

    /// The count at which the queue is full, given the poster's counts.
    #[inline(always)]
    pub fn full_at(&self, (posted, completed): (u16, u16)) -> u16 {
        if self.is_open.load(Relaxed) { completed.wrapping_add(self.depth) } else { posted }
    }

    /// Refuses the request that has `count` before it, if that is where the queue is full.
    #[inline(always)]
    pub fn admit(&self, count: u16, full_at: u16) -> std::result::Result<(), Refusal> {
        if count == full_at {
            super::unlikely();
            let is_open = self.is_open.load(Relaxed);
            return Err(if is_open { Refusal::Full } else { Refusal::WrongState });
        }
        Ok(())
    }
}

/// What a send's completion will say.
#[derive(Clone, Copy)]
pub struct Sent {
    pub wr_id: u64,
    pub length: u32,
    pub opcode: ibv_wc_opcode,
}

#[derive(Default)]
pub struct SendEntry {
    wr_id: AtomicU64,
    /// From the lowest bits: the length, a byte of opcode, and the WQE's flags.
    summary: AtomicU64,
}

impl SendEntry {
    #[inline(always)]
    pub fn set(&self, sent: Sent, flags: RdmaSqWqeFlags) {
        let high = sent.opcode | u32::from(flags.bits()) << 8;
        self.wr_id.store(sent.wr_id, Relaxed);
        self.summary.store(u64::from(sent.length) | u64::from(high) << 32, Relaxed);
    }

    /// `None` if the request was not signalled and has not `failed`.
    #[inline(always)]
    pub fn to_report(&self, failed: bool) -> Option<Sent> {
        let summary = self.summary.load(Relaxed);
        (failed || RdmaSqWqeFlags::from_bits((summary >> 40) as u8).comp_flg()).then(|| Sent {
            wr_id: self.wr_id.load(Relaxed),
            length: summary as u32,
            opcode: u32::from((summary >> 32) as u8),
        })
    }
}

/// A receive's `wr_id`.
pub type ReceiveEntry = AtomicU64;

/// An SRQ needs no entries, as its CQEs carry the `wr_id`. It has a poller for each CQ.
#[derive(Default)]
pub struct SharedLedger {
    pub posted: AtomicU32,
    pub completed: AtomicU32,
}

impl SharedLedger {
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
