//! A queue pair (QP): one end of a connection. It is an SQ and an RQ, each with a row in a CQ.
//!
//! `ibv_modify_qp` takes a QP through its states, and the queues must follow:
//!
//! | The QP goes | Its queues |
//! |---|---|
//! | From RESET to INIT | [`restart`](QueuePair::restart), and take receives |
//! | To RTR, ready to receive | [`announce_receives`](QueuePair::announce_receives) |
//! | To RTS, ready to send | [`open_sends`](QueuePair::open_sends) |
//! | To ERR | Take sends and receives, which the NIC flushes |
//! | To RESET | [`reset`](QueuePair::reset), and take nothing |
//!
//! The caller keeps the state, and makes one change at a time.

use super::cq::{CompletionQueue, Handle, Queue};
use super::idle::IdleWatch;
use super::ledger::Ledger;
use super::receive::{ReceiveQueue, ReceiveSetup};
use super::send::{SendQueue, SendSetup};
use super::shared_receive::SharedReceiveQueue;
use super::teardown::CqBinding;
use crate::os::cpu::atomic::AtomicU32;
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::error::Result;
use crate::os::heap::Shared;
use crate::os::lock::Patience::{Endless, Limited};
use crate::os::lock::{Lock, LockMode};

/// A QP's rows in its CQs. They come first, as the kernel needs the handle to create the QP.
pub struct Bindings {
    send: CqBinding,
    receive: Option<CqBinding>,
    handle: Handle,
}

impl Bindings {
    pub fn new(
        send_cq: &Shared<CompletionQueue>,
        receive_cq: Option<&Shared<CompletionQueue>>,
    ) -> Result<Self> {
        let (send, receive) =
            (CqBinding::new(send_cq)?, receive_cq.map(CqBinding::new).transpose()?);
        let handle = Handle::new(send.row, receive.as_ref().map_or(0, |receive| receive.row));
        Ok(Self { send, receive, handle })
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

#[repr(C)]
pub struct QueuePair {
    /// How often it has been reset. An open batch learns from this that its connection is gone.
    resets: AtomicU32,
    pub send: Lock<SendQueue>,
    /// `None` for XRC, and with an SRQ.
    pub receive: Option<Lock<ReceiveQueue>>,
    bindings: Bindings,
    /// The SQ and the RQ, as their CQs' tables are to have them.
    sends: Queue,
    receives: Option<Queue>,
    qp_num: u32,
}

impl QueuePair {
    /// The QP starts in RESET.
    pub fn new(
        bindings: Bindings,
        qp_num: u32,
        send: SendSetup,
        source: ReceiveSource,
        mode: LockMode,
    ) -> Result<Self> {
        let send_mode = if send.is_extended { mode.extended() } else { mode };
        let (ledger, idle) =
            (Ledger::with_depth(send.depth)?, IdleWatch::new(&bindings.send.cq, bindings.handle));
        let sends = Queue::Send(ledger.clone());
        let send = Lock::new(SendQueue::new(send, ledger, idle), send_mode);
        let (mut receive, mut receives) = (None, None);
        match (source, &bindings.receive) {
            (ReceiveSource::Own(setup), Some(_)) => {
                let ledger = Ledger::with_depth(setup.depth)?;
                receives = Some(Queue::Receive(ledger.clone()));
                receive = Some(Lock::new(ReceiveQueue::new(setup, ledger), mode));
            }
            // An SRQ's CQEs have no index. So they outlast a RESET, and still give the program its
            // buffers back.
            (ReceiveSource::Srq(srq), Some(binding)) => {
                binding.add_queue(bindings.handle, qp_num, binding.share_of(&srq.ledger))?;
            }
            _ => {}
        }
        Ok(Self { resets: AtomicU32::new(0), send, receive, bindings, sends, receives, qp_num })
    }

    /// The SQ, and the RQ if it has one of its own.
    fn own_queues(&self) -> impl Iterator<Item = (&CqBinding, &Queue)> {
        let receives = self.bindings.receive.as_ref().zip(self.receives.as_ref());
        [(&self.bindings.send, &self.sends)].into_iter().chain(receives)
    }

    /// Follows the move from RESET to INIT. If it fails, the queues are still those of a QP in RESET.
    ///
    /// A QP that the program has reset may still exist in the firmware until this move. So its
    /// indices start again only now.
    pub fn restart(&self) -> Result<()> {
        self.own_queues().try_for_each(|(binding, _)| binding.clear())?;
        self.send.seize(Endless)?.restart();
        if let Some(receive) = &self.receive {
            receive.seize(Endless)?.restart();
        }
        for (binding, queue) in self.own_queues() {
            binding.add_queue(self.bindings.handle, self.qp_num, queue.clone())?;
        }
        self.set_receives_open(true)
    }

    /// Follows a move out of INIT. The firmware learns of the RQ only now, so it has missed the
    /// doorbells of the receives so far (`qedr_update_qp_state`).
    pub fn announce_receives(&self) -> Result<()> {
        if let Some(receive) = &self.receive {
            receive.seize(Endless)?.ring_again();
        }
        Ok(())
    }

    /// Says whether the peer is on the QP's own port.
    pub fn set_loopback(&self, is_loopback: bool) -> Result<()> {
        self.send.seize(Endless)?.bursts.set_loopback(is_loopback);
        Ok(())
    }

    /// Follows the move to RTS, or to ERR from an earlier state.
    pub fn open_sends(&self) -> Result<()> {
        self.send.seize(Endless)?.set_open(true);
        Ok(())
    }

    /// Has `tell_kernel` reset the QP, and follows. If that fails, the queues are as they were.
    ///
    /// For a QP that `was_connected`, the kernel is really told ERR, to keep the QP's number. So the
    /// NIC flushes its queues, which a RESET must not show.
    ///
    /// The other steps fail only for want of memory, or at a stuck lock. The reset then goes on
    /// without them, and [`restart`](Self::restart) makes up for them.
    pub fn reset(
        &self,
        was_connected: bool,
        tell_kernel: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let flushed = || self.own_queues().filter(|_| was_connected);
        flushed().for_each(|(binding, queue)| _ = binding.hide_flush(queue.has_outstanding()));
        tell_kernel()
            .inspect_err(|_| flushed().for_each(|(binding, _)| _ = binding.show_flush()))?;

        if let Ok(mut send) = self.send.seize(Endless) {
            send.set_open(false);
            self.resets.store(self.resets().wrapping_add(1), Relaxed);
        }
        let _ = self.set_receives_open(false);
        self.own_queues().for_each(|(binding, _)| _ = binding.hide_queue());
        Ok(())
    }

    fn set_receives_open(&self, is_open: bool) -> Result<()> {
        if let Some(receive) = &self.receive {
            receive.seize(Endless)?.set_open(is_open);
        }
        Ok(())
    }

    /// It changes only while the SQ's lock is seized.
    #[inline(always)]
    pub fn resets(&self) -> u32 {
        self.resets.load(Relaxed)
    }

    /// Follows the kernel's destroy, after which the NIC writes no more CQEs for the QP.
    ///
    /// A step fails only for want of memory, or if the CQ's lock is stuck. The queue's CQEs then stay
    /// until they are polled, as on the stock provider.
    pub fn destroy(mut self) {
        let Bindings { send, receive, .. } = &self.bindings;
        // 1. Take the receives' CQEs out of their CQ, and the sends' out of theirs.
        receive.iter().for_each(|receive| _ = receive.remove_queue());
        let has_left = send.remove_queue().is_ok();

        // 2. Give the CQ back its slots for added signals, now that none of them is in use.
        let allowance = self.send.get_mut().idle.allowance;
        if allowance > 0 && has_left {
            let _ = send.expect_hidden_cqes(Limited);
            send.cq.credits.give_back(allowance);
        }

        // 3. Free the rows, the rings and the ledgers.
        drop(self);
    }

    /// Whether the SQ holds a send that no polled CQE has freed.
    pub fn has_outstanding_sends(&self) -> bool {
        self.sends.has_outstanding()
    }

    /// Whether its own RQ holds a receive that has not been polled.
    pub fn has_outstanding_receives(&self) -> bool {
        self.receives.as_ref().is_some_and(Queue::has_outstanding)
    }
}
