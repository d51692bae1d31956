//! A queue pair: its queues, their rows in its CQs, and its state.

use std::sync::Mutex;

use rdma_core_sys::verbs::*;

use super::batch::Poster;
use super::cq::{CompletionQueue, CqBinding, LookAhead, Queue};
use super::ledger::new_ledger;
use super::receive::{ReceiveSetup, Receiver};
use super::send::{SendSetup, Sender};
use super::shared_receive::SharedReceiveQueue;
use crate::os::error::Result;
use crate::os::heap::{Shared, try_box};
use crate::os::lock::{Lock, LockMode};
use crate::os::mutex::lock;

/// A QP's rows in its CQs. They come first, as the kernel needs the handle to create the QP.
pub struct Bindings {
    send: CqBinding,
    receive: Option<CqBinding>,
}

impl Bindings {
    pub fn new(
        send_cq: &Shared<CompletionQueue>,
        receive_cq: Option<&Shared<CompletionQueue>>,
    ) -> Result<Self> {
        CqBinding::for_qp(send_cq, receive_cq).map(|(send, receive)| Self { send, receive })
    }

    /// What the NIC is to put in the QP's CQEs.
    pub fn handle(&self) -> u64 {
        self.send.handle().0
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
    /// The queues that count their requests: the SQ, and the RQ if there is one.
    counted: [Option<(CqBinding, Queue)>; 2],
    /// An SRQ's CQEs hold no count. So they outlast a RESET, and give the program its buffers back.
    _srq: Option<CqBinding>,
    qp_num: u32,
    state: ibv_qp_state,
}

#[repr(C)]
pub struct QueuePair {
    /// Held while the kernel changes the state, so that we follow its changes in order. It is first
    /// so that it is dropped first: the SQ's CQEs must leave the CQ before its credits go back.
    control: Box<Mutex<Control>>,
    pub send: Lock<Poster>,
    /// `None` for XRC, and with an SRQ.
    pub receive: Option<Lock<Receiver>>,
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
        mut bindings: Bindings,
        qp_num: u32,
        send: SendSetup,
        source: ReceiveSource,
        mode: LockMode,
    ) -> Result<Self> {
        let (ledger, is_extended) = (new_ledger(send.depth)?, send.is_extended);
        let cq = LookAhead::new(&bindings.send.cq, bindings.send.handle());
        let poster = Poster::new(Sender::new(send, ledger.clone(), cq), is_extended)?;
        if let Some(receive) = &mut bindings.receive {
            let has_two_cqs = !std::ptr::eq(&*receive.cq, &*bindings.send.cq);
            receive.replies = has_two_cqs.then(|| ledger.clone());
        }
        let mut counted = [Some((bindings.send, Queue::Send(ledger))), None];
        let (mut receive, mut _srq) = (None, None);
        match (source, bindings.receive) {
            (ReceiveSource::Own(setup), Some(binding)) => {
                let ledger = new_ledger(setup.depth)?;
                receive = Some(Lock::new(Receiver::new(setup, ledger.clone()), mode));
                counted[1] = Some((binding, Queue::Receive(ledger)));
            }
            (ReceiveSource::Srq(srq), Some(binding)) => {
                _srq.insert(binding).attach(qp_num, Queue::Srq(srq.counts.clone()));
            }
            _ => {}
        }
        Ok(Self {
            control: try_box(Mutex::new(Control { counted, _srq, qp_num, state: IBV_QPS_RESET }))?,
            send: Lock::new(poster, if is_extended { mode.extended() } else { mode }),
            receive,
        })
    }

    /// Has `kernel` make a change, and follows. If anything fails, the queues are as they were.
    pub fn modify(&self, change: Modification, kernel: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut control = lock(&self.control);
        // The kernel's RESET is put off, and until then the QP is in the kernel's ERR.
        let is_live = matches!(control.state, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD);
        let flushes = is_live && change.state == Some(IBV_QPS_RESET);
        let flushed = || control.counted.iter().flatten().filter(|_| flushes);
        for (binding, queue) in flushed() {
            if queue.has_outstanding() {
                binding.expect_hidden_flush();
            }
            binding.hide_flush(true);
        }
        kernel().inspect_err(|_| flushed().for_each(|(binding, _)| binding.hide_flush(false)))?;
        if let Some(is_loopback) = change.is_loopback {
            self.send.seize().sender.set_loopback(is_loopback);
        }
        let Some(state) = change.state.filter(|state| *state != control.state) else {
            return Ok(());
        };
        if control.state == IBV_QPS_RESET {
            self.restart_counts(&mut control)?;
        }
        // In ERR, requests are accepted and flushed.
        let takes_sends = matches!(state, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_ERR);
        let mut poster = self.send.seize();
        poster.sender.set_open(takes_sends);
        if state == IBV_QPS_RESET {
            poster.lose_batch();
        }
        drop(poster);
        if let Some(mut receiver) = self.receive.as_ref().map(Lock::seize) {
            receiver.set_open(state != IBV_QPS_RESET);
            // The firmware learns of the responder at RTR, or on the way to ERR.
            if control.state == IBV_QPS_INIT && state != IBV_QPS_RESET {
                receiver.ring_again();
            }
        }
        if state == IBV_QPS_RESET {
            control.counted.iter_mut().flatten().for_each(|(binding, _)| binding.detach());
        }
        control.state = state;
        Ok(())
    }

    /// The firmware may know a QP until it leaves RESET, so only then can its counts start again.
    fn restart_counts(&self, Control { counted, qp_num, .. }: &mut Control) -> Result<()> {
        counted.iter_mut().flatten().try_for_each(|(binding, _)| binding.drop_stale_cqes())?;
        self.send.seize().sender.restart();
        self.receive.iter().for_each(|receiver| receiver.seize().restart());
        for (binding, queue) in counted.iter_mut().flatten() {
            binding.attach(*qp_num, queue.clone());
        }
        Ok(())
    }

    /// For the move from RESET to INIT.
    pub fn restart(&self) -> Result<()> {
        self.follow(Some(IBV_QPS_INIT), None)
    }

    /// For the move out of INIT.
    pub fn announce_receives(&self) -> Result<()> {
        self.follow(Some(IBV_QPS_RTR), None)
    }

    pub fn open_sends(&self) -> Result<()> {
        self.follow(Some(IBV_QPS_RTS), None)
    }

    pub fn set_loopback(&self, is_loopback: bool) -> Result<()> {
        self.follow(None, Some(is_loopback))
    }

    pub fn reset(&self, was_connected: bool, kernel: impl FnOnce() -> Result<()>) -> Result<()> {
        if !was_connected && lock(&self.control).state == IBV_QPS_RTS {
            self.follow(Some(IBV_QPS_ERR), None)?;
        }
        self.modify(Modification { state: Some(IBV_QPS_RESET), is_loopback: None }, kernel)
    }

    fn follow(&self, state: Option<ibv_qp_state>, is_loopback: Option<bool>) -> Result<()> {
        self.modify(Modification { state, is_loopback }, || Ok(()))
    }

    /// Whether its SQ holds a send that no poll has shown to be finished.
    pub fn has_outstanding_sends(&self) -> bool {
        lock(&self.control).counted[0].as_ref().is_some_and(|(_, queue)| queue.has_outstanding())
    }

    /// Whether its own RQ holds a receive that has not been polled.
    pub fn has_outstanding_receives(&self) -> bool {
        lock(&self.control).counted[1].as_ref().is_some_and(|(_, queue)| queue.has_outstanding())
    }
}
