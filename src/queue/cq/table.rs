//! The queues that complete in one CQ, and how a CQE names one.
//!
//! A CQE carries the 64-bit *handle* that we gave the kernel when we created the QP (`qp_handle`, in
//! `qedr_create_qp_ureq`). The stock provider makes that a pointer, and follows it. Ours is the
//! number of a row in this table, with a generation. So a wild or stale handle finds nothing.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use qedr_hsi::{RdmaCqeRequester, RdmaCqeResponder, RdmaCqeType};

use super::backlog::Chain;
use crate::counts::tally::Tally;
use crate::hw::cq_ring::Cqe;
use crate::os::error::{Error, Result};
use crate::os::heap::Shared;
use crate::queue::ledger::{
    Index, Ledger, Progress, Published, ReceiveEntry, SendEntry, SrqLedger,
};

/// A QP's row in each of its two CQs, and a generation that no recent QP has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub fn new(send_row: u16, receive_row: u16) -> Self {
        // It starts just before its wrap, so that every test with a few QPs crosses that.
        static GENERATION: AtomicU32 = AtomicU32::new(u32::MAX - 1);
        // It is never 0, so that a zeroed CQE names no QP.
        let next = |generation: u32| Some(generation.checked_add(1).unwrap_or(1));
        let generation = GENERATION.fetch_update(Relaxed, Relaxed, next).unwrap_or(1);
        Self(u64::from(generation) << 32 | u64::from(receive_row) << 16 | u64::from(send_row))
    }

    /// The kernel chooses the handle of an XRC target, so XRC CQEs are found by their SRQ's id.
    pub fn of_xrc_srq(id: u16) -> Self {
        Self(0xffff_0000 | u64::from(id))
    }

    pub fn is_of_xrc_srq(self) -> bool {
        self.0 >> 32 == 0
    }
}

/// How a CQE names its queue: the number of a row, and the handle that this row must have.
#[derive(Clone, Copy)]
pub struct Name {
    row: u16,
    handle: Handle,
}

impl Name {
    #[inline(always)]
    pub fn of_sends(cqe: &RdmaCqeRequester) -> Self {
        Self { row: cqe.qp_handle.get() as u16, handle: Handle(cqe.qp_handle.get()) }
    }

    #[inline(always)]
    pub fn of_receives(cqe: &RdmaCqeResponder) -> Self {
        Self { row: (cqe.qp_handle.get() >> 16) as u16, handle: Handle(cqe.qp_handle.get()) }
    }
}

#[derive(Clone, Default)]
#[repr(u8)]
pub enum Queue {
    /// The row has no queue, and the ring has none of its CQEs.
    #[default]
    None,
    /// The row has no queue any more, but the ring may still have its CQEs.
    Gone,
    Send(Ledger<SendEntry>),
    Receive(Ledger<ReceiveEntry>),
    Srq {
        /// See [`SrqLedger::is_first_cq`].
        is_first_cq: bool,
        ledger: Shared<SrqLedger>,
    },
    /// The QP or the XRC SRQ is being destroyed, so its CQEs only give the SRQ its room back.
    LeavingSrq(Shared<SrqLedger>),
}

impl Queue {
    /// Whether its CQEs complete requests.
    pub fn is_attached(&self) -> bool {
        !matches!(self, Self::None | Self::Gone | Self::LeavingSrq(_))
    }

    pub fn has_outstanding(&self) -> bool {
        match self {
            Self::None | Self::Gone => false,
            Self::Send(ledger) => ledger.has_outstanding(),
            Self::Receive(ledger) => ledger.has_outstanding(),
            Self::Srq { ledger, .. } | Self::LeavingSrq(ledger) => ledger.holds_more_than(0),
        }
    }
}

/// What polls do with the CQE that flushes a queue. See `QueuePair::reset`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Flush {
    #[default]
    Shown,
    Hidden,
    /// It is hidden, and one has come, for the requests before this index.
    Withheld(u16),
}

/// When a queue's poster learns what a CQE has freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Publish {
    AtOnce,
    /// By [`Table::publish_progress`], once the NIC has heard that the CQ has room again.
    AfterDoorbell,
}

/// The end of the list of decoded rows, and the mark of a row that is not on it.
const LAST: u32 = u32::MAX - 1;
const UNLISTED: u32 = u32::MAX;

#[repr(align(64))]
pub struct Row {
    pub handle: Handle,
    pub queue: Queue,
    pub qp_num: u32,
    /// How far CQEs have been decoded. For an SRQ, `freed` counts only the receives that are still
    /// to be published.
    pub progress: Progress,
    next_decoded: u32,
    pub flush: Flush,
    pub backlog: Chain,
    /// The arming that was current when a poll last looked for proof that the CQ has fired.
    pub seen_arming: u32,
    /// How many requests this queue had posted when we first saw that arming. A CQE for a later one
    /// is the proof.
    pub posted_before_arming: Index,
}

impl Row {
    pub fn new(handle: Handle, qp_num: u32, queue: Queue) -> Self {
        Self {
            handle,
            queue,
            qp_num,
            progress: Progress::default(),
            next_decoded: UNLISTED,
            flush: Flush::Shown,
            backlog: Chain::default(),
            seen_arming: 0,
            posted_before_arming: Index::default(),
        }
    }

    /// Tells the queue's poster how far it has got.
    #[inline(always)]
    pub fn publish_progress(&mut self) {
        if let Queue::Send(ledger) = &self.queue {
            ledger.publish(self.progress);
        } else if let Queue::Receive(ledger) = &self.queue {
            ledger.polled.freed.set(self.progress.freed);
        } else if let Queue::Srq { ledger, is_first_cq } = &self.queue {
            ledger.free_up_to(std::mem::take(&mut self.progress.freed).get().into(), *is_first_cq);
        }
    }

    /// For a queue whose requests complete in order.
    pub fn posted_and_finished(&self) -> Option<(&Published, Index)> {
        match &self.queue {
            Queue::Send(ledger) => Some((&ledger.posted, self.progress.finished)),
            Queue::Receive(ledger) => Some((&ledger.posted, self.progress.freed)),
            _ => None,
        }
    }
}

impl Default for Row {
    fn default() -> Self {
        Self::new(Handle::default(), 0, Queue::None)
    }
}

#[repr(C)]
pub struct Table {
    rows: Vec<Row>,
    /// The first of a list of the rows whose progress this poll has yet to publish.
    first_decoded: u32,
    /// The row of each XRC SRQ, by its id.
    xrc_rows: Vec<u16>,
    /// It has room for every row, so that destroying a QP allocates nothing.
    free_rows: Vec<u16>,
    /// Counts the errors that the program is given, if the user wants counts.
    tally: Option<Tally>,
}

impl Table {
    pub fn new(tally: Option<Tally>) -> Self {
        let (rows, xrc_rows, free_rows) = Default::default();
        Self { rows, first_decoded: LAST, xrc_rows, free_rows, tally }
    }

    /// The row of the queue that a CQE of any type is about.
    pub fn find(&mut self, cqe: Cqe) -> Option<&mut Row> {
        let name = match cqe.cqe_type() {
            RdmaCqeType::REQUESTER => Name::of_sends(&cqe.requester()),
            RdmaCqeType::RESPONDER_XRC_SRQ => self.name_of_xrc_srq(&cqe.responder()),
            _ => Name::of_receives(&cqe.responder()),
        };
        let row = self.row(name.row).filter(|row| row.handle == name.handle)?;
        let is_of_its_type = match cqe.cqe_type() {
            RdmaCqeType::REQUESTER => matches!(row.queue, Queue::Send(_)),
            RdmaCqeType::RESPONDER_RQ => matches!(row.queue, Queue::Receive(_)),
            _ => matches!(row.queue, Queue::Srq { .. } | Queue::LeavingSrq(_)),
        };
        is_of_its_type.then_some(row)
    }

    pub(super) fn name_of_xrc_srq(&self, cqe: &RdmaCqeResponder) -> Name {
        let id = cqe.rq_cons_or_srq_id.get();
        let row = self.xrc_rows.get(usize::from(id)).copied().unwrap_or(0);
        Name { row, handle: Handle::of_xrc_srq(id) }
    }

    /// The row with this name, for a caller that may move its progress. Also gives the CQ's tally.
    #[inline(always)]
    pub(super) fn row_to_decode(
        &mut self,
        name: Name,
        when: Publish,
    ) -> Option<(&mut Row, &mut Option<Tally>)> {
        let row =
            self.rows.get_mut(usize::from(name.row)).filter(|row| row.handle == name.handle)?;
        if when == Publish::AfterDoorbell && row.next_decoded == UNLISTED {
            row.next_decoded = std::mem::replace(&mut self.first_decoded, name.row.into());
        }
        Some((row, &mut self.tally))
    }

    pub(super) fn for_each_decoded_row(&mut self, mut visit: impl FnMut(&mut Row)) {
        let mut next = self.first_decoded;
        while let Some(row) = self.rows.get_mut(next as usize) {
            visit(row);
            next = row.next_decoded;
        }
    }

    /// Tells the poster of each decoded row how far its queue has got.
    #[inline(always)]
    pub(super) fn publish_progress(&mut self) {
        let (rows, mut next) =
            (&mut self.rows[..], std::mem::replace(&mut self.first_decoded, LAST));
        while let Some(row) = rows.get_mut(next as usize) {
            next = std::mem::replace(&mut row.next_decoded, UNLISTED);
            row.publish_progress();
        }
    }

    pub fn row(&mut self, number: u16) -> Option<&mut Row> {
        self.rows.get_mut(usize::from(number))
    }

    /// Returns the number of an empty row, which is the caller's until it frees it.
    pub fn take_row(&mut self) -> Result<u16> {
        if let Some(number) = self.free_rows.pop() {
            return Ok(number);
        }
        let number = u16::try_from(self.rows.len());
        let number = number.map_err(|_| Error::no_memory("65536 queues on one CQ"))?;
        self.free_rows.try_reserve(self.rows.len() + 1)?;
        self.rows.try_reserve(1)?;
        self.rows.push(Row::default());
        Ok(number)
    }

    pub fn free_row(&mut self, number: u16) {
        self.free_rows.push(number);
    }

    /// The number of the row that XRC CQEs with this id find, if one has its handle.
    pub fn xrc_row(&mut self, id: u16) -> Option<u16> {
        let number = *self.xrc_rows.get(usize::from(id))?;
        (self.row(number)?.handle == Handle::of_xrc_srq(id)).then_some(number)
    }

    pub fn set_xrc_row(&mut self, id: u16, number: u16) -> Result<()> {
        let length = self.xrc_rows.len().max(usize::from(id) + 1);
        self.xrc_rows.try_reserve(length - self.xrc_rows.len())?;
        self.xrc_rows.resize(length, 0);
        self.xrc_rows.get_mut(usize::from(id)).into_iter().for_each(|row| *row = number);
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn generations_differ_across_their_wrap_and_none_is_zero() {
        let mut generations = [(); 5].map(|()| Handle::new(0, 0).0 >> 32);
        generations.sort();
        assert!(generations[0] > 0 && generations.is_sorted_by(|a, b| a < b));
    }
}
