//! The queues that complete in one CQ, and how a CQE names one. A wild or stale name finds nothing.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use qedr_hsi::{RdmaCqeCommon, RdmaCqeResponder, RdmaCqeType};
use zerocopy::transmute;

use super::arming::Status;
use super::backlog::Chain;
use crate::hw::cq_ring::{Cqe, Written};
use crate::os::error::{Error, Result};
use crate::os::heap::Shared;
use crate::queue::ledger::{Ledger, Polled, ReceiveEntry, SendEntry, SrqCounts};

/// A QP's `qp_handle`: its index in each of its CQs, and a generation that no other QP has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub fn new(send_index: u16, receive_index: u16) -> Self {
        static GENERATION: AtomicU32 = AtomicU32::new(0);
        // Never 0, so that a zeroed CQE names no QP.
        let generation = GENERATION.fetch_add(1, Relaxed) % u32::MAX + 1;
        Self(u64::from(generation) << 32 | u64::from(receive_index) << 16 | u64::from(send_index))
    }

    #[inline(always)]
    pub fn of(cqe: Cqe) -> Self {
        let common: RdmaCqeCommon = transmute!(cqe);
        Self(common.qp_handle.get())
    }

    #[inline(always)]
    pub fn in_slot(slot: Written) -> Self {
        Self::of(slot.words([false, true, false, false]))
    }

    #[inline(always)]
    pub fn send_index(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn receive_index(self) -> u16 {
        (self.0 >> 16) as u16
    }
}

/// Where a queue is in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueIndex {
    Qp(u16),
    /// XRC CQEs name their SRQ by its id alone.
    XrcSrq(u16),
}

#[derive(Clone, Default)]
pub enum Queue {
    #[default]
    None,
    Send(Ledger<SendEntry>),
    Receive(Ledger<ReceiveEntry>),
    Srq(Shared<SrqCounts>),
    /// A QP on an SRQ, or an XRC SRQ, that is being destroyed. Its CQEs only give the SRQ its room.
    LeavingSrq(Shared<SrqCounts>),
}

impl Queue {
    pub fn has_outstanding(&self) -> bool {
        match self {
            Self::None => false,
            Self::Send(ledger) => ledger.has_outstanding(),
            Self::Receive(ledger) => ledger.has_outstanding(),
            Self::Srq(srq) | Self::LeavingSrq(srq) => srq.outstanding() > 0,
        }
    }
}

#[derive(Default)]
pub struct Row {
    pub handle: Handle,
    pub queue: Queue,
    pub qp_num: u32,
    /// For a QP that receives here and whose sends complete in another CQ, its SQ.
    pub replies: Option<Ledger<SendEntry>>,
    /// The queue is being reset, and a poll must not show the flush that this causes.
    pub hides_flush: bool,
    pub backlog: Chain,
    /// The queue's counts as a slow poll has them, until the NIC knows of the room. For an SRQ,
    /// `sw_cons` is how many receives that poll has taken.
    pub withheld: Polled,
    pub is_withheld: bool,
    pub next_withheld: Option<QueueIndex>,
    /// An arming, and a count of requests past which all were posted after it.
    pub witness: (Status, u16),
}

#[derive(Default)]
pub struct Table {
    qps: Vec<Row>,
    /// By id, from the lowest that this CQ has had.
    xrc_srqs: Vec<Row>,
    first_xrc_id: u16,
    /// It has room for every index, so that destroying a QP allocates nothing.
    free_indices: Vec<u16>,
}

impl Table {
    #[inline(always)]
    pub fn qp(&self, index: u16, handle: Handle) -> Option<&Row> {
        self.qps.get(usize::from(index)).filter(|row| row.handle == handle)
    }

    #[inline(always)]
    pub fn xrc_srq(&self, id: u16) -> Option<&Row> {
        self.xrc_srqs.get(usize::from(id.checked_sub(self.first_xrc_id)?))
    }

    /// The queue that a CQE of any type is about.
    pub fn find(&mut self, cqe: Cqe) -> Option<(QueueIndex, &mut Row)> {
        let (responder, handle): (RdmaCqeResponder, _) = (transmute!(cqe), Handle::of(cqe));
        let kind = responder.flags.cqe_type();
        let index = match kind {
            RdmaCqeType::REQUESTER => QueueIndex::Qp(handle.send_index()),
            RdmaCqeType::RESPONDER_XRC_SRQ => QueueIndex::XrcSrq(responder.rq_cons_or_srq_id.get()),
            _ => QueueIndex::Qp(handle.receive_index()),
        };
        let row = self.row(index)?;
        let is_xrc = kind == RdmaCqeType::RESPONDER_XRC_SRQ;
        let is_its_kind = match row.queue {
            Queue::None => false,
            Queue::Send(_) => kind == RdmaCqeType::REQUESTER,
            Queue::Receive(_) => kind == RdmaCqeType::RESPONDER_RQ,
            Queue::Srq(_) | Queue::LeavingSrq(_) => is_xrc || kind == RdmaCqeType::RESPONDER_SRQ,
        };
        (is_its_kind && (is_xrc || row.handle == handle)).then_some((index, row))
    }

    pub fn row(&mut self, index: QueueIndex) -> Option<&mut Row> {
        match index {
            QueueIndex::Qp(index) => self.qps.get_mut(usize::from(index)),
            QueueIndex::XrcSrq(id) => {
                self.xrc_srqs.get_mut(usize::from(id.checked_sub(self.first_xrc_id)?))
            }
        }
    }

    pub fn take_index(&mut self) -> Result<u16> {
        if let Some(index) = self.free_indices.pop() {
            return Ok(index);
        }
        let index = u16::try_from(self.qps.len());
        let index = index.map_err(|_| Error::no_memory("65536 queues on one CQ"))?;
        self.free_indices.try_reserve(self.qps.len() + 1)?;
        lengthen(&mut self.qps, usize::from(index) + 1).map(|()| index)
    }

    pub fn free_index(&mut self, index: u16) {
        self.free_indices.push(index);
    }

    pub fn make_xrc_row(&mut self, id: u16) -> Result<()> {
        if self.xrc_srqs.is_empty() {
            self.first_xrc_id = id;
        }
        let lower = usize::from(self.first_xrc_id.saturating_sub(id));
        let length = (self.xrc_srqs.len() + lower)
            .max(1 + usize::from(id.saturating_sub(self.first_xrc_id)));
        lengthen(&mut self.xrc_srqs, length)?;
        self.xrc_srqs.rotate_right(lower);
        self.first_xrc_id = self.first_xrc_id.min(id);
        Ok(())
    }
}

fn lengthen(rows: &mut Vec<Row>, length: usize) -> Result<()> {
    rows.try_reserve(length - rows.len())?;
    rows.resize_with(length, Row::default);
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn xrc_rows_span_only_the_ids_in_use() {
        let mut table = Table::default();
        for id in [900, 903, 898] {
            table.make_xrc_row(id).unwrap();
            table.row(QueueIndex::XrcSrq(id)).unwrap().qp_num = id.into();
        }
        let numbers = (897..=904).map(|id| table.xrc_srq(id).map(|row| row.qp_num));
        let spanned = [898, 0, 900, 0, 0, 903].map(Some);
        assert_eq!(Vec::from_iter(numbers), [&[None], &spanned[..], &[None]].concat());
    }
}
