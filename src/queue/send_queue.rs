//! A send queue's lock, and how control verbs get past it.
//!
//! A batch holds the lock for as long as the program likes, so a control verb cannot wait for it.
//! It leaves orders, which the next poster carries out.

use qedr_hsi::RdmaPwmVal16Data;

use super::batch::Batch;
use super::ledger::{Ledger, QueueState, SendEntry};
use super::send::Sender;
use crate::error::Refusal;
use crate::hw::cpu::atomic::AtomicBool;
use crate::hw::cpu::atomic::Ordering::{Relaxed, SeqCst};
use crate::hw::doorbell::RecordEraser;
use crate::hw::lock::{Guard, Lock, Users};

/// What the lock guards.
#[repr(C)]
pub struct Poster {
    pub sender: Sender,
    /// Only an extended QP has one. It is large, and would spread every QP over more pages.
    pub batch: Option<Box<Batch>>,
}

impl Poster {
    #[inline(always)]
    pub fn batch(&mut self) -> Option<(&mut Batch, &mut Sender)> {
        Some((self.batch.as_mut()?, &mut self.sender))
    }
}

pub(super) struct Orders {
    pub state: QueueState,
    pub is_loopback: bool,
    must_restart: bool,
    /// The ledger to restart with. Afterwards it is the old one, which a poster may not free.
    ledger: Option<Ledger<SendEntry>>,
    record: RecordEraser<RdmaPwmVal16Data>,
}

#[repr(C)]
pub struct SendQueue {
    has_orders: AtomicBool,
    pub poster: Lock<Poster>,
    orders: Lock<Orders>,
}

impl SendQueue {
    pub(super) fn new(sender: Sender, batch: Option<Box<Batch>>, users: Users) -> Self {
        let (state, record) = (QueueState::Closed, sender.record_eraser());
        let orders =
            Orders { state, is_loopback: false, must_restart: false, ledger: None, record };
        Self {
            has_orders: AtomicBool::new(false),
            poster: Lock::new(Poster { sender, batch }, users),
            orders: Lock::new(orders, Users::any_thread()),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, Poster>, Refusal> {
        let mut poster = self.poster.lock_unless_mine().ok_or(Refusal::InsideBatch)?;
        self.catch_up(&mut poster);
        Ok(poster)
    }

    /// The same, if it needs no wait and no orders have come.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, Poster>> {
        self.poster.try_lock().filter(|_| !self.has_orders())
    }

    #[inline(always)]
    pub fn has_orders(&self) -> bool {
        self.has_orders.load(Relaxed)
    }

    #[inline(always)]
    pub fn catch_up(&self, poster: &mut Poster) {
        if self.has_orders() {
            self.obey(poster);
        }
    }

    #[cold]
    #[inline(never)]
    fn obey(&self, poster: &mut Poster) {
        let mut orders = self.orders.lock();
        self.has_orders.store(false, Relaxed);
        if std::mem::take(&mut orders.must_restart)
            && let Some(ledger) = &mut orders.ledger
        {
            poster.sender.restart(ledger);
            poster.batch.iter_mut().for_each(|batch| batch.lose_requests());
        }
        poster.sender.enter(orders.state, orders.is_loopback);
    }

    pub(super) fn order(&self, change: impl FnOnce(&mut Orders)) {
        let mut orders = self.orders.lock();
        change(&mut orders);
        self.has_orders.store(true, SeqCst);
    }

    /// Closes the queue and empties it, at once unless a batch is open.
    pub(super) fn reset(&self, ledger: Ledger<SendEntry>) {
        self.order(|orders| {
            (orders.state, orders.must_restart) = (QueueState::Closed, true);
            orders.ledger = Some(ledger);
            // The kernel may ring it at any time.
            orders.record.erase();
        });
        if let Some(mut poster) = self.poster.lock_unless_parked() {
            self.obey(&mut poster);
            self.orders.lock().ledger = None;
        }
    }
}
