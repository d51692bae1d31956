//! How a queue joins a CQ, and how it leaves.
//!
//! Leaving is the hard part. When a QP is destroyed or reset, its CQEs may still be in the ring.
//! The program counts on their slots being free, and will not poll for them. Worse, a QP that is
//! reset counts from 0 again, so an old CQE would complete a new request.
//!
//! We must not write to the ring, and can consume it only from its head. So we *sweep* it: every CQE
//! so far is consumed, and those that a poll may still want go to the CQ's backlog.

use std::mem;

use qedr_hsi::*;
use zerocopy::transmute;

use super::cq::{
    Chunk, CompletionQueue, Completions, CqState, Decoded, Flush, Handle, Publish, Queue, Row,
};
use super::ledger::SrqLedger;
use crate::hw::cq_ring::{Cqe, Position};
use crate::os::error::Result;
use crate::os::heap::Shared;
use crate::os::lock::{Patience, Seized};
use crate::os::wait::let_others_in;

/// The most CQEs that a sweep moves while a poll waits for it: a few microseconds' worth.
const CQES_PER_STEP: u32 = 256;

/// A queue's row in a CQ's table.
///
/// Dropping it frees the row if that is empty. A row that could not be emptied stays until the CQ
/// is destroyed, so that polls still give the CQ its slots and an SRQ its room.
pub struct CqBinding {
    pub cq: Shared<CompletionQueue>,
    pub row: u16,
}

impl CqBinding {
    /// Takes an empty row. Nothing that a poller sees changes yet.
    pub fn new(cq: &Shared<CompletionQueue>) -> Result<Self> {
        let row = cq.state.seize(Patience::Long)?.table.take_row()?;
        Ok(Self { cq: cq.clone(), row })
    }

    /// Lets XRC CQEs in `cq` name an SRQ by `id`.
    pub fn for_xrc_srq(
        cq: &Shared<CompletionQueue>,
        id: u16,
        srq: &Shared<SrqLedger>,
    ) -> Result<Self> {
        let binding = Self::new(cq)?;
        // The kernel frees an id before the verb that destroys its SRQ gets to the CQ. So the id may
        // still be the old SRQ's here, and the ring may still have that SRQ's CQEs.
        let mut state = cq.state.seize(Patience::Long)?;
        if let Some(old_row) = state.table.xrc_row(id) {
            close(cq, &mut state, old_row);
            drop(state);
            sweep(cq, Patience::Long)?;
            state = cq.state.seize(Patience::Long)?;
        }
        state.table.set_xrc_row(id, binding.row)?;
        drop(state);
        binding.add_queue(Handle::of_xrc_srq(id), 0, binding.share_of(srq))?;
        Ok(binding)
    }

    pub fn share_of(&self, srq: &Shared<SrqLedger>) -> Queue {
        let is_first_cq = srq.is_first_cq(self.cq.serial);
        Queue::Srq { ledger: srq.clone(), is_first_cq }
    }

    /// From now on, CQEs with this handle complete `queue`'s requests. The row must be empty.
    pub fn add_queue(&self, handle: Handle, qp_num: u32, queue: Queue) -> Result<()> {
        self.change_row(Patience::Long, |row| *row = Row::new(handle, qp_num, queue))
    }

    /// From now on the queue's CQEs complete nothing, and those so far give their slots back.
    ///
    /// The NIC must have written the queue's last CQE.
    pub fn remove_queue(&self) -> Result<()> {
        self.empty_row(Patience::Limited, false)
    }

    /// The same, for a row whose next queue will have the same handle.
    pub fn clear(&self) -> Result<()> {
        self.empty_row(Patience::Long, true)
    }

    fn empty_row(&self, patience: Patience, is_handle_reused: bool) -> Result<()> {
        let mut state = self.cq.state.seize(patience)?;
        let Some(row) = state.table.row(self.row) else { return Ok(()) };
        let may_have_cqes = match &row.queue {
            Queue::None => false,
            Queue::Gone => true,
            // If a later queue could get the handle, even a stray CQE must not wait for it.
            queue => is_handle_reused || row.handle.is_of_xrc_srq() || queue.has_outstanding(),
        };
        close(&self.cq, &mut state, self.row);
        if may_have_cqes {
            drop(state);
            sweep(&self.cq, patience)?;
            state = self.cq.state.seize(patience)?;
        }
        state.table.row(self.row).map(mem::take);
        release(state);
        Ok(())
    }

    /// As [`remove_queue`](Self::remove_queue), for a queue that the NIC may still write CQEs for.
    pub fn hide_queue(&self) -> Result<()> {
        close(&self.cq, &mut *self.cq.state.seize(Patience::Long)?, self.row);
        sweep(&self.cq, Patience::Long)
    }

    /// Comes before the NIC flushes the queue for a RESET, which the program must not see.
    ///
    /// The program has left no room for that CQE either. So if the queue `has_outstanding` requests,
    /// we make room, and warn the arming.
    pub fn hide_flush(&self, has_outstanding: bool) -> Result<()> {
        self.change_row(Patience::Long, |row| row.flush = Flush::Hidden)?;
        if has_outstanding {
            self.expect_hidden_cqes(Patience::Long)?;
            sweep(&self.cq, Patience::Long)?;
        }
        Ok(())
    }

    /// Undoes [`hide_flush`](Self::hide_flush), when the kernel has refused the RESET. If a poll
    /// met a flush meanwhile, the QP had failed by itself, and the program is owed that flush.
    ///
    /// The next poll gets it. The NIC has had its event for that CQE, and raises no other.
    pub fn show_flush(&self) -> Result<()> {
        let mut room = None;
        loop {
            let mut guard = self.cq.state.seize(Patience::Long)?;
            let CqState { table, backlog, .. } = &mut *guard;
            let Some(row) = table.row(self.row) else { return Ok(()) };
            let Flush::Withheld(end) = row.flush else {
                row.flush = Flush::Shown;
                return Ok(());
            };
            room.take().map(|room| backlog.add_room(room)).transpose()?;
            if backlog.push_back(flush_cqe(row, end), &mut row.backlog).is_some() {
                row.flush = Flush::Shown;
                self.cq.report(&mut guard, self.cq.ring.head());
                return Ok(());
            }
            drop(guard);
            room = Some(Chunk::new()?);
        }
    }

    /// Says that an event which the program has yet to read may be for a CQE that it never sees.
    pub fn expect_hidden_cqes(&self, patience: Patience) -> Result<()> {
        self.cq.expect_hidden_cqes(&mut *self.cq.state.seize(patience)?);
        Ok(())
    }

    fn change_row(&self, patience: Patience, change: impl FnOnce(&mut Row)) -> Result<()> {
        self.cq.state.seize(patience)?.table.row(self.row).map(change);
        Ok(())
    }
}

impl Drop for CqBinding {
    fn drop(&mut self) {
        if let Ok(mut state) = self.cq.state.seize(Patience::Limited)
            && let Some(Row { queue: Queue::None, .. }) = state.table.row(self.row)
        {
            state.table.free_row(self.row);
        }
    }
}

/// Ends the completions of one row's queue, and drops its CQEs from the backlog.
fn close(cq: &CompletionQueue, state: &mut CqState, number: u16) {
    let Some(row) = state.table.row(number) else { return };
    let dropped = state.backlog.remove_all(&mut row.backlog);
    match &row.queue {
        Queue::None | Queue::Gone | Queue::LeavingSrq(_) => {}
        Queue::Send(_) | Queue::Receive(_) => row.queue = Queue::Gone,
        Queue::Srq { ledger, is_first_cq } => {
            ledger.free_up_to(dropped, *is_first_cq);
            row.queue = Queue::LeavingSrq(ledger.clone());
        }
    }
    // The backlog may be empty now, which the head must say.
    cq.report(state, cq.ring.head());
}

/// Takes every CQE so far out of the ring, in short steps. Each is moved only once, however many
/// queues are destroyed.
fn sweep(cq: &CompletionQueue, patience: Patience) -> Result<()> {
    let (mut end, mut room) = (None, None);
    loop {
        let mut state = cq.state.seize(patience)?;
        room.take().map(|room| state.backlog.add_room(room)).transpose()?;
        let mut head = cq.ring.head();
        let end = *end.get_or_insert_with(|| cq.ring.end_of_written(head));
        let step = sweep_step(cq, &mut state, &mut head, end);
        cq.report(&mut state, head);
        release(state);
        match step {
            Step::Done => return Ok(()),
            Step::Paused => {}
            Step::BacklogIsFull => room = Some(Chunk::new()?),
        }
        let_others_in();
    }
}

/// Why a step of a sweep ended.
enum Step {
    Done,
    Paused,
    BacklogIsFull,
}

/// Moves `head` towards `end`. Polls may have taken it past that since the last step.
fn sweep_step(
    cq: &CompletionQueue,
    state: &mut CqState,
    head: &mut Position,
    end: Position,
) -> Step {
    let CqState { table, backlog, .. } = state;
    for _ in 0..CQES_PER_STEP {
        let is_before_end = *head != end && end.is_at_or_after(*head);
        let Some(slot) = cq.ring.reader(*head).peek().filter(|_| is_before_end) else {
            return Step::Done;
        };
        let cqe = slot.cqe();
        let is_wanted = table.find(cqe).is_some_and(|row| row.queue.is_attached());
        // A wanted queue's CQEs must be decoded in order, and the backlog may have earlier ones.
        let is_used_up = (!is_wanted || backlog.is_empty())
            && table.decode(cqe, Publish::AfterDoorbell, &mut Completions::new(&mut []))
                == Decoded::UsedUp;
        if !is_used_up
            && let Some(row) = table.find(cqe)
            && backlog.push_back(cqe, &mut row.backlog).is_none()
        {
            return Step::BacklogIsFull;
        }
        *head = cq.ring.advance(*head, 1);
    }
    Step::Paused
}

/// Lets go of the CQ, and then frees an empty backlog's memory, which a poll must not do.
fn release(mut state: Seized<CqState>) {
    let unused = state.backlog.is_empty().then(|| mem::take(&mut state.backlog));
    drop(state);
    drop(unused);
}

/// The CQE that flushes the requests before `end`.
fn flush_cqe(row: &Row, end: u16) -> Cqe {
    let (qp_handle, end) = (row.handle.0.into(), end.into());
    let flags = |cqe_type| RdmaCqeFlags::default().with_cqe_type(cqe_type);
    Cqe(match row.queue {
        Queue::Send(_) => transmute!(RdmaCqeRequester {
            qp_handle,
            sq_cons: end,
            flags: flags(RdmaCqeType::REQUESTER),
            status: RdmaCqeRequesterStatusEnum::WORK_REQUEST_FLUSHED_ERR,
            ..Default::default()
        }),
        _ => transmute!(RdmaCqeResponder {
            qp_handle,
            rq_cons_or_srq_id: end,
            flags: flags(RdmaCqeType::RESPONDER_RQ),
            status: RdmaCqeResponderStatusEnum::WORK_REQUEST_FLUSHED_ERR,
            ..Default::default()
        }),
    })
}
