//! The NIC's tables that a QP works with.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use slab::Slab;

use crate::cq::Cq;
use crate::region::Regions;
use crate::srq::Srq;

/// What all QPs use.
#[derive(Default)]
pub struct Shared {
    pub iwarp: bool,
    pub coalesces: bool,
    pub regions: Regions,
    /// By icid less one. CQs have icids of their own, and the kernel's CQ takes the first.
    pub cqs: Slab<Cq>,
    pub srqs: BTreeMap<u16, Srq>,
    /// The QPs that wait for something, by icid.
    pub deadlines: BTreeSet<(Instant, u16)>,
}

impl Shared {
    pub fn cq(&mut self, icid: u16) -> Option<&mut Cq> {
        self.cqs.get_mut(usize::from(icid).checked_sub(1)?)
    }

    /// How many packets a QP may have unacknowledged. Busy QPs share what a socket buffer holds.
    pub fn window(&self) -> u64 {
        (64 / self.deadlines.len().max(1) as u64).clamp(2, 32)
    }
}
