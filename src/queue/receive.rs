//! A QP's own receive queue.

use std::sync::Arc;

use qedr_hsi::*;
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::ledger::{Admission, Entries, Ledger, ReceiveEntry};
use super::request::refuse;
use crate::dma::{Element, Ring, RingWriter};
use crate::error::{self, Refusal};
use crate::mmio::{Doorbell, Register};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Held, Sharing, SpinLock};

/// The largest key that an RQ element holds. No region has it, as keys end in a zero byte.
const WIDEST_KEY: u32 = RdmaRqSgeFlags::from_bits(u32::MAX).l_key();

/// Receives being posted, to an RQ or an SRQ.
pub trait Receiving {
    /// Writes one receive to the ring, or changes nothing.
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal>;
    /// Tells the NIC of all that were staged.
    fn post(&mut self);
}

pub struct ReceiveSetup {
    /// From [`ReceiveQueue::ring`], for the same depth.
    pub ring: Ring,
    pub depth: u16,
    pub qp_num: u32,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    /// iWARP's second doorbell.
    pub second_doorbell: Option<Register<RdmaPwmVal16Data>>,
}

pub struct ReceiveQueue {
    lock: SpinLock,
    admission: Admission,
    icid: Le16,
    ring: Ring,
    pub(super) ledger: Arc<Ledger<ReceiveEntry>>,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    second_doorbell: Option<Register<RdmaPwmVal16Data>>,
}

impl ReceiveQueue {
    pub fn ring(depth: u16) -> error::Result<Ring> {
        Ring::new(depth, MAX_SGES)
    }

    pub fn new(setup: ReceiveSetup) -> error::Result<Self> {
        let queue = Self {
            lock: SpinLock::default(),
            admission: Admission::closed(setup.depth),
            icid: setup.icid.into(),
            ring: setup.ring,
            ledger: Ledger::new(setup.depth, setup.qp_num)?,
            doorbell: setup.doorbell,
            second_doorbell: setup.second_doorbell,
        };
        queue.rewind();
        Ok(queue)
    }

    pub(super) fn set_open(&self, open: bool) {
        let _held = self.lock.lock(Sharing::Threads);
        self.admission.set_open(open);
    }

    /// Starts again from nothing. The queue must be closed, and its CQ locked.
    pub(super) fn rewind(&self) {
        self.ring.rewind();
        self.ledger.clear();
        self.doorbell.record(self.word(0));
    }

    /// Repeats the last doorbell, for a responder that did not exist when it was rung.
    pub(super) fn ring_again(&self) {
        let _held = self.lock.lock(Sharing::Threads);
        self.doorbell.ring(self.word(self.ledger.counts_for_poster().0));
    }

    #[inline(always)]
    fn word(&self, value: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: value.into() }
    }

    pub fn has_second_doorbell(&self) -> bool {
        self.second_doorbell.is_some()
    }

    /// A constant false for `may_be_iwarp` spares a queue without a second doorbell the test.
    #[inline(always)]
    pub fn begin(&self, sharing: Sharing, may_be_iwarp: bool) -> impl Receiving {
        let held = self.lock.lock(sharing);
        let ledger = &*self.ledger;
        let counts @ (posted, _) = ledger.counts_for_poster();
        let (ring, entries) = (self.ring.writer(), ledger.entries());
        Posting {
            queue: self,
            ledger,
            entries,
            ring,
            staged: posted,
            posted,
            full_at: self.admission.full_at(counts),
            may_be_iwarp,
            _held: held,
        }
    }
}

struct Posting<'a> {
    queue: &'a ReceiveQueue,
    ledger: &'a Ledger<ReceiveEntry>,
    entries: Entries<'a, ReceiveEntry>,
    ring: RingWriter<'a>,
    staged: u16,
    posted: u16,
    full_at: u16,
    may_be_iwarp: bool,
    _held: Held<'a>,
}

impl Receiving for Posting<'_> {
    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        self.queue.admission.admit(self.staged, self.full_at)?;
        self.entries.at(self.staged).store(wr_id, Relaxed);
        match sges {
            // A WQE cannot be empty.
            [] => self.ring.push(element(&ibv_sge::default(), 1)),
            [first, rest @ ..] => {
                self.ring.push(element(first, sges.len()));
                for sge in rest {
                    self.ring.push(element(sge, 0));
                }
            }
        }
        self.staged = self.staged.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self) {
        if self.staged == self.posted {
            return;
        }
        self.posted = self.staged;
        self.ring.commit();
        self.ledger.set_posted(self.staged);
        self.queue.doorbell.ring(self.queue.word(self.staged));
        if self.may_be_iwarp
            && let Some(second) = &self.queue.second_doorbell
        {
            second.store_and_flush(self.queue.word(IWARP_POST_RQ_COMMAND));
        }
    }
}

#[inline(always)]
fn element(sge: &ibv_sge, count: usize) -> Element {
    // Cutting off a bad key's high bits could turn it into a good one.
    let key = sge.lkey.min(WIDEST_KEY);
    let flags = RdmaRqSgeFlags::default().with_l_key(key).with_num_sges(count as u32);
    transmute!(RdmaRqSge { addr: sge.addr.into(), length: sge.length.into(), flags })
}
