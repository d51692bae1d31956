//! A QP's own receive queue.

use qedr_hsi::*;
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::cq::{self, CompletionQueue, Place};
use super::ledger::{Ledger, QueueState, ReceiveEntry, admit};
use super::request::refuse;
use crate::error::Refusal;
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::doorbell::{Doorbell, Register};
use crate::hw::heap::{Items, Shared};
use crate::hw::ring::{Element, Ring, RingWriter};

/// The largest key that an RQ element holds. No region has it, as keys end in a zero byte.
const WIDEST_KEY: u32 = RdmaRqSgeFlags::from_bits(u32::MAX).l_key();

/// An RQ or an SRQ, under its lock.
pub trait Receives {
    /// Dropping the result leaves its receives staged.
    fn staging(&mut self) -> impl StageReceive;
    /// Tells the NIC of all that are staged.
    fn post_staged(&mut self);
}

pub trait StageReceive {
    /// Writes one receive to the ring, or changes nothing.
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal>;
}

pub struct ReceiveSetup {
    /// With room for `depth` receives of [`MAX_SGES`].
    pub ring: Ring,
    pub depth: u16,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    /// iWARP's second doorbell.
    pub second_doorbell: Option<Register<RdmaPwmVal16Data>>,
    pub stock_doorbells: bool,
}

#[repr(C)]
pub struct Receiver {
    ledger: Ledger<ReceiveEntry>,
    /// With those that are staged.
    count: u64,
    admits: u16,
    icid: Le16,
    /// The queue is open, and one store to one doorbell announces any list.
    is_simple: bool,
    stock_doorbells: bool,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    ring: Ring,
    second_doorbell: Option<Register<RdmaPwmVal16Data>>,
    state: QueueState,
    depth: u16,
    cq: Shared<CompletionQueue>,
    place: Place,
}

impl Receiver {
    /// It starts closed.
    pub(super) fn new(
        setup: ReceiveSetup,
        ledger: Ledger<ReceiveEntry>,
        (cq, place): (Shared<CompletionQueue>, Place),
    ) -> Self {
        let ReceiveSetup { ring, depth, icid, doorbell, second_doorbell, stock_doorbells } = setup;
        let mut receiver = Self {
            ledger,
            count: 0,
            admits: 0,
            icid: icid.into(),
            is_simple: false,
            stock_doorbells,
            doorbell,
            ring,
            second_doorbell,
            state: QueueState::Closed,
            depth,
            cq,
            place,
        };
        receiver.doorbell.record(receiver.word(0));
        receiver
    }

    pub(super) fn enter(&mut self, state: QueueState) {
        (self.state, self.admits) = (state, state.admits(self.depth));
        self.is_simple = state == QueueState::Open && self.second_doorbell.is_none();
        if state == QueueState::Flushing {
            cq::flush(&self.cq, self.place, &self.ledger);
        }
    }

    /// Starts again from nothing.
    pub(super) fn restart(&mut self, ledger: Ledger<ReceiveEntry>) {
        (self.ledger, self.count) = (ledger, 0);
        self.ring.seek(0);
        self.doorbell.record(self.word(0));
    }

    /// Repeats the last doorbell, for a responder that did not exist when it was rung.
    pub(super) fn ring_again(&mut self) {
        self.doorbell.ring(self.word(self.count as u16));
    }

    /// Whether each receive of a list is to be posted on its own, as the stock provider does.
    #[inline(always)]
    pub fn rings_for_each(&self) -> bool {
        self.stock_doorbells
    }

    /// Posts the commonest receive with no loop and no call. False if it did nothing.
    #[inline(always)]
    pub fn try_post_alone(&mut self, wr_id: u64, sge: &ibv_sge) -> bool {
        if !self.is_simple || self.staging().stage(wr_id, std::slice::from_ref(sge)).is_err() {
            return false;
        }
        let count = self.count;
        self.ledger.set_posted(count);
        self.doorbell.ring(self.word(count as u16));
        true
    }

    #[inline(always)]
    fn word(&self, value: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: value.into() }
    }
}

impl Receives for Receiver {
    #[inline(always)]
    fn staging(&mut self) -> impl StageReceive {
        Staging {
            count: self.count,
            completed: self.ledger.completed(),
            admits: self.admits,
            entries: self.ledger.items(),
            ring: self.ring.writer(),
            home: &mut self.count,
        }
    }

    #[inline(always)]
    fn post_staged(&mut self) {
        if self.count == self.ledger.posted() {
            return;
        }
        self.ledger.set_posted(self.count);
        if self.state == QueueState::Flushing {
            return cq::flush(&self.cq, self.place, &self.ledger);
        }
        self.doorbell.ring(self.word(self.count as u16));
        let command = self.word(IWARP_POST_RQ_COMMAND);
        if let Some(second) = &mut self.second_doorbell {
            second.store_and_flush(command);
        }
    }
}

/// The queue's end in registers, while receives are added to it.
struct Staging<'a> {
    count: u64,
    completed: u16,
    admits: u16,
    entries: Items<'a, ReceiveEntry>,
    ring: RingWriter<'a>,
    home: &'a mut u64,
}

impl StageReceive for Staging<'_> {
    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        admit((self.count as u16).wrapping_sub(self.completed), self.admits)?;
        self.entries.at(self.count as u16).store(wr_id, Relaxed);
        match sges {
            // A WQE cannot be empty.
            [] => self.ring.push(element(&ibv_sge::default(), 1)),
            [first, rest @ ..] => {
                self.ring.push(element(first, sges.len()));
                for sge in rest {
                    self.ring.push(element(sge, 0));
                }
            }
        }
        self.count += 1;
        Ok(())
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.home = self.count;
    }
}

#[inline(always)]
fn element(sge: &ibv_sge, count: usize) -> Element {
    // Cutting off a bad key's high bits could turn it into a good one.
    let key = sge.lkey.min(WIDEST_KEY);
    let flags = RdmaRqSgeFlags::default().with_l_key(key).with_num_sges(count as u32);
    transmute!(RdmaRqSge { addr: sge.addr.into(), length: sge.length.into(), flags })
}
