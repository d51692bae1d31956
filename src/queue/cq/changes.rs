//! Changes to a CQ's table, on their way from control verbs to whoever reads the CQ next.
//!
//! A control verb cannot count on the CQ's lock: the program may be between `ibv_start_poll` and
//! `ibv_end_poll`, or another thread may poll a single-threaded CQ. So it leaves a change here, with
//! all the memory that the change needs, and frees here what earlier changes displaced.

use std::collections::VecDeque;

use super::table::{Backlog, Handle, Place, Queue, Row};
use crate::error::{Error, Result};

pub enum Change {
    /// Longer rows for the part of the table that has the place.
    Grow(Place, Vec<Row>),
    /// Puts a queue in a place, or [`Queue::None`] in place of a retired one.
    Set { place: Place, handle: Handle, qp_num: u32, queue: Queue },
    /// A longer backlog.
    Backlog(Backlog),
    /// Flushes a queue that the firmware does not know.
    Flush(Place),
}

#[derive(Default)]
pub struct Changes {
    /// Each may wait for a count of CQEs to be read first: those that the NIC wrote before it.
    pending: VecDeque<(Option<u32>, Change)>,
    /// What a reader may not free.
    spent: Vec<Change>,
    /// Places that are taken, and the changes that have been promised to their owners.
    promised: usize,
    free_indices: Vec<u16>,
    indices_made: usize,
    qp_rows: usize,
    xrc_rows: usize,
    has_left_backlog: bool,
}

/// A place may need to be filled, flushed, refilled after a RESET, and emptied.
const CHANGES_PER_PLACE: usize = 4;

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// It is the one change that needs room in the backlog.
    pub fn is_flush_next(&self) -> bool {
        matches!(self.pending.front(), Some((_, Change::Flush(_))))
    }

    /// Makes sure that every owner of a place can make its changes without allocating.
    pub fn make_room(&mut self) -> Result<()> {
        self.spent.clear();
        let room = self.promised + CHANGES_PER_PLACE + 1;
        self.pending.try_reserve(room)?;
        Ok(self.spent.try_reserve(self.pending.len() + room)?)
    }

    pub fn free_spent(&mut self) {
        self.spent.clear();
    }

    /// A place for a QP's queue, or the one of the XRC SRQ with this id.
    pub fn take_place(&mut self, xrc_id: Option<u16>) -> Result<Place> {
        self.make_room()?;
        let index = match (xrc_id, self.free_indices.last()) {
            (Some(index), _) | (None, Some(&index)) => index,
            (None, None) => {
                self.free_indices.try_reserve(self.indices_made + 1)?;
                let index = u16::try_from(self.indices_made);
                index.map_err(|_| Error::no_memory("65536 queues on one CQ"))?
            }
        };
        let (place, rows) = match xrc_id {
            Some(_) => (Place::XrcSrq(index), &mut self.xrc_rows),
            None => (Place::Qp(index), &mut self.qp_rows),
        };
        if usize::from(index) >= *rows {
            let (mut longer, length) = (Vec::new(), (usize::from(index) + 1).next_power_of_two());
            longer.try_reserve_exact(length)?;
            longer.resize_with(length, Row::default);
            self.pending.push_back((None, Change::Grow(place, longer)));
            *rows = length;
        }
        if xrc_id.is_none() && self.free_indices.pop().is_none() {
            self.indices_made += 1;
        }
        self.promised += CHANGES_PER_PLACE;
        Ok(place)
    }

    /// Changes are made in order, so the place may be taken again at once.
    pub fn give_up_place(&mut self, place: Place) {
        self.promised -= CHANGES_PER_PLACE;
        if let Place::Qp(index) = place {
            self.free_indices.push(index);
        }
    }

    pub fn push(&mut self, after: Option<u32>, change: Change) {
        self.pending.push_back((after, change));
    }

    /// Lets a reader that may not allocate set aside `cqes`. Without the memory for that, the CQ gets
    /// its room back only as it is polled.
    pub fn leave_backlog(&mut self, cqes: usize) {
        let mut backlog = Backlog::new();
        if !self.has_left_backlog && self.make_room().is_ok() && backlog.try_reserve(cqes).is_ok() {
            self.pending.push_front((None, Change::Backlog(backlog)));
            self.has_left_backlog = true;
        }
    }

    /// The oldest change, unless it waits for more than `consumed` CQEs.
    pub fn take_due(&mut self, consumed: u32) -> Option<Change> {
        let (after, _) = self.pending.front()?;
        let is_due = after.is_none_or(|after| consumed.wrapping_sub(after).cast_signed() >= 0);
        is_due.then(|| self.pending.pop_front()).flatten().map(|(_, change)| change)
    }

    pub fn discard(&mut self, change: Change) {
        self.spent.push(change);
    }
}
