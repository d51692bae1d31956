//! A NIC that finishes sends when it is told to, in place of an inert one. Nothing depends on
//! timing, so its counts are the same in every run.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;

use qedr_client::{Cq, Endpoint, Link, Qp, Remote};
use qedr_emu_api::RingInfo;
use qedr_hsi::*;
use serde::{Deserialize, Serialize};

use crate::ring::{CqRing, Cqe, doorbell_page, qp_info};

/// A burst reaches PCIe in pieces of this size.
const TRANSFER_BYTES: u64 = 64;

/// A target for the writes and reads of an inert NIC.
pub const NO_MEMORY: Remote = Remote { addr: 1 << 32, rkey: 0x100 };

/// A peer for an inert NIC, which sends nothing. The NIC's own address would rule out EDPM.
pub fn nowhere() -> Endpoint {
    Endpoint { gid: Ipv4Addr::new(127, 255, 255, 254).to_ipv6_mapped().octets(), qp_num: 2 }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub sends: u64,
    pub edpm: u64,
    pub ldpm: u64,
    pub cqes: u64,
    /// The NIC's reads of WQEs, taken as one for each that no burst carried.
    pub pcie_reads: u64,
    /// Plain doorbells, pieces of bursts, CQEs and CQ doorbells.
    pub pcie_writes: u64,
}

struct SendQueue {
    cqe: Cqe,
    ring: RingInfo,
    offset: u64,
    finished: u64,
    /// Whether each unfinished send asks for a CQE.
    unfinished: VecDeque<bool>,
}

pub struct ScriptedNic {
    cq: CqRing,
    consumed: u32,
    page: Range<u64>,
    queues: Vec<SendQueue>,
    pub tally: Tally,
}

impl ScriptedNic {
    /// The QPs have sent nothing yet, complete in `cq`, and must outlive this.
    pub fn new(cq: &Cq, qps: &[Qp]) -> Self {
        let queue = |qp| SendQueue {
            cqe: Cqe::sends(qp, 0),
            ring: qp_info(qp).sq.expect("the QP has an SQ").ring,
            offset: 0,
            finished: 0,
            unfinished: VecDeque::new(),
        };
        let (page, queues) = (doorbell_page(qps[0].context()), qps.iter().map(queue).collect());
        Self { cq: CqRing::of(cq), consumed: 0, page, queues, tally: Tally::default() }
    }

    /// As [`new`](Self::new), for QPs in RESET, which it connects to [`nowhere`].
    pub fn connect(cq: &Cq, qps: &[Qp]) -> io::Result<Self> {
        qps.iter().try_for_each(|qp| qp.connect(&nowhere(), &Link::default()))?;
        Ok(Self::new(cq, qps))
    }

    /// Must follow the post of each lone send, before any other in the context.
    pub fn see_post(&mut self, qp: usize) {
        let burst = self.take_burst();
        let is_idle = self.queues[qp].unfinished.is_empty();
        assert!(burst.is_none() || is_idle, "a burst on a busy queue");
        self.read_wqe(qp);
        let tally = &mut self.tally;
        match burst {
            Some(params) if params.dpm_type() == DbDpmType::ROCE => tally.edpm += 1,
            Some(_) => tally.ldpm += 1,
            None => tally.pcie_reads += 1,
        }
        let bytes = burst.map_or(4, |params| 8 * u64::from(params.size()));
        tally.pcie_writes += bytes.div_ceil(TRANSFER_BYTES);
        self.see_poll();
    }

    /// As [`see_post`](Self::see_post), for a list. Only its first request can come by a burst.
    pub fn see_list(&mut self, qp: usize, length: usize) {
        self.see_post(qp);
        for _ in 1..length {
            self.read_wqe(qp);
            self.tally.pcie_reads += 1;
        }
    }

    /// Learns of one send, without a look at how it came.
    pub fn read_wqe(&mut self, qp: usize) {
        let queue = &mut self.queues[qp];
        let header = (queue.ring.address + queue.offset) as *const RdmaSqCommonWqe;
        // SAFETY: the ring is mapped while its QP lives, and a header is one element of it.
        let header = unsafe { header.read_volatile() };
        let bytes = u64::from(header.wqe_size) * ELEMENT_BYTES as u64;
        queue.offset = (queue.offset + bytes) % queue.ring.bytes;
        queue.unfinished.push_back(header.flags.comp_flg());
        self.tally.sends += 1;
    }

    fn take_burst(&self) -> Option<DbRoceDpmParams> {
        self.page.clone().step_by(DPM_WINDOW_STRIDE).find_map(|window| {
            // SAFETY: an inert NIC's page is plain memory, and no register starts a window.
            let word = unsafe { (window as *mut u64).replace(0) };
            let header: DbRoceDpmData = zerocopy::transmute!(word);
            (word != 0).then_some(header.params)
        })
    }

    /// Must follow each poll, for CQ doorbells to be counted.
    pub fn see_poll(&mut self) {
        let consumed = self.cq.consumed();
        self.tally.pcie_writes += u64::from(consumed != self.consumed);
        self.consumed = consumed;
    }

    /// See [`CqRing::make_cold`].
    pub fn make_cold(&mut self) {
        self.cq.make_cold();
    }

    /// See [`CqRing::flush`].
    pub fn flush_ring(&self) {
        self.cq.flush();
    }

    /// Writes a CQE, such as a receive's.
    pub fn deliver(&mut self, cqe: Cqe) {
        self.tally.cqes += 1;
        self.tally.pcie_writes += 1;
        assert!(self.cq.known_room() > 0, "the CQ overflowed");
        self.cq.push(cqe);
    }

    /// Learns of a QP's next `count` sends, and finishes them.
    pub fn finish_next(&mut self, qp: usize, count: u64) {
        (0..count).for_each(|_| self.read_wqe(qp));
        self.finish(qp, self.queues[qp].finished + count);
    }

    /// Finishes a QP's sends until it has finished `count` in all.
    pub fn finish(&mut self, qp: usize, count: u64) {
        self.see_poll();
        while self.queues[qp].finished < count {
            let queue = &mut self.queues[qp];
            queue.finished += 1;
            if queue.unfinished.pop_front().expect("the send was posted") {
                let cqe = queue.cqe.until(queue.finished as u16);
                self.deliver(cqe);
            }
        }
    }
}
