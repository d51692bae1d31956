//! A QP's own receive queue.
//!
//! A message from the peer needs a buffer to land in, so the program posts buffers ahead of time.
//! The NIC fills them in order. A receive's WQE is just its SGEs, one element each
//! (`qedr_post_recv`, in Linux's `qedr/verbs.c`).

use qedr_hsi::*;
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::ledger::{Index, Ledger, ReceiveEntry};
use super::request::refuse;
use crate::hw::doorbell::{Doorbell, Register};
use crate::hw::work_ring::{Element, WorkRing};
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;

/// The largest key that an RQ element holds. No region has it, as keys end in a zero byte.
const WIDEST_KEY: u32 = RdmaRqSgeFlags::from_bits(u32::MAX).l_key();

/// An RQ or an SRQ.
pub trait Receives {
    /// The verb that posts to it.
    const VERB: &str;

    /// Writes one receive to the ring, or changes nothing.
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal>;
    /// Tells the NIC of all that are staged. Some must be.
    fn post_staged(&mut self);
    /// Whether the NIC is to be told of each receive of a list, and not once of them all.
    fn posts_one_by_one(&self) -> bool;
}

pub struct ReceiveSetup {
    /// With room for `depth` receives of [`MAX_SGES`].
    pub ring: WorkRing,
    pub depth: u16,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    /// iWARP rings a second doorbell after each first one.
    pub second_doorbell: Option<Register<RdmaPwmVal16Data>>,
    pub has_shortcuts: bool,
}

#[repr(C)]
pub struct ReceiveQueue {
    ledger: Ledger<ReceiveEntry>,
    tail: Index,
    icid: Le16,
    /// The most receives that it may hold: its depth, or 0 while the QP's state takes none.
    limit: u16,
    ring: WorkRing,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    second_doorbell: Option<Register<RdmaPwmVal16Data>>,
    depth: u16,
    has_shortcuts: bool,
}

impl Receives for ReceiveQueue {
    const VERB: &str = "ibv_post_recv";

    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        let (ledger, index) = (self.ledger.view(), self.tail);
        ledger.check_room(index, self.limit)?;
        ledger.entry(index).store(wr_id, Relaxed);
        self.tail = index.next();
        self.ring.append(
            #[inline(always)]
            |ring| match sges {
                // A WQE cannot be empty.
                [] => ring.push(element(&ibv_sge::default(), 1)),
                [first, rest @ ..] => {
                    ring.push(element(first, sges.len()));
                    rest.iter().for_each(|sge| ring.push(element(sge, 0)));
                }
            },
        );
        Ok(())
    }

    #[inline(always)]
    fn post_staged(&mut self) {
        let tail = self.tail;
        self.ledger.posted.set(tail);
        self.doorbell.ring(self.doorbell_word(tail.get()));
        if let Some(second) = &self.second_doorbell {
            unlikely();
            second.store_and_fence(self.doorbell_word(IWARP_POST_RQ_COMMAND));
        }
    }

    #[inline(always)]
    fn posts_one_by_one(&self) -> bool {
        !self.has_shortcuts
    }
}

/// What control verbs do.
impl ReceiveQueue {
    /// It starts closed.
    pub(super) fn new(setup: ReceiveSetup, ledger: Ledger<ReceiveEntry>) -> Self {
        let ReceiveSetup { ring, depth, icid, doorbell, second_doorbell, has_shortcuts } = setup;
        let mut queue = Self {
            ledger,
            tail: Index::default(),
            icid: icid.into(),
            limit: 0,
            ring,
            doorbell,
            second_doorbell,
            depth,
            has_shortcuts,
        };
        queue.restart();
        queue
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.limit = if is_open { self.depth } else { 0 };
    }

    /// Starts again from nothing, as the firmware does after RESET. It is then closed.
    pub(super) fn restart(&mut self) {
        self.ledger.restart();
        (self.tail, self.limit) = (Index::default(), 0);
        self.ring.seek(0);
        self.doorbell.record(self.doorbell_word(0));
    }

    /// Repeats the last doorbell.
    pub(super) fn ring_again(&mut self) {
        self.doorbell.ring(self.doorbell_word(self.tail.get()));
    }

    #[inline(always)]
    fn doorbell_word(&self, value: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: value.into() }
    }
}

/// Only the first element of a WQE has the `count` of its SGEs.
#[inline(always)]
fn element(sge: &ibv_sge, count: usize) -> Element {
    // Cutting off a bad key's high bits could turn it into a good one.
    let key = sge.lkey.min(WIDEST_KEY);
    let flags = RdmaRqSgeFlags::default().with_l_key(key).with_num_sges(count as u32);
    transmute!(RdmaRqSge { addr: sge.addr.into(), length: sge.length.into(), flags })
}
