//! Shared receive queues, plain and XRC.

use qedr_hsi::{MAX_SGES, RdmaSrqProducers, RdmaSrqSge, RdmaSrqWqeHeader};
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::cq::{CompletionQueue, CqBinding};
use super::ledger::SrqCounts;
use super::receive::{Receives, StageReceive};
use super::request::refuse;
use crate::hw::pages::Pages;
use crate::hw::ring::{Ring, RingWriter};
use crate::hw::srq_producers::SrqProducers;
use crate::os::cpu::atomic::Ordering::{Acquire, Release};
use crate::os::error::{self, Refusal};
use crate::os::heap::Shared;
use crate::os::lock::{Lock, LockMode};

/// What has been posted or staged: receives, and their elements with the headers.
#[derive(Clone, Copy, Default)]
struct Tail {
    requests: u32,
    elements: u32,
}

pub struct SrqReceiver {
    tail: Tail,
    depth: u32,
    counts: Shared<SrqCounts>,
    ring: Ring,
    producers: SrqProducers,
}

impl SrqReceiver {
    pub fn ring_pages(&self) -> &Pages {
        self.ring.pages()
    }

    pub fn producer_pages(&self) -> &Pages {
        self.producers.pages()
    }
}

#[repr(C)]
pub struct SharedReceiveQueue {
    pub receiver: Lock<SrqReceiver>,
    pub(crate) counts: Shared<SrqCounts>,
    pub depth: u16,
    /// An XRC SRQ has a CQ of its own.
    xrc: Option<CqBinding>,
}

impl SharedReceiveQueue {
    pub fn new(depth: u16, mode: LockMode) -> error::Result<Self> {
        let counts = Shared::new(SrqCounts::default())?;
        let receiver = SrqReceiver {
            tail: Tail::default(),
            depth: depth.into(),
            counts: counts.clone(),
            ring: Ring::new(depth, 1 + MAX_SGES)?,
            producers: SrqProducers::new()?,
        };
        Ok(Self { receiver: Lock::new(receiver, mode), counts, depth, xrc: None })
    }

    /// Lets XRC CQEs in `cq` name this SRQ by `id`.
    pub fn complete_in(&mut self, cq: &Shared<CompletionQueue>, id: u16) -> error::Result<()> {
        self.xrc = Some(CqBinding::for_xrc_srq(cq, id, &self.counts)?);
        Ok(())
    }
}

impl Receives for SrqReceiver {
    #[inline(always)]
    fn staging(&mut self) -> impl StageReceive {
        Staging {
            tail: self.tail,
            // Receives complete in any order, but the NIC fetches them in order. So for each
            // completion, one more of the oldest WQEs is free.
            full_at: self.counts.completed.load(Acquire).wrapping_add(self.depth),
            ring: self.ring.writer(),
            home: &mut self.tail,
        }
    }

    #[inline(always)]
    fn post_staged(&mut self) {
        let Tail { requests, elements } = self.tail;
        self.counts.posted.store(requests, Release);
        let (sge_prod, wqe_prod) = (elements.into(), requests.into());
        self.producers.publish(RdmaSrqProducers { sge_prod, wqe_prod });
    }
}

/// The queue's end in registers, while receives are added to it.
struct Staging<'a> {
    tail: Tail,
    full_at: u32,
    ring: RingWriter<'a>,
    home: &'a mut Tail,
}

impl StageReceive for Staging<'_> {
    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        if self.tail.requests == self.full_at {
            return refuse(Refusal::Full);
        }
        let (wr_id, num_sges) = (wr_id.into(), sges.len() as u8);
        self.ring.push(transmute!(RdmaSrqWqeHeader { wr_id, num_sges, reserved: [0; 7] }));
        for sge in sges {
            let (addr, length, l_key) = (sge.addr.into(), sge.length.into(), sge.lkey.into());
            self.ring.push(transmute!(RdmaSrqSge { addr, length, l_key }));
        }
        self.tail.requests = self.tail.requests.wrapping_add(1);
        self.tail.elements = self.tail.elements.wrapping_add(1 + u32::from(num_sges));
        Ok(())
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.home = self.tail;
    }
}
