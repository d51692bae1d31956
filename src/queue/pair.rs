//! A queue pair: its queues, their places in its CQs, and its state.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rdma_core_sys::verbs::*;

use super::completion::CompletionQueue;
use super::decode::{Handle, Source, SrqUser};
use super::ledger::SharedLedger;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::shared_receive::SharedReceiveQueue;
use crate::error::Result;

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A QP's places in its CQs. They come first, as the kernel needs the handle to create the QP.
pub struct Binding {
    handle: Handle,
    send_cq: Arc<CompletionQueue>,
    receive_cq: Option<Arc<CompletionQueue>>,
    srq: Option<Arc<SharedLedger>>,
}

impl Binding {
    pub fn new(
        send_cq: &Arc<CompletionQueue>,
        receive_cq: Option<&Arc<CompletionQueue>>,
        srq: Option<&SharedReceiveQueue>,
    ) -> Result<Self> {
        // Never 0, so that a zeroed CQE names no QP.
        let generation = GENERATION.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
        let send_index = send_cq.handles.tables().send.reserve()?;
        let mut binding = Self {
            handle: Handle::new(generation, send_index, 0),
            send_cq: send_cq.clone(),
            receive_cq: None,
            srq: srq.map(|srq| srq.ledger.clone()),
        };
        if let Some(cq) = receive_cq {
            let queues = cq.handles.tables();
            let index =
                if srq.is_some() { queues.shared.reserve() } else { queues.receive.reserve() };
            binding.handle = Handle::new(generation, send_index, index?);
            binding.receive_cq = Some(cq.clone());
        }
        Ok(binding)
    }

    /// What the NIC is to put in the QP's CQEs.
    pub fn handle(&self) -> u64 {
        self.handle.0
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let handle = self.handle;
        {
            let mut lookup = self.send_cq.handles.lock();
            self.send_cq.purge(&lookup, |source| source == Source::Send(handle));
            lookup.remove(|queues| &queues.send, handle.send_index());
        }
        if let Some(cq) = &self.receive_cq {
            let mut lookup = cq.handles.lock();
            if self.srq.is_some() {
                cq.purge(&lookup, |source| source == Source::Shared(handle));
                lookup.remove(|queues| &queues.shared, handle.receive_index());
            } else {
                cq.purge(&lookup, |source| source == Source::Receive(handle));
                lookup.remove(|queues| &queues.receive, handle.receive_index());
            }
        }
    }
}

pub struct QueuePair {
    pub send: SendQueue,
    /// `None` for XRC, and with an SRQ.
    pub receive: Option<ReceiveQueue>,
    binding: Binding,
}

impl QueuePair {
    /// The QP starts in RESET.
    pub fn new(binding: Binding, send: SendQueue, receive: Option<ReceiveQueue>) -> Result<Self> {
        let handle = binding.handle;
        let senders = &binding.send_cq.handles.tables().send;
        senders.publish(handle.send_index(), handle.0, send.ledger.clone())?;
        if let Some(cq) = &binding.receive_cq {
            let (queues, index) = (cq.handles.tables(), handle.receive_index());
            if let Some(srq) = &binding.srq {
                let user = SrqUser { qp_num: send.ledger.qp_num, srq: srq.clone() };
                queues.shared.publish(index, handle.0, Arc::new(user))?;
            } else if let Some(receive) = &receive {
                queues.receive.publish(index, handle.0, receive.ledger.clone())?;
            }
        }
        Ok(Self { send, receive, binding })
    }

    /// Follows the kernel into `state`.
    pub fn enter(&self, state: ibv_qp_state) {
        // In ERR, requests are accepted and flushed.
        self.send.set_open(matches!(state, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_ERR));
        if let Some(receive) = &self.receive {
            receive.set_open(state != IBV_QPS_RESET);
            if state == IBV_QPS_RTR {
                receive.ring_again();
            }
        }
        if state == IBV_QPS_RESET {
            self.rewind();
        }
    }

    /// The NIC counts from zero again, so older CQEs would complete the wrong requests. Those of an
    /// SRQ hold no count, and stay: they give the program its buffers back.
    ///
    /// No queue's lock is held here, as a program may post while it polls, and poll while it posts.
    fn rewind(&self) {
        let Binding { handle, send_cq, receive_cq, .. } = &self.binding;
        {
            let lookup = send_cq.handles.lock();
            send_cq.purge(&lookup, |source| source == Source::Send(*handle));
            self.send.rewind();
        }
        if let (Some(cq), Some(receive)) = (receive_cq, &self.receive) {
            let lookup = cq.handles.lock();
            cq.purge(&lookup, |source| source == Source::Receive(*handle));
            receive.rewind();
        }
    }
}
