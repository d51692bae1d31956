//! Shared receive queues. They have no doorbell: the NIC looks at a pair of counts in memory.

use qedr_emu_api::{RingInfo, Violation};
use qedr_hsi::RdmaSrqProducers;
use zerocopy::transmute;

use crate::host::{Event, Host, Source};
use crate::queue::Queue;
use crate::wqe::{Receive, SrqWqe};

#[derive(Clone, Copy, Debug)]
pub struct SrqSpec {
    pub pd: u32,
    pub ring: RingInfo,
    /// The address of the `rdma_srq_producers`.
    pub producers: u64,
    pub xrc: Option<Xrc>,
}

#[derive(Clone, Copy, Debug)]
pub struct Xrc {
    pub domain: u32,
    pub cq: u16,
}

pub struct Srq {
    pub spec: SrqSpec,
    /// An event follows when fewer WQEs than this are left; 0 once it has.
    pub limit: u32,
    queue: Queue<SrqWqe>,
    reported_empty: bool,
}

impl Srq {
    pub fn new(id: u16, spec: SrqSpec) -> Self {
        Self { spec, limit: 0, queue: Queue::new(id, spec.ring), reported_empty: false }
    }

    pub fn take(&mut self, host: &mut dyn Host) -> Option<Receive> {
        self.read_new_wqes(host);
        let source = Source::Srq(self.queue.id);
        let wqe = self.queue.finish_one();
        if wqe.is_none() && !self.reported_empty {
            host.raise(source, Event::SrqEmpty);
        }
        self.reported_empty = wqe.is_none();
        if wqe.is_some() && self.queue.heard() < self.limit as usize {
            self.limit = 0;
            host.raise(source, Event::SrqLimit);
        }
        wqe.map(|wqe| wqe.0)
    }

    fn read_new_wqes(&mut self, host: &mut dyn Host) {
        let Ok(pair) = host.load(self.spec.producers) else { return };
        let pair: RdmaSrqProducers = transmute!(pair);
        let (wqes, elements) = (pair.wqe_prod.get() as u16, pair.sge_prod.get());
        let new = self.queue.read_up_to(host, wqes);
        self.queue.hear(wqes);
        // The element count is published first, so it may be ahead.
        let (id, read) = (self.queue.id, self.queue.elements_read() as u32);
        if new != 0 && (elements.wrapping_sub(read) as i32) < 0 {
            let details = format_args!("SRQ {id} counts {elements} elements for WQEs of {read}");
            host.violation(Violation::SrqProducersDisagree, details);
        }
    }
}
