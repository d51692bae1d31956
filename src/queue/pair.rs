//! A queue pair: its queues, their places in its CQs, and its state.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use rdma_core_sys::verbs::*;

use super::batch::Batch;
use super::cq::{CompletionQueue, Handle, Membership, Queue};
use super::ledger::{Ledger, QueueState, ReceiveEntry, SrqUser, new_ledger};
use super::receive::{ReceiveSetup, Receiver};
use super::send::{SendSetup, Sender};
use super::send_queue::SendQueue;
use super::shared_receive::SharedReceiveQueue;
use crate::error::Result;
use crate::hw::heap::{Shared, try_box};
use crate::hw::lock::{Lock, Users};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A QP's places in its CQs. They come first, as the kernel needs the handle to create the QP.
pub struct Places {
    handle: Handle,
    send: Membership,
    receive: Option<Membership>,
}

impl Places {
    pub fn new(
        send_cq: &Shared<CompletionQueue>,
        receive_cq: Option<&Shared<CompletionQueue>>,
    ) -> Result<Self> {
        // Never 0, so that a zeroed CQE names no QP.
        let generation = GENERATION.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
        let send = Membership::new(send_cq, None)?;
        let receive = receive_cq.map(|cq| Membership::new(cq, None)).transpose()?;
        let receive_index = receive.as_ref().map_or(0, Membership::index);
        Ok(Self { handle: Handle::new(generation, send.index(), receive_index), send, receive })
    }

    /// What the NIC is to put in the QP's CQEs.
    pub fn handle(&self) -> u64 {
        self.handle.0
    }
}

/// Where a QP's receives come from.
pub enum ReceiveSource<'a> {
    Own(ReceiveSetup),
    Srq(&'a SharedReceiveQueue),
    /// It is an XRC sender.
    None,
}

/// What only control verbs use.
struct Control {
    places: Places,
    qp_num: u32,
    send_depth: u16,
    receive_depth: Option<u16>,
    receive_ledger: Option<Ledger<ReceiveEntry>>,
    state: ibv_qp_state,
    /// The firmware learns of a QP's responder at RTR, or on the way to ERR.
    has_responder: bool,
}

#[repr(C)]
pub struct QueuePair {
    pub send: SendQueue,
    /// `None` for XRC, and with an SRQ.
    pub receive: Option<Lock<Receiver>>,
    /// Held while the kernel changes the state, so that we follow its changes in order.
    control: Mutex<Control>,
}

/// What `ibv_modify_qp` changes that the queues must follow.
#[derive(Clone, Copy, Default)]
pub struct Modification {
    pub state: Option<ibv_qp_state>,
    pub is_loopback: Option<bool>,
}

impl QueuePair {
    /// The QP starts in RESET.
    pub fn new(
        mut places: Places,
        qp_num: u32,
        send: SendSetup,
        source: ReceiveSource,
        users: Users,
    ) -> Result<Self> {
        let (send_depth, send_ledger) = (send.depth, new_ledger(send.depth)?);
        let batch = send.is_extended.then(|| try_box(Batch::default())).transpose()?;
        let (mut receive, mut receive_depth, mut receive_ledger) = (None, None, None);
        if let Some(membership) = &mut places.receive {
            let queue = match source {
                ReceiveSource::Own(setup) => {
                    let ledger = new_ledger(*receive_depth.insert(setup.depth))?;
                    let home = (membership.cq.clone(), membership.place);
                    receive = Some(Lock::new(Receiver::new(setup, ledger.clone(), home), users));
                    receive_ledger = Some(ledger.clone());
                    Queue::Receive(ledger)
                }
                ReceiveSource::Srq(srq) => Queue::Srq(SrqUser::of(&srq.counts)?),
                ReceiveSource::None => Queue::None,
            };
            membership.set_queue(places.handle, qp_num, queue);
        }
        places.send.set_queue(places.handle, qp_num, Queue::Send(send_ledger.clone()));
        let sender = Sender::new(send, send_ledger, (places.send.cq.clone(), places.send.place));
        let control = Control {
            places,
            qp_num,
            send_depth,
            receive_depth,
            receive_ledger,
            state: IBV_QPS_RESET,
            has_responder: false,
        };
        Ok(Self {
            send: SendQueue::new(sender, batch, users),
            receive,
            control: Mutex::new(control),
        })
    }

    /// Has `kernel` make a change, given the state before it, and follows. If anything fails,
    /// nothing has changed.
    pub fn modify(
        &self,
        change: Modification,
        kernel: impl FnOnce(ibv_qp_state) -> Result<()>,
    ) -> Result<()> {
        // No holder leaves it half changed, so poison means nothing.
        let mut control = self.control.lock().unwrap_or_else(PoisonError::into_inner);
        match change.state.filter(|state| *state != control.state) {
            Some(IBV_QPS_RESET) => self.reset(&mut control, kernel)?,
            state => {
                kernel(control.state)?;
                state.inspect(|state| self.enter(&mut control, *state));
            }
        }
        if let Some(is_loopback) = change.is_loopback {
            self.send.order(|orders| orders.is_loopback = is_loopback);
        }
        Ok(())
    }

    fn enter(&self, control: &mut Control, state: ibv_qp_state) {
        let was_receiving = control.has_responder;
        control.state = state;
        control.has_responder |= state != IBV_QPS_INIT;
        if let Some(receive) = self.receive.as_ref().filter(|_| !was_receiving) {
            let mut receiver = receive.lock();
            receiver.enter(QueueState::Open);
            if matches!(state, IBV_QPS_RTR | IBV_QPS_ERR) {
                receiver.ring_again();
            }
        }
        self.send.order(|orders| {
            orders.state = match state {
                // In ERR, requests are accepted and flushed.
                IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_ERR => QueueState::Open,
                _ => QueueState::Closed,
            }
        });
    }

    /// Whether its own RQ holds a receive that has not been polled.
    pub fn has_outstanding_receives(&self) -> bool {
        let control = self.control.lock().unwrap_or_else(PoisonError::into_inner);
        control.receive_ledger.as_ref().is_some_and(|ledger| ledger.oldest().is_some())
    }

    /// The NIC counts from zero again, so older CQEs would complete the wrong requests. Those of an
    /// SRQ hold no count, and stay: they give the program its buffers back.
    fn reset(
        &self,
        control: &mut Control,
        kernel: impl FnOnce(ibv_qp_state) -> Result<()>,
    ) -> Result<()> {
        let Places { handle, send, receive } = &mut control.places;
        let send_ledger = new_ledger(control.send_depth)?;
        let receive_ledger = control.receive_depth.map(new_ledger).transpose()?;
        [&*send].into_iter().chain(&*receive).try_for_each(Membership::prepare_to_change)?;
        kernel(control.state)?;

        (control.state, control.has_responder) = (IBV_QPS_RESET, false);
        self.send.reset(send_ledger.clone());
        send.set_queue(*handle, control.qp_num, Queue::Send(send_ledger));
        if let (Some(queue), Some(membership), Some(ledger)) =
            (&self.receive, receive, receive_ledger)
        {
            let mut receiver = queue.lock();
            receiver.enter(QueueState::Closed);
            receiver.restart(ledger.clone());
            control.receive_ledger = Some(ledger.clone());
            drop(receiver);
            membership.set_queue(*handle, control.qp_num, Queue::Receive(ledger));
        }
        Ok(())
    }
}
