//! The send queue, and the choice between its three doorbells.

use std::sync::Arc;

use qedr_hsi::{Le16, MAX_SQ_WQE_ELEMENTS, RdmaPwmVal16Data};

pub use super::dpm::DpmOffer;
use super::dpm::EdpmParams;
use super::ledger::{Admission, Entries, Ledger, SendEntry};
use super::request::{Encoding, Payload, Request, Rules, Wqe};
use super::{dpm, inline};
use crate::dma::shuffle::Shuffle;
use crate::dma::{Ring, RingWriter};
use crate::error::{self, Refusal};
use crate::mmio::{Doorbell, Windows};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicU8, AtomicU32};
use crate::sync::{Held, Sharing, SpinLock};

pub struct SendSetup {
    /// From [`SendQueue::ring`], for the same depth.
    pub ring: Ring,
    pub depth: u16,
    pub qp_num: u32,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    pub windows: Windows,
    pub rules: Rules,
    pub dpm: DpmOffer,
    pub stock_doorbells: bool,
}

pub struct SendQueue {
    lock: SpinLock,
    admission: Admission,
    previous_size: AtomicU8,
    icid: Le16,
    encoding: Encoding,
    /// Payloads shorter than these may go by DPM, so zero turns a kind off.
    edpm_below: AtomicU32,
    ldpm_below: u32,
    edpm_limit: Option<u16>,
    edpm_params: EdpmParams,
    stock_doorbells: bool,
    ring: Ring,
    pub(super) ledger: Arc<Ledger<SendEntry>>,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    windows: Windows,
}

fn below(limit: Option<u16>) -> u32 {
    limit.map_or(0, |limit| u32::from(limit) + 1)
}

impl SendQueue {
    pub fn ring(depth: u16) -> error::Result<Ring> {
        Ring::new(depth, MAX_SQ_WQE_ELEMENTS)
    }

    pub fn new(setup: SendSetup) -> error::Result<Self> {
        let SendSetup { ring, depth, doorbell, windows, rules, mut dpm, .. } = setup;
        // The format of an XRC EDPM is not known.
        dpm.edpm_limit = dpm.edpm_limit.filter(|_| !rules.xrc);
        let queue = Self {
            lock: SpinLock::default(),
            admission: Admission::closed(depth),
            previous_size: AtomicU8::new(0),
            icid: setup.icid.into(),
            encoding: Encoding::new(rules),
            edpm_below: AtomicU32::new(below(dpm.edpm_limit)),
            ldpm_below: below(dpm.ldpm_limit),
            edpm_limit: dpm.edpm_limit,
            edpm_params: EdpmParams::new(dpm.always_ack),
            stock_doorbells: setup.stock_doorbells,
            ring,
            ledger: Ledger::new(depth, setup.qp_num)?,
            doorbell,
            windows,
        };
        queue.rewind();
        Ok(queue)
    }

    /// EDPM does not work between two QPs of one port.
    pub fn set_loopback(&self, loopback: bool) {
        self.edpm_below.store(below(self.edpm_limit.filter(|_| !loopback)), Relaxed);
    }

    pub(super) fn set_open(&self, open: bool) {
        let _held = self.lock.lock(Sharing::Threads);
        self.admission.set_open(open);
    }

    /// Starts again from nothing. The queue must be closed, and its CQ locked.
    pub(super) fn rewind(&self) {
        self.ring.rewind();
        self.ledger.clear();
        self.previous_size.store(0, Relaxed);
        self.doorbell.record(self.producer(0));
    }

    #[inline(always)]
    fn producer(&self, count: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: count.into() }
    }

    /// Posts one request, by the fastest doorbell that it can take.
    #[inline(always)]
    pub fn post_alone(
        &self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
        sharing: Sharing,
    ) -> Result<(), Refusal> {
        let wqe = Wqe::new(request, payload, &self.encoding)?;
        let (_held, mut posting) = self.begin(sharing);
        posting.post_wqe(&wqe, shuffle, sharing)
    }

    /// The lock must be held until the posting is done.
    #[inline(always)]
    pub fn begin(&self, sharing: Sharing) -> (Held<'_>, Posting<'_>) {
        let held = self.lock.lock(sharing);
        let ledger = &*self.ledger;
        let counts @ (posted, completed) = ledger.counts_for_poster();
        let previous_size = self.previous_size.load(Relaxed);
        let posting = Posting {
            queue: self,
            ledger,
            entries: ledger.entries(),
            ring: self.ring.writer(),
            staged: posted,
            last_size: previous_size,
            posted,
            full_at: self.admission.full_at(counts),
            was_idle: posted == completed,
            previous_size,
        };
        (held, posting)
    }
}

/// Requests that are in the ring but that nobody knows of yet. Dropping it forgets them, and
/// must follow any of the ways to post them.
pub struct Posting<'a> {
    queue: &'a SendQueue,
    ledger: &'a Ledger<SendEntry>,
    entries: Entries<'a, SendEntry>,
    ring: RingWriter<'a>,
    /// The count and the last WQE's size, with the staged requests.
    staged: u16,
    last_size: u8,
    /// The queue as it was at the start.
    posted: u16,
    full_at: u16,
    was_idle: bool,
    previous_size: u8,
}

impl Posting<'_> {
    /// Writes one request to the ring, or changes nothing.
    #[inline(always)]
    pub fn stage(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<(), Refusal> {
        self.write(&Wqe::new(request, payload, &self.queue.encoding)?, shuffle)
    }

    /// Posts one request, when none is staged, by the fastest doorbell that it can take.
    #[inline(always)]
    pub fn post_alone(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
        sharing: Sharing,
    ) -> Result<(), Refusal> {
        self.post_wqe(&Wqe::new(request, payload, &self.queue.encoding)?, shuffle, sharing)
    }

    #[inline(always)]
    fn post_wqe(
        &mut self,
        wqe: &Wqe,
        shuffle: impl Shuffle,
        sharing: Sharing,
    ) -> Result<(), Refusal> {
        self.write(wqe, shuffle)?;
        self.commit();
        if !self.burst(wqe, sharing) {
            self.ring_doorbell();
        }
        Ok(())
    }

    /// Whether to finish by [`post_with_head`](Self::post_with_head). Normally a list gets no
    /// burst, as it needs the plain doorbell anyway.
    #[inline(always)]
    pub fn wants_head(&self) -> bool {
        self.queue.stock_doorbells && self.staged != self.posted
    }

    /// Posts what is staged, the first request by DPM if it can go that way.
    #[cold]
    pub fn post_with_head(&self, head: &Request, payload: Payload) {
        self.commit();
        let wqe = Wqe::new(head, payload, &self.queue.encoding);
        let burst = wqe.is_ok_and(|wqe| self.burst(&wqe, Sharing::Threads));
        if !burst || self.staged != self.posted.wrapping_add(1) {
            self.ring_doorbell();
        }
    }

    /// Posts what is staged, with one plain doorbell.
    #[inline(always)]
    pub fn post(&self) {
        if self.staged != self.posted {
            self.commit();
            self.ring_doorbell();
        }
    }

    #[inline(always)]
    fn write(&mut self, wqe: &Wqe, shuffle: impl Shuffle) -> Result<(), Refusal> {
        self.queue.admission.admit(self.staged, self.full_at)?;
        self.entries.at(self.staged).set(wqe.completion(), wqe.flags);
        // A copy stays in registers even if `self` is in memory.
        let mut ring = self.ring;
        wqe.elements(
            self.last_size,
            #[inline(always)]
            |element| ring.push(element),
        );
        if let Payload::Inline(data) = wqe.payload {
            inline::write_to_ring(&mut ring, data, shuffle);
        }
        self.ring = ring;
        self.last_size = wqe.size();
        self.staged = self.staged.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn commit(&self) {
        self.ring.commit();
        self.queue.previous_size.store(self.last_size, Relaxed);
        self.ledger.set_posted(self.staged);
    }

    #[inline(always)]
    fn ring_doorbell(&self) {
        self.queue.doorbell.ring(self.queue.producer(self.staged));
    }

    /// Announces the first staged request by DPM, if it may be. The ring must hold it too: the NIC
    /// reads it there if it aborts the burst.
    #[inline(always)]
    fn burst(&self, wqe: &Wqe, sharing: Sharing) -> bool {
        let queue = self.queue;
        if !self.was_idle {
            return false;
        }
        let below = match wqe.payload {
            Payload::Inline(_) => queue.edpm_below.load(Relaxed),
            Payload::Sges(_) => queue.ldpm_below,
        };
        if wqe.length >= below {
            return false;
        }
        let Some(burst) = queue.windows.open(sharing) else { return false };
        let producer = queue.producer(self.posted.wrapping_add(1));
        queue.doorbell.prepare(producer);
        match wqe.payload {
            Payload::Inline(data) => dpm::enhanced(burst, producer, wqe, data, &queue.edpm_params),
            Payload::Sges(_) => dpm::legacy(burst, producer, wqe, self.previous_size),
        }
        true
    }
}
