//! The general way to read a CQ, for errors, strays, changes to the table, and the backlog.
//!
//! The ring is the NIC's, and can only be consumed from its head. So to be rid of a CQE that nobody
//! will poll, a reader takes those before it too, and keeps them in its backlog.

use std::mem;

use qedr_hsi::{
    RdmaCqeFlags, RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::IBV_WC_SUCCESS;
use zerocopy::transmute;

use super::changes::{Change, Changes};
use super::decode::{Output, WcSlot, received, received_by_xrc, send_error, sent};
use super::reader::{Common, Reader};
use super::table::{Place, Queue, Row};
use crate::hw::cpu::atomic::Ordering::{Relaxed, SeqCst};
use crate::hw::cq_ring::{Cqe, Position};
use crate::hw::lock::Guard;
use crate::queue::ledger::Counts;

/// One pass of a reader. It ends by telling the NIC what it consumed, and only then gives posters
/// their slots back: sooner, a new request's CQE could find the CQ full.
pub struct Pass<'a> {
    cq: &'a Common,
    reader: &'a mut Reader,
    pub changes: Guard<'a, Changes>,
    head: Position,
    /// The first of a list of rows.
    withheld: Option<Place>,
    signal_slots: u32,
}

impl<'a> Pass<'a> {
    pub fn new(cq: &'a Common, reader: &'a mut Reader, changes: Guard<'a, Changes>) -> Self {
        Self { cq, reader, changes, head: cq.room.head(), withheld: None, signal_slots: 0 }
    }

    /// Fills `output` until it or the CQ runs out.
    pub fn poll(&mut self, output: &mut Output<impl WcSlot>) {
        while !output.is_full() {
            match self.reader.backlog.front().copied() {
                Some((place, cqe)) if self.deliver(place, cqe, output) => self.pop_backlog(),
                None if self.step() => {}
                _ => break,
            }
        }
    }

    /// Takes up to `steps` CQEs and changes, as far as the backlog has room already.
    pub fn set_aside(&mut self, steps: u32) {
        for _ in 0..steps {
            if !self.step_within_room() {
                break;
            }
        }
    }

    /// The same, until no change is left.
    pub fn make_changes(&mut self) {
        while !self.changes.is_empty() && self.step_within_room() {}
    }

    /// Makes the changes that wait for no CQE.
    pub fn make_due_changes(&mut self) {
        while self.make_due_change_within_room() {}
    }

    fn make_due_change_within_room(&mut self) -> bool {
        (self.has_room() || !self.changes.is_flush_next()) && self.make_due_change()
    }

    fn step_within_room(&mut self) -> bool {
        let Reader { backlog, live_backlog, .. } = &*self.reader;
        if !self.has_room() && *live_backlog as usize <= backlog.len() / 2 {
            self.drop_stale();
        }
        self.make_due_change_within_room() || self.has_room() && self.step()
    }

    /// For a control verb, which may allocate: goes on until `is_done`, or the ring is empty.
    pub fn set_aside_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) && (self.has_room() || self.enlarge_backlog()) && self.step() {}
    }

    pub fn live_backlog(&self) -> u32 {
        self.reader.live_backlog
    }

    fn has_room(&self) -> bool {
        self.reader.backlog.len() < self.reader.backlog.capacity()
    }

    fn drop_stale(&mut self) {
        let Reader { table, backlog, .. } = &mut *self.reader;
        backlog.retain(|(place, _)| table.row_mut(*place).is_some_and(|row| !take_stale(row)));
    }

    /// Leaves half of it free, so that the work of this is spread over as many CQEs.
    fn enlarge_backlog(&mut self) -> bool {
        self.drop_stale();
        let Reader { table, backlog, .. } = &mut *self.reader;
        // More than a ring's worth, and a flush for each queue, is an overflow for the NIC to report.
        let most = self.cq.ring.slots() as usize + table.qps.len();
        backlog.len() < most && backlog.try_reserve(backlog.len()).is_ok()
    }

    /// Makes a change or takes a CQE from the ring. That adds at most one to the backlog.
    fn step(&mut self) -> bool {
        if self.make_due_change() {
            return true;
        }
        let Some(cqe) = self.cq.ring.read(self.head) else { return false };
        self.head = self.cq.ring.advance(self.head, 1);
        if let Some(added) = self.reader.table.note_finished(cqe) {
            self.signal_slots += added.give_up_slot();
        } else if let Some((place, _)) = self.reader.table.find(cqe) {
            self.push_backlog(place, cqe);
        }
        true
    }

    fn push_backlog(&mut self, place: Place, cqe: Cqe) {
        let Reader { table, backlog, live_backlog } = &mut *self.reader;
        if let Some(row) = table.row_mut(place) {
            backlog.push_back((place, cqe));
            row.set_aside += 1;
            *live_backlog += 1;
        }
    }

    fn pop_backlog(&mut self) {
        let Reader { table, backlog, live_backlog } = &mut *self.reader;
        if let Some(row) = backlog.pop_front().and_then(|(place, _)| table.row_mut(place))
            && !take_stale(row)
        {
            row.set_aside -= 1;
            *live_backlog -= 1;
        }
    }

    fn make_due_change(&mut self) -> bool {
        let Some(mut change) = self.changes.take_due(self.head.count()) else { return false };
        match &mut change {
            Change::Grow(place, longer) => {
                let rows = self.reader.table.rows_mut(*place);
                longer.iter_mut().zip(rows.iter_mut()).for_each(|(new, old)| mem::swap(new, old));
                mem::swap(rows, longer);
            }
            Change::Set { place, handle, qp_num, queue } => {
                // The kernel may have given a destroyed XRC SRQ's id to a new one already.
                let is_late = |row: &mut Row| matches!(queue, Queue::None) && !is_retired(row);
                if !self.reader.table.row_mut(*place).is_some_and(is_late) {
                    self.vacate(*place);
                    if let Some(row) = self.reader.table.row_mut(*place) {
                        (row.handle, row.qp_num) = (*handle, *qp_num);
                        mem::swap(&mut row.queue, queue);
                    }
                }
            }
            Change::Backlog(longer) => {
                if longer.capacity() > self.reader.backlog.capacity() {
                    longer.append(&mut self.reader.backlog);
                    mem::swap(&mut self.reader.backlog, longer);
                }
            }
            Change::Flush(place) => {
                if let Some(cqe) = self.reader.table.row_mut(*place).and_then(flush_cqe) {
                    self.push_backlog(*place, cqe);
                }
                return true;
            }
        }
        self.changes.discard(change);
        true
    }

    /// Gives back what the queue at `place` holds of its SRQ's room and of this CQ's.
    fn vacate(&mut self, place: Place) {
        let Some(row) = self.reader.table.row_mut(place) else { return };
        let dropped = mem::take(&mut row.set_aside);
        row.stale += dropped;
        self.reader.live_backlog -= dropped;
        match &row.queue {
            Queue::Send(ledger) => {
                let completed = ledger.completed();
                let outstanding = 0..(ledger.posted() as u16).wrapping_sub(completed);
                let slots = |at: u16| ledger.items().at(completed.wrapping_add(at)).give_up_slot();
                self.signal_slots += outstanding.map(slots).sum::<u32>();
            }
            Queue::Srq(_) => self.withhold(place, dropped),
            Queue::Receive(_) => {}
            Queue::None => return,
        }
        self.settle();
    }

    /// Reports what `cqe` completes. False if there was not room for it all.
    fn deliver(&mut self, place: Place, cqe: Cqe, output: &mut Output<impl WcSlot>) -> bool {
        let Some(row) = self.reader.table.row_mut(place).filter(|row| row.stale == 0) else {
            return true;
        };
        let (requests, is_done) = match &row.queue {
            // The SRQ outlives the QP, and must get its room back.
            Queue::Srq(_) if is_retired(row) => (1, true),
            _ if is_retired(row) => (0, true),
            Queue::Send(_) => report_sends(row, transmute!(cqe), output, &mut self.signal_slots),
            Queue::Receive(_) => report_receives(row, transmute!(cqe), output),
            Queue::Srq(user) if row.withheld < user.srq.outstanding() => {
                let cqe: RdmaCqeResponder = transmute!(cqe);
                output.push(match place {
                    Place::Qp(_) => received(&cqe, cqe.srq_wr_id.get(), row.qp_num),
                    Place::XrcSrq(_) => received_by_xrc(&cqe),
                });
                (1, true)
            }
            Queue::Srq(_) | Queue::None => (0, true),
        };
        self.withhold(place, requests.into());
        is_done
    }

    fn withhold(&mut self, place: Place, requests: u32) {
        if let Some(row) = self.reader.table.row_mut(place).filter(|_| requests > 0) {
            if row.withheld == 0 {
                row.next_withheld = self.withheld.replace(place);
            }
            row.withheld += requests;
        }
    }

    /// Tells the NIC what has been consumed, and then the posters.
    pub fn settle(&mut self) {
        // Before the head moves, or a poll that sees the ring empty could miss the backlog.
        let is_unsettled = !self.reader.backlog.is_empty() || !self.changes.is_empty();
        self.cq.is_unsettled.store(is_unsettled, Relaxed);
        let room = &self.cq.room;
        room.set_has_backlog(self.reader.live_backlog > 0);
        room.consume_to(self.head);
        room.return_slots(mem::take(&mut self.signal_slots));
        while let Some(row) = self.withheld.take().and_then(|at| self.reader.table.row_mut(at)) {
            match &row.queue {
                Queue::Send(ledger) => ledger.set_completed(completed(row, ledger)),
                Queue::Receive(ledger) => ledger.set_completed(completed(row, ledger)),
                Queue::Srq(user) => _ = user.srq.complete(row.withheld),
                Queue::None => {}
            }
            (row.withheld, self.withheld) = (0, row.next_withheld);
        }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        while self.reader.live_backlog == 0 && !self.reader.backlog.is_empty() {
            self.pop_backlog();
        }
        self.settle();
        self.cq.room.report_if_armed();
    }
}

/// Whether the row's oldest CQE in the backlog is stale, which it then counts as gone.
fn take_stale(row: &mut Row) -> bool {
    let is_stale = row.stale > 0;
    row.stale -= u32::from(is_stale);
    is_stale
}

fn is_retired(row: &Row) -> bool {
    row.queue.is_retired().is_some_and(|is_retired| is_retired.load(Relaxed))
}

fn completed(row: &Row, counts: &Counts) -> u16 {
    counts.completed().wrapping_add(row.withheld as u16)
}

/// The CQE that the firmware would write, if it knew the queue and anything were outstanding.
fn flush_cqe(row: &mut Row) -> Option<Cqe> {
    let end = |counts: &Counts| {
        // First, so that a request posted from now on asks for another.
        counts.awaits_flush.swap(false, SeqCst);
        counts.oldest().map(|_| (counts.posted() as u16).into())
    };
    match &row.queue {
        Queue::Send(ledger) => Some(transmute!(RdmaCqeRequester {
            sq_cons: end(ledger)?,
            status: SendStatus::WORK_REQUEST_FLUSHED_ERR,
            ..Default::default()
        })),
        Queue::Receive(ledger) => Some(transmute!(RdmaCqeResponder {
            rq_cons_or_srq_id: end(ledger)?,
            flags: RdmaCqeFlags::default().with_cqe_type(RdmaCqeType::RESPONDER_RQ),
            status: ReceiveStatus::WORK_REQUEST_FLUSHED_ERR,
            ..Default::default()
        })),
        Queue::Srq(_) | Queue::None => None,
    }
}

/// Returns how many requests it got through, and whether that is all of the CQE's.
fn report_sends(
    row: &Row,
    cqe: RdmaCqeRequester,
    output: &mut Output<impl WcSlot>,
    signal_slots: &mut u32,
) -> (u16, bool) {
    let Queue::Send(ledger) = &row.queue else { return (0, true) };
    let (start, end, entries) = (completed(row, ledger), cqe.sq_cons.get(), ledger.items());
    if !ledger.is_outstanding(end, start) {
        return (0, true);
    }
    let last = entries.at(end.wrapping_sub(1));
    if cqe.status == SendStatus::OK && last.summary().has_added_signal() {
        *signal_slots += last.give_up_slot();
        return (0, true);
    }
    let count = end.wrapping_sub(start);
    for done in 0..count {
        // Going on would free unsignalled slots that separate CQEs keep until the next poll.
        if output.is_full() {
            return (done, false);
        }
        // A flush is about every request, and any other error about the last.
        let status = match cqe.status {
            SendStatus::OK => IBV_WC_SUCCESS,
            SendStatus::WORK_REQUEST_FLUSHED_ERR => send_error(cqe.status),
            error if done + 1 == count => send_error(error),
            _ => IBV_WC_SUCCESS,
        };
        let entry = entries.at(start.wrapping_add(done));
        let summary = entry.summary();
        if summary.is_signalled() || status != IBV_WC_SUCCESS {
            output.push(sent(entry, summary, status, row.qp_num));
        }
        *signal_slots += entry.give_up_slot();
    }
    (count, true)
}

fn report_receives(
    row: &Row,
    cqe: RdmaCqeResponder,
    output: &mut Output<impl WcSlot>,
) -> (u16, bool) {
    let Queue::Receive(ledger) = &row.queue else { return (0, true) };
    let start = completed(row, ledger);
    // A flush is about every request up to its count, and any other CQE about the next.
    let is_flush = cqe.status == ReceiveStatus::WORK_REQUEST_FLUSHED_ERR;
    let end = if is_flush { cqe.rq_cons_or_srq_id.get() } else { start.wrapping_add(1) };
    if !ledger.is_outstanding(end, start) {
        return (0, true);
    }
    let count = end.wrapping_sub(start);
    let wr_id = |done: u16| ledger.items().at(start.wrapping_add(done)).load(Relaxed);
    let reported =
        (0..count).take_while(|done| output.push(received(&cqe, wr_id(*done), row.qp_num)));
    let reported = reported.count() as u16;
    (reported, reported == count)
}
