//! The queues that complete in one CQ, and how a CQE names one. A wild or stale name finds nothing.

use std::collections::VecDeque;

use qedr_hsi::{RdmaCqeCommon, RdmaCqeResponder, RdmaCqeType};
use zerocopy::transmute;

use crate::hw::cpu::atomic::AtomicBool;
use crate::hw::cq_ring::Cqe;
use crate::hw::heap::Shared;
use crate::queue::ledger::{Ledger, ReceiveEntry, SendEntry, SrqUser};

/// A QP's `qp_handle`: its index in each of its CQs, and a generation that no other QP has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub fn new(generation: u32, send_index: u16, receive_index: u16) -> Self {
        Self(u64::from(generation) << 32 | u64::from(receive_index) << 16 | u64::from(send_index))
    }

    #[inline(always)]
    pub fn of(cqe: Cqe) -> Self {
        let common: RdmaCqeCommon = transmute!(cqe);
        Self(common.qp_handle.get())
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
pub enum Place {
    Qp(u16),
    /// XRC CQEs name their SRQ by its id alone.
    XrcSrq(u16),
}

/// CQEs that were taken out of the ring before the program asked for them.
pub type Backlog = VecDeque<(Place, Cqe)>;

#[derive(Clone, Default)]
pub enum Queue {
    #[default]
    None,
    Send(Ledger<SendEntry>),
    Receive(Ledger<ReceiveEntry>),
    Srq(Shared<SrqUser>),
}

impl Queue {
    pub fn is_retired(&self) -> Option<&AtomicBool> {
        match self {
            Self::None => None,
            Self::Send(ledger) => Some(&ledger.is_retired),
            Self::Receive(ledger) => Some(&ledger.is_retired),
            Self::Srq(user) => Some(&user.is_retired),
        }
    }
}

#[derive(Default)]
pub struct Row {
    pub handle: Handle,
    pub queue: Queue,
    pub qp_num: u32,
    /// The backlog has `stale` CQEs of this row's earlier queues, and then `set_aside` of this one.
    pub stale: u32,
    pub set_aside: u32,
    /// Requests that are complete, but whose slots the poster does not have back yet.
    pub withheld: u32,
    /// The next row that has any.
    pub next_withheld: Option<Place>,
}

#[derive(Default)]
pub struct Table {
    pub qps: Vec<Row>,
    pub xrc_srqs: Vec<Row>,
}

impl Table {
    #[inline(always)]
    fn qp(&self, index: u16, handle: Handle) -> Option<&Row> {
        self.qps.get(usize::from(index)).filter(|row| row.handle == handle)
    }

    /// With its QP's number.
    #[inline(always)]
    pub fn send_queue(&self, handle: Handle) -> Option<(&Ledger<SendEntry>, u32)> {
        let row = self.qp(handle.send_index(), handle)?;
        let Queue::Send(ledger) = &row.queue else { return None };
        Some((ledger, row.qp_num))
    }

    #[inline(always)]
    pub fn receive_queue(&self, handle: Handle) -> Option<(&Ledger<ReceiveEntry>, u32)> {
        let row = self.qp(handle.receive_index(), handle)?;
        let Queue::Receive(ledger) = &row.queue else { return None };
        Some((ledger, row.qp_num))
    }

    /// The queue that a CQE of any type is about.
    #[inline(always)]
    pub fn find(&self, cqe: Cqe) -> Option<(Place, &Row)> {
        let (responder, handle): (RdmaCqeResponder, _) = (transmute!(cqe), Handle::of(cqe));
        let in_qps = |index| Some((Place::Qp(index), self.qp(index, handle)?));
        match responder.flags.cqe_type() {
            RdmaCqeType::REQUESTER => {
                in_qps(handle.send_index()).filter(|(_, row)| matches!(row.queue, Queue::Send(_)))
            }
            RdmaCqeType::RESPONDER_RQ => in_qps(handle.receive_index())
                .filter(|(_, row)| matches!(row.queue, Queue::Receive(_))),
            RdmaCqeType::RESPONDER_SRQ => {
                in_qps(handle.receive_index()).filter(|(_, row)| matches!(row.queue, Queue::Srq(_)))
            }
            _ => {
                let id = responder.rq_cons_or_srq_id.get();
                let row = self.xrc_srqs.get(usize::from(id))?;
                matches!(row.queue, Queue::Srq(_)).then_some((Place::XrcSrq(id), row))
            }
        }
    }

    /// The rows that `place` is among.
    pub fn rows_mut(&mut self, place: Place) -> &mut Vec<Row> {
        match place {
            Place::Qp(_) => &mut self.qps,
            Place::XrcSrq(_) => &mut self.xrc_srqs,
        }
    }

    pub fn row_mut(&mut self, place: Place) -> Option<&mut Row> {
        let (Place::Qp(index) | Place::XrcSrq(index)) = place;
        self.rows_mut(place).get_mut(usize::from(index))
    }
}
