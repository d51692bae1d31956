//! How `qed` gives icids to QPs.
//!
//! On RoCE, Linux's frees a QP's icids when the QP goes to RESET, though the QP keeps using them.
//! The next QP to be created then has the same number, and the NIC has one context for the two. It
//! frees none for a QP that is destroyed in RESET, and an XRC sender's only if it has been in RTS.
//! Marvell's frees them when the QP is destroyed, and at no other time.

use std::collections::BTreeSet;
use std::mem::take;
use std::ops::{Index, IndexMut};

use qedr_emu_api::config::{Device, KernelLimit};
use slab::Slab;

use crate::host::Host;
use crate::nic::Nic;
use crate::pair::Qp;
use crate::qp::{Attributes, QpSpec, Receives, State};

pub type QpId = usize;

/// The QPs that a driver has made on one NIC, each with a `T` of the driver's.
pub struct QpTable<T> {
    entries: Slab<Entry<T>>,
    by_icid: BTreeSet<(u16, QpId)>,
    free: BTreeSet<u16>,
    supplied: usize,
    highest: u16,
    keeps_numbers: bool,
    has_rival: bool,
}

struct Entry<T> {
    icid: u16,
    is_xrc_sender: bool,
    /// Whether Linux would free its icid if it were destroyed now.
    is_freeable: bool,
    /// Its context, while the NIC does not hold that.
    displaced: Option<Qp>,
    data: T,
}

impl<T> QpTable<T> {
    pub fn new(device: &Device) -> Self {
        Self {
            entries: Slab::new(),
            by_icid: BTreeSet::new(),
            free: BTreeSet::new(),
            supplied: 0,
            highest: 0,
            keeps_numbers: device.iwarp || device.has(KernelLimit::KeepsQpNumbers),
            has_rival: false,
        }
    }

    /// Adds an even icid to those that may be given out, or to those that have leaked.
    pub fn supply(&mut self, icid: u16, has_leaked: bool) {
        self.supplied += 1;
        self.highest = self.highest.max(icid);
        self.free.extend((!has_leaked).then_some(icid));
    }

    /// How many even icids, from 2 to the highest that it has, it was not supplied with.
    pub fn unsupplied(&self) -> usize {
        usize::from(self.highest / 2) - self.supplied
    }

    /// The next icid that a RESET frees goes to a QP of some other process.
    pub fn take_next_freed(&mut self) {
        self.has_rival = true;
    }

    /// Whether `icid` would stay taken if every QP were destroyed now.
    pub fn would_leak(&self, icid: u16) -> bool {
        let frees_it = |id: QpId| self.keeps_numbers || self.entries[id].is_freeable;
        !self.free.contains(&icid) && !self.sharing(icid).any(frees_it)
    }

    pub fn has_free_icid(&self) -> bool {
        !self.free.is_empty()
    }

    /// The QPs that count against the NIC's limit: those whose icid is not free.
    pub fn count(&self) -> usize {
        self.supplied - self.free.len()
    }

    pub fn icid(&self, id: QpId) -> Option<u16> {
        self.entries.get(id).map(|entry| entry.icid)
    }

    /// The QP whose context the NIC holds at `icid`.
    pub fn holder(&self, icid: u16) -> Option<QpId> {
        self.sharing(icid).find(|id| self.entries[*id].displaced.is_none())
    }

    /// Takes the lowest free icid, if there is one.
    pub fn create(&mut self, nic: &mut Nic, spec: QpSpec, data: T) -> Option<QpId> {
        let icid = self.free.pop_first()?;
        let displaced = Some(Qp::new(icid, nic.sq_icid(icid), spec));
        let is_xrc_sender = matches!(spec.receives, Receives::None);
        let entry = Entry { icid, is_xrc_sender, is_freeable: false, displaced, data };
        let id = self.entries.insert(entry);
        self.by_icid.insert((icid, id));
        if self.holder(icid).is_none() {
            self.install(nic, id);
        }
        Some(id)
    }

    /// Runs `work` with the QP's own context at its icid.
    pub fn visit<R>(
        &mut self,
        nic: &mut Nic,
        id: QpId,
        work: impl FnOnce(&mut Nic, u16) -> R,
    ) -> R {
        let Entry { icid, displaced, .. } = &mut self.entries[id];
        if displaced.is_none() {
            return work(nic, *icid);
        }
        let other = nic.replace_qp(*icid, displaced.take());
        let result = work(nic, *icid);
        *displaced = nic.replace_qp(*icid, other);
        result
    }

    pub fn modify(
        &mut self,
        nic: &mut Nic,
        host: &mut dyn Host,
        id: QpId,
        state: State,
        attributes: Attributes,
    ) {
        let icid = self.entries[id].icid;
        // The firmware makes a context at RTR, over whatever is there.
        let is_unused = nic.qp_state(icid).is_none_or(|held| held == State::Reset);
        if state == State::ReadyToReceive || is_unused {
            self.install(nic, id);
        }
        self.visit(nic, id, |nic, icid| nic.modify_qp(host, icid, state, attributes));
        let Entry { is_xrc_sender, is_freeable, .. } = &mut self.entries[id];
        if state != State::Reset {
            *is_freeable |= !*is_xrc_sender || state == State::ReadyToSend;
        } else if (take(is_freeable) || !*is_xrc_sender)
            && !self.keeps_numbers
            && !take(&mut self.has_rival)
        {
            self.free.insert(icid);
        }
    }

    /// Writes no CQE.
    pub fn destroy(&mut self, nic: &mut Nic, id: QpId) -> T {
        let Entry { icid, is_freeable, displaced, data, .. } = self.entries.remove(id);
        self.by_icid.remove(&(icid, id));
        if displaced.is_none() {
            nic.remove_qp(icid);
        }
        if is_freeable || self.keeps_numbers {
            self.free.insert(icid);
        }
        data
    }

    fn sharing(&self, icid: u16) -> impl Iterator<Item = QpId> {
        self.by_icid.range((icid, 0)..=(icid, QpId::MAX)).map(|(_, id)| *id)
    }

    fn install(&mut self, nic: &mut Nic, id: QpId) {
        let icid = self.entries[id].icid;
        let holder = self.holder(icid);
        if let Some(context) = self.entries[id].displaced.take() {
            let old = nic.replace_qp(icid, Some(context));
            if let Some(holder) = holder {
                self.entries[holder].displaced = old;
            }
        }
    }
}

impl<T> Index<QpId> for QpTable<T> {
    type Output = T;

    fn index(&self, id: QpId) -> &T {
        &self.entries[id].data
    }
}

impl<T> IndexMut<QpId> for QpTable<T> {
    fn index_mut(&mut self, id: QpId) -> &mut T {
        &mut self.entries[id].data
    }
}
