//! What a poller needs to know of the requests in a queue. It is private: nothing that the NIC can
//! write is trusted to say which requests exist.

use std::sync::Arc;

use rdma_core_sys::verbs::ibv_wc_opcode;

use crate::error::{Error, Refusal, Result};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

/// One poster and one poller at a time. Counts wrap as the NIC's do.
pub struct Ledger<Entry> {
    posted: AtomicU16,
    completed: AtomicU16,
    pub qp_num: u32,
    /// A power of two of them, so that a count's low bits are its index.
    entries: Box<[Entry]>,
}

impl<Entry: Default> Ledger<Entry> {
    pub fn new(depth: u16, qp_num: u32) -> Result<Arc<Self>> {
        let length = usize::from(depth).next_power_of_two();
        let mut entries = Vec::new();
        entries.try_reserve_exact(length).map_err(|_| Error::no_memory("out of memory"))?;
        entries.resize_with(length, Entry::default);
        let [posted, completed] = [0, 0].map(AtomicU16::new);
        Ok(Arc::new(Self { posted, completed, qp_num, entries: entries.into() }))
    }
}

impl<Entry> Ledger<Entry> {
    #[inline(always)]
    pub fn entries(&self) -> Entries<'_, Entry> {
        Entries(&self.entries)
    }

    /// For the poster: requests posted, and requests completed.
    #[inline(always)]
    pub fn counts_for_poster(&self) -> (u16, u16) {
        (self.posted.load(Relaxed), self.completed.load(Acquire))
    }

    /// For the poller: the same.
    #[inline(always)]
    pub fn counts_for_poller(&self) -> (u16, u16) {
        (self.posted.load(Acquire), self.completed.load(Relaxed))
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
pub struct Entries<'a, Entry>(&'a [Entry]);

impl<'a, Entry> Entries<'a, Entry> {
    /// The entry of the request that has `count` before it.
    #[inline(always)]
    pub fn at(&self, count: u16) -> Option<&'a Entry> {
        self.0.get(usize::from(count) & self.0.len().wrapping_sub(1))
    }
}

/// How many requests a queue admits: its depth, or none while the QP's state forbids posting.
pub struct Admission {
    limit: AtomicU16,
    depth: u16,
}

impl Admission {
    pub fn closed(depth: u16) -> Self {
        Self { limit: AtomicU16::new(0), depth }
    }

    pub fn set_open(&self, open: bool) {
        self.limit.store(if open { self.depth } else { 0 }, Relaxed);
    }

    /// Whether there is room beside `outstanding` requests.
    #[inline(always)]
    pub fn admit(&self, outstanding: u16) -> std::result::Result<(), Refusal> {
        match self.limit.load(Relaxed) {
            limit if outstanding < limit => Ok(()),
            limit => {
                super::unlikely();
                Err(if limit == 0 { Refusal::WrongState } else { Refusal::Full })
            }
        }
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
    /// The length, then the opcode, then [`Self::SIGNALLED`].
    summary: AtomicU64,
}

impl SendEntry {
    const SIGNALLED: u64 = 1 << 63;

    #[inline(always)]
    pub fn set(&self, sent: Sent, signalled: bool) {
        let summary = u64::from(sent.length) | u64::from(sent.opcode) << 32;
        self.wr_id.store(sent.wr_id, Relaxed);
        self.summary.store(summary | if signalled { Self::SIGNALLED } else { 0 }, Relaxed);
    }

    /// `None` if the request was not signalled and has not `failed`.
    #[inline(always)]
    pub fn to_report(&self, failed: bool) -> Option<Sent> {
        let summary = self.summary.load(Relaxed);
        (failed || summary & Self::SIGNALLED != 0).then(|| Sent {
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
    /// Counts a completion, unless no receive is outstanding.
    #[inline(always)]
    pub fn complete_one(&self) -> bool {
        let next = |completed: u32| {
            (completed != self.posted.load(Acquire)).then(|| completed.wrapping_add(1))
        };
        // Acquire, so that `posted` is no older than what the last poller compared with.
        self.completed.fetch_update(crate::sync::atomic::Ordering::AcqRel, Acquire, next).is_ok()
    }
}
