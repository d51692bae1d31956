//! A QP's own receive queue.

use qedr_hsi::*;
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::ledger::{Ledger, ReceiveEntry, admit};
use super::request::refuse;
use crate::hw::doorbell::{Doorbell, Register};
use crate::hw::ring::{Element, Ring, RingWriter};
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::heap::Items;

/// The largest key that an RQ element holds. No region has it, as keys end in a zero byte.
const WIDEST_KEY: u32 = RdmaRqSgeFlags::from_bits(u32::MAX).l_key();

/// An RQ or an SRQ, under its lock.
pub trait Receives {
    /// Dropping the result leaves its receives staged.
    fn staging(&mut self) -> impl StageReceive;
    /// Tells the NIC of all that are staged. Some must be.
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
    count: u16,
    /// The depth, or 0 while the QP's state takes no receives.
    admits: u16,
    icid: Le16,
    stock_doorbells: bool,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    ring: Ring,
    second_doorbell: Option<Register<RdmaPwmVal16Data>>,
    depth: u16,
}

impl Receiver {
    /// It starts closed.
    pub(super) fn new(setup: ReceiveSetup, ledger: Ledger<ReceiveEntry>) -> Self {
        let ReceiveSetup { ring, depth, icid, doorbell, second_doorbell, stock_doorbells } = setup;
        let mut receiver = Self {
            ledger,
            count: 0,
            admits: 0,
            icid: icid.into(),
            stock_doorbells,
            doorbell,
            ring,
            second_doorbell,
            depth,
        };
        receiver.restart();
        receiver
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.admits = if is_open { self.depth } else { 0 };
    }

    /// Starts again from nothing, as the firmware does after RESET.
    pub(super) fn restart(&mut self) {
        self.ledger.restart();
        self.count = 0;
        self.ring.seek(0);
        self.doorbell.record(self.word(0));
    }

    /// Repeats the last doorbell, for a responder that did not exist when it was rung.
    pub(super) fn ring_again(&mut self) {
        self.doorbell.ring(self.word(self.count));
    }

    /// Whether each receive of a list is to be posted on its own, as the stock provider does.
    #[inline(always)]
    pub fn rings_for_each(&self) -> bool {
        self.stock_doorbells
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
            sw_cons: self.ledger.polled.sw_cons.get(),
            admits: self.admits,
            entries: self.ledger.items(),
            ring: self.ring.writer(),
            home: &mut self.count,
        }
    }

    #[inline(always)]
    fn post_staged(&mut self) {
        self.ledger.posted.set(self.count);
        self.doorbell.ring(self.word(self.count));
        let command = self.word(IWARP_POST_RQ_COMMAND);
        if let Some(second) = &mut self.second_doorbell {
            unlikely();
            second.store_and_flush(command);
        }
    }
}

/// The queue's end in registers, while receives are added to it.
struct Staging<'a> {
    count: u16,
    sw_cons: u16,
    admits: u16,
    entries: Items<'a, ReceiveEntry>,
    ring: RingWriter<'a>,
    home: &'a mut u16,
}

impl StageReceive for Staging<'_> {
    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        admit(self.count.wrapping_sub(self.sw_cons), self.admits)?;
        self.entries.at(self.count).store(wr_id, Relaxed);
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
        self.count = self.count.wrapping_add(1);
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
    let mut key = sge.lkey;
    if key > WIDEST_KEY {
        unlikely();
        key = WIDEST_KEY;
    }
    let flags = RdmaRqSgeFlags::default().with_l_key(key).with_num_sges(count as u32);
    transmute!(RdmaRqSge { addr: sge.addr.into(), length: sge.length.into(), flags })
}
