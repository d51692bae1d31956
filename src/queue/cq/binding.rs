//! What control verbs do to a CQ: they attach queues to it, and detach them with their CQEs.

use std::mem;

use super::CompletionQueue;
use super::backlog::Chunk;
use super::slow_poll::{SetAside, SlowPoll};
use super::state::CqState;
use super::table::{Handle, Queue, QueueIndex};
use crate::os::error::Result;
use crate::os::heap::Shared;
use crate::os::lock::Seized;
use crate::os::wait::let_others_in;
use crate::queue::ledger::{Ledger, SendEntry, SrqCounts};

/// The most CQEs that a control verb moves while a poll waits for it: a few microseconds' worth.
const CQES_PER_STEP: u32 = 256;

/// A queue's row in a CQ's table. Dropping it takes the queue's CQEs out of the CQ.
pub struct CqBinding {
    pub cq: Shared<CompletionQueue>,
    index: QueueIndex,
    /// The row is this binding's while it has this handle.
    handle: Handle,
    /// The ring may hold CQEs from before the row was last emptied.
    has_stale_cqes: bool,
    /// See [`Row::replies`](super::table::Row::replies).
    pub replies: Option<Ledger<SendEntry>>,
}

impl CqBinding {
    /// A QP's rows in its two CQs, and its handle. Nothing that a poller sees changes yet.
    pub fn for_qp(
        send_cq: &Shared<CompletionQueue>,
        receive_cq: Option<&Shared<CompletionQueue>>,
    ) -> Result<(Self, Option<Self>)> {
        let reserve = |cq: &Shared<CompletionQueue>| -> Result<_> {
            let index = cq.state.seize().table.take_index()?;
            Ok((Self::new(cq, QueueIndex::Qp(index), Handle::default()), index))
        };
        let (mut send, send_index) = reserve(send_cq)?;
        let (mut receive, receive_index) = receive_cq.map(reserve).transpose()?.unzip();
        send.handle = Handle::new(send_index, receive_index.unwrap_or(0));
        receive.iter_mut().for_each(|receive| receive.handle = send.handle);
        Ok((send, receive))
    }

    /// Lets XRC CQEs in `cq` name an SRQ by `id`. The kernel frees an id before the verb that
    /// destroys its SRQ gets to the CQ, so the row may first have to be taken from that SRQ.
    pub fn for_xrc_srq(
        cq: &Shared<CompletionQueue>,
        id: u16,
        srq: &Shared<SrqCounts>,
    ) -> Result<Self> {
        let mut binding = Self::new(cq, QueueIndex::XrcSrq(id), Handle::new(0, 0));
        let mut state = cq.state.seize();
        state.table.make_xrc_row(id)?;
        binding.has_stale_cqes = close(cq, &mut state, binding.index).is_some();
        state.table.row(binding.index).into_iter().for_each(|row| row.handle = binding.handle);
        drop(state);
        binding.drop_stale_cqes()?;
        binding.attach(0, Queue::Srq(srq.clone()));
        Ok(binding)
    }

    fn new(cq: &Shared<CompletionQueue>, index: QueueIndex, handle: Handle) -> Self {
        Self { cq: cq.clone(), index, handle, has_stale_cqes: false, replies: None }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// From now on CQEs complete `queue`'s requests. Call `drop_stale_cqes` first.
    pub fn attach(&mut self, qp_num: u32, queue: Queue) {
        if let Some(row) = self.cq.state.seize().table.row(self.index) {
            (row.handle, row.qp_num, row.queue) = (self.handle, qp_num, queue);
            (row.replies, row.witness) = (self.replies.clone(), Default::default());
            row.hides_flush = false;
        }
    }

    /// Comes before the NIC flushes the queue for a RESET. The program has not left room for those
    /// CQEs, and will not see them, so they must neither overflow the ring nor use up an arming.
    pub fn expect_hidden_flush(&self) {
        self.cq.shared.with_doorbell(|doorbell| doorbell.arming.expect_hidden_cqes());
        let _ = sweep(&self.cq);
    }

    /// Whether polls drop the queue's flush CQEs. Another thread may poll before `detach`.
    pub fn hide_flush(&self, hides: bool) {
        if let Some(row) = self.cq.state.seize().table.row(self.index) {
            row.hides_flush = hides;
        }
    }

    /// From now on CQEs complete nothing, and those so far give the CQ their slots back.
    pub fn detach(&mut self) {
        self.has_stale_cqes |= close(&self.cq, &mut self.cq.state.seize(), self.index).is_some();
        // Without memory for this, the slots come back as the CQ is polled.
        let _ = sweep(&self.cq);
    }

    /// Must follow the last CQE that the NIC writes for a detached queue: its count starts again,
    /// so an old CQE would complete a new request.
    pub fn drop_stale_cqes(&mut self) -> Result<()> {
        if self.has_stale_cqes {
            sweep(&self.cq)?;
        }
        self.has_stale_cqes = false;
        Ok(())
    }

    /// An XRC SRQ's row may have gone to a new SRQ. A QP's is its own.
    fn owns_row(&self, state: &mut CqState) -> bool {
        let is_own = |id| state.table.xrc_srq(id).is_some_and(|row| row.handle == self.handle);
        match self.index {
            QueueIndex::Qp(_) => true,
            QueueIndex::XrcSrq(id) => is_own(id),
        }
    }
}

impl Drop for CqBinding {
    fn drop(&mut self) {
        let mut state = self.cq.state.seize();
        let closed = self.owns_row(&mut state).then(|| close(&self.cq, &mut state, self.index));
        // An XRC CQE has no generation, so even a stray one must not wait for the id's next SRQ.
        let is_xrc = matches!(self.index, QueueIndex::XrcSrq(_));
        let has_cqes = closed.flatten().is_some_and(|queue| is_xrc || queue.has_outstanding());
        if self.has_stale_cqes || has_cqes {
            drop(state);
            if sweep(&self.cq).is_err() {
                // The row stays, so that polls give the CQ its slots and an SRQ its room.
                return;
            }
            state = self.cq.state.seize();
        }
        if self.owns_row(&mut state) {
            state.table.row(self.index).map(mem::take);
            if let QueueIndex::Qp(index) = self.index {
                state.table.free_index(index);
            }
        }
        release(state);
    }
}

/// Lets go of the CQ, and then frees an empty backlog's memory, which a poll may not do.
fn release(mut state: Seized<CqState>) {
    let unused = state.backlog.is_empty().then(|| mem::take(&mut state.backlog));
    drop(state);
    drop(unused);
}

/// Ends the completions of the queue at `index`, and returns it if there was one.
fn close(cq: &CompletionQueue, state: &mut CqState, index: QueueIndex) -> Option<Queue> {
    let row = state.table.row(index).filter(|row| !matches!(row.queue, Queue::None))?;
    let (queue, dropped) = (mem::take(&mut row.queue), state.backlog.remove_all(&mut row.backlog));
    if let Queue::Srq(srq) | Queue::LeavingSrq(srq) = &queue {
        row.queue = Queue::LeavingSrq(srq.clone());
        srq.complete(dropped);
    }
    // The backlog may be empty now, which the head must say.
    cq.shared.ring.set_head(cq.shared.ring.head(), !state.backlog.is_empty());
    state.report(&cq.shared);
    Some(queue)
}

/// Takes every CQE so far out of the ring, in short steps. Each is moved once, however many queues
/// are destroyed.
fn sweep(cq: &CompletionQueue) -> Result<()> {
    let (mut end, mut chunk) = (None, None);
    loop {
        let mut state = cq.state.seize();
        chunk.take().map(|chunk| state.backlog.add_room(chunk)).transpose()?;
        let end = *end.get_or_insert_with(|| cq.shared.ring.end_of_written());
        let outcome = SlowPoll::new(&cq.shared, &mut state).set_aside(end, CQES_PER_STEP);
        release(state);
        match outcome {
            SetAside::Done => return Ok(()),
            SetAside::Paused => {}
            SetAside::NeedsRoom => chunk = Some(Chunk::new()?),
        }
        let_others_in();
    }
}
