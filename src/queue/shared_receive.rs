//! Shared receive queues, plain and XRC.

use std::sync::Arc;

use qedr_hsi::{MAX_SGES, RdmaSrqProducers, RdmaSrqSge, RdmaSrqWqeHeader};
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::completion::CompletionQueue;
use super::decode::{Source, xrc_key};
use super::ledger::SharedLedger;
use super::receive::Receiving;
use super::request::refuse;
use crate::dma::{Pages, Ring, RingWriter, SrqProducers};
use crate::error::{self, Refusal};
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Held, Sharing, SpinLock};

pub struct SharedReceiveQueue {
    lock: SpinLock,
    depth: u16,
    /// Elements posted, headers included.
    elements: AtomicU32,
    ring: Ring,
    producers: SrqProducers,
    pub(super) ledger: Arc<SharedLedger>,
    /// An XRC SRQ's CQ, and the id that it is known by there.
    xrc: Option<(Arc<CompletionQueue>, u16)>,
}

impl SharedReceiveQueue {
    pub fn new(depth: u16) -> error::Result<Self> {
        Ok(Self {
            lock: SpinLock::default(),
            depth,
            elements: AtomicU32::new(0),
            ring: Ring::new(depth, 1 + MAX_SGES)?,
            producers: SrqProducers::new()?,
            ledger: Arc::default(),
            xrc: None,
        })
    }

    pub fn depth(&self) -> u16 {
        self.depth
    }

    pub fn ring_pages(&self) -> &Pages {
        self.ring.pages()
    }

    pub fn producer_pages(&self) -> &Pages {
        self.producers.pages()
    }

    /// Lets XRC CQEs in `cq` name this SRQ by `id`.
    pub fn complete_in(&mut self, cq: &Arc<CompletionQueue>, id: u16) -> error::Result<()> {
        cq.handles.tables().xrc.publish(id, xrc_key(id), self.ledger.clone())?;
        self.xrc = Some((cq.clone(), id));
        Ok(())
    }

    #[inline(always)]
    pub fn begin(&self, sharing: Sharing) -> impl Receiving {
        let held = self.lock.lock(sharing);
        Posting {
            queue: self,
            ring: self.ring.writer(),
            requests: self.ledger.posted.load(Relaxed),
            elements: self.elements.load(Relaxed),
            completed: self.ledger.completed.load(Acquire),
            _held: held,
        }
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        if let Some((cq, id)) = &self.xrc {
            // The next SRQ may get the same id.
            let mut lookup = cq.handles.lock();
            cq.purge(&lookup, |source| source == Source::Xrc(*id));
            lookup.remove(|queues| &queues.xrc, *id);
        }
    }
}

struct Posting<'a> {
    queue: &'a SharedReceiveQueue,
    ring: RingWriter<'a>,
    requests: u32,
    elements: u32,
    completed: u32,
    _held: Held<'a>,
}

impl Receiving for Posting<'_> {
    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        // Receives complete in any order, but the NIC fetches them in order. So for each
        // completion, one more of the oldest WQEs is free.
        if self.requests.wrapping_sub(self.completed) >= self.queue.depth.into() {
            return refuse(Refusal::Full);
        }
        let (wr_id, num_sges) = (wr_id.into(), sges.len() as u8);
        self.ring.push(transmute!(RdmaSrqWqeHeader { wr_id, num_sges, reserved: [0; 7] }));
        for sge in sges {
            let (addr, length, l_key) = (sge.addr.into(), sge.length.into(), sge.lkey.into());
            self.ring.push(transmute!(RdmaSrqSge { addr, length, l_key }));
        }
        self.requests = self.requests.wrapping_add(1);
        self.elements = self.elements.wrapping_add(1 + u32::from(num_sges));
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self) {
        let queue = self.queue;
        self.ring.commit();
        queue.elements.store(self.elements, Relaxed);
        queue.ledger.posted.store(self.requests, Release);
        let (sge_prod, wqe_prod) = (self.elements.into(), self.requests.into());
        queue.producers.publish(RdmaSrqProducers { sge_prod, wqe_prod });
    }
}
