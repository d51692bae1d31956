//! How `qed` gives icids to QPs.
//!
//! On RoCE, Linux's frees a QP's icids when the QP goes to RESET, though the QP keeps using them.
//! The next QP to be created then has the same number, and the NIC has one context for the two. It
//! frees none for a QP that is destroyed in RESET, and an XRC sender's only if it has been in RTS.
//! Marvell's frees them when the QP is destroyed, and at no other time.
//!
//! Both free the icids of a QP that the firmware has known only when the firmware reports that it
//! is done with them. Here that is at once, unless [`KernelLimit::LateQpNumbers`] is set.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use qedr_emu_api::config::{Device, KernelLimit};
use slab::Slab;

use crate::host::Host;
use crate::nic::Nic;
use crate::pair::Qp;
use crate::qp::{Attributes, QpSpec, Receives, State};

pub type QpId = usize;

const LATE_REPORT: Duration = Duration::from_millis(5);

/// The QPs that a driver has made on one NIC, each with a `T` of the driver's.
pub struct QpTable<T> {
    entries: Slab<Entry<T>>,
    by_icid: BTreeSet<(u16, QpId)>,
    free: BTreeSet<u16>,
    /// The icids that will be free once the firmware reports, and when it does.
    unreported: BTreeMap<u16, Instant>,
    reports_late: bool,
    /// The icids that this table may give out, whether or not they are free.
    supplied: BTreeSet<u16>,
    is_iwarp: bool,
    keeps_numbers: bool,
    has_rival: bool,
    has_borrower: bool,
    borrowed: Option<u16>,
}

struct Entry<T> {
    icid: u16,
    is_xrc_sender: bool,
    /// Whether Linux would free its icid if it were destroyed now.
    is_freeable: bool,
    /// Whether it has reached RTR since its last RESET.
    is_in_firmware: bool,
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
            unreported: BTreeMap::new(),
            reports_late: device.has(KernelLimit::LateQpNumbers),
            supplied: BTreeSet::new(),
            is_iwarp: device.iwarp,
            keeps_numbers: device.iwarp || device.has(KernelLimit::KeepsQpNumbers),
            has_rival: false,
            has_borrower: false,
            borrowed: None,
        }
    }

    /// Adds an even icid to those that may be given out, or to those that have leaked.
    ///
    /// A RoCE port's first QP gets icid 0. On iWARP no QP does, because `qed_iwarp_prealloc_ep`
    /// takes the lowest icids for incoming TCP connections.
    pub fn supply(&mut self, icid: u16, has_leaked: bool) {
        if icid != 0 || !self.is_iwarp {
            self.supplied.insert(icid);
            let is_free = !has_leaked && self.sharing(icid).next().is_none();
            self.free.extend(is_free.then_some(icid));
        }
    }

    pub fn is_supplied(&self, icid: u16) -> bool {
        self.supplied.contains(&icid)
    }

    /// How many even icids, below the highest that it has, it was not supplied with.
    pub fn unsupplied(&self) -> usize {
        self.supplied.last().map_or(0, |highest| usize::from(highest / 2) + 1 - self.supplied.len())
    }

    /// Does for this table what [`Nic::leave_to_parent`] does for the NIC. The QPs stay, but the
    /// parent goes on giving out the icids.
    pub fn leave_to_parent(&mut self) {
        self.supplied.clear();
        self.free.clear();
        self.unreported.clear();
        self.borrowed = None;
        let displaced = self.entries.iter_mut().filter_map(|(_, entry)| entry.displaced.as_mut());
        displaced.for_each(Qp::leave_to_parent);
    }

    /// The next icid that a RESET frees goes to a QP of some other process.
    pub fn take_next_freed(&mut self) {
        self.has_rival = true;
    }

    /// After each RESET, some other process has the lowest free icid until the next QP is created.
    pub fn borrow_freed(&mut self) {
        self.has_borrower = true;
    }

    /// Frees the icids that the firmware has reported by now. It comes before a QP is created.
    pub fn hear_reports(&mut self) {
        let (now, free) = (Instant::now(), &mut self.free);
        free.extend(self.unreported.iter().filter(|(_, due)| **due <= now).map(|(icid, _)| *icid));
        self.unreported.retain(|_, due| *due > now);
    }

    /// Whether `icid` would stay taken if every QP were destroyed now.
    pub fn would_leak(&self, icid: u16) -> bool {
        let frees_it = |id: QpId| self.keeps_numbers || self.entries[id].is_freeable;
        let is_on_its_way = self.unreported.contains_key(&icid) || self.borrowed == Some(icid);
        !self.free.contains(&icid) && !is_on_its_way && !self.sharing(icid).any(frees_it)
    }

    pub fn has_free_icid(&self) -> bool {
        !self.free.is_empty()
    }

    /// The QPs that count against the NIC's limit: those whose icid is not free.
    pub fn count(&self) -> usize {
        self.supplied.len() - self.free.len()
    }

    pub fn icid(&self, id: QpId) -> Option<u16> {
        self.entries.get(id).map(|entry| entry.icid)
    }

    /// `qed_roce_query_qp` refuses a QP that has a requester and no responder, as an XRC sender has
    /// from RTS until its next RESET.
    pub fn can_be_queried(&self, id: QpId) -> bool {
        let Entry { is_xrc_sender, is_freeable, .. } = self.entries[id];
        !(is_xrc_sender && is_freeable)
    }

    /// The QP whose context the NIC holds at `icid`.
    pub fn holder(&self, icid: u16) -> Option<QpId> {
        self.sharing(icid).find(|id| self.entries[*id].displaced.is_none())
    }

    /// Takes the lowest free icid, if there is one.
    pub fn create(&mut self, nic: &mut Nic, spec: QpSpec, data: T) -> Option<QpId> {
        let icid = self.free.pop_first()?;
        self.free.extend(self.borrowed.take());
        let displaced = Some(Qp::new(icid, nic.sq_icid(icid), spec));
        let is_xrc_sender = matches!(spec.receives, Receives::None);
        let entry = Entry {
            icid,
            is_xrc_sender,
            is_freeable: false,
            is_in_firmware: false,
            displaced,
            data,
        };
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
        let Entry { is_xrc_sender, is_freeable, is_in_firmware, .. } = &mut self.entries[id];
        if state != State::Reset {
            *is_freeable |= !*is_xrc_sender || state == State::ReadyToSend;
            *is_in_firmware |= state == State::ReadyToReceive;
            return;
        }
        let (frees_it, was_in_firmware) =
            (take(is_freeable) || !*is_xrc_sender, take(is_in_firmware));
        if frees_it && !self.keeps_numbers && !take(&mut self.has_rival) {
            self.release(icid, was_in_firmware);
        }
        if self.has_borrower && self.borrowed.is_none() {
            self.borrowed = self.free.pop_first();
        }
    }

    /// Writes no CQE.
    pub fn destroy(&mut self, nic: &mut Nic, id: QpId) -> T {
        let Entry { icid, is_freeable, is_in_firmware, displaced, data, .. } =
            self.entries.remove(id);
        self.by_icid.remove(&(icid, id));
        if displaced.is_none() {
            nic.remove_qp(icid);
        }
        if is_freeable || self.keeps_numbers {
            self.release(icid, is_in_firmware);
        }
        data
    }

    fn release(&mut self, icid: u16, was_in_firmware: bool) {
        if !self.is_supplied(icid) {
            return;
        }
        if was_in_firmware && self.reports_late {
            self.unreported.insert(icid, Instant::now() + LATE_REPORT);
        } else {
            self.free.insert(icid);
        }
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
