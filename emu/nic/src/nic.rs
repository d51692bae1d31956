//! The NIC's tables, and what its driver does to them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::time::Instant;

use qedr_emu_api::config::{Device, KernelLimit, Quirk, Quirks};
use qedr_emu_api::{Count, CqInfo, QpInfo, QueueInfo, RingInfo, SrqInfo, sysfs};
use slab::Slab;

use crate::cq::Cq;
use crate::doorbell::Page;
use crate::host::Host;
use crate::packet::Packet;
use crate::pair::Qp;
use crate::qp::{Attributes, Env, QpSpec, State};
use crate::queue::Queue;
use crate::recovery::{Recovery, RecoveryRecord};
use crate::region::Region;
use crate::shared::Shared;
use crate::srq::{Srq, SrqSpec};

const ROCE_QP_NUMBER_PREFIX: u32 = 0xff_0000;
const XRC_SRQ_IDS: Range<u16> = 0..910;
const PLAIN_SRQ_IDS: Range<u16> = 910..910 + 8192;

/// A queue that has a doorbell recovery record, by the icid of its CQ or QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recorded {
    Cq(u16),
    Sq(u16),
    Rq(u16),
}

/// A context's doorbell page.
pub struct Doorbells {
    pub page: Page,
    /// Whether every EDPM burst must ask for an acknowledgement, and not just signalled ones.
    pub edpm_mode: bool,
}

pub struct Nic {
    pub(crate) address: Ipv4Addr,
    pub(crate) offers_dpm: bool,
    pub(crate) quirks: Quirks,
    pub(crate) shared: Shared,
    /// By the RQ's icid, which is even.
    pub(crate) qps: BTreeMap<u16, Qp>,
    pub(crate) pages: Slab<Doorbells>,
    pub(crate) recovery: Recovery,
}

impl Nic {
    pub fn new(address: Ipv4Addr, device: &Device) -> Self {
        Self {
            address,
            offers_dpm: !device.has(KernelLimit::NoDpm),
            quirks: Quirks::default(),
            shared: Shared {
                iwarp: device.iwarp,
                coalesces: device.coalesce_cqes,
                ..Shared::default()
            },
            qps: BTreeMap::new(),
            pages: Slab::new(),
            recovery: Recovery::default(),
        }
    }

    #[must_use]
    pub fn with_quirks(self, quirks: &Quirks) -> Self {
        Self { quirks: quirks.clone(), ..self }
    }

    pub fn add_page(&mut self, windows: u16, edpm_mode: bool) -> usize {
        let page = Page::new(self.shared.iwarp, windows).with_quirks(&self.quirks);
        self.pages.insert(Doorbells { page, edpm_mode })
    }

    pub fn set_edpm_mode(&mut self, page: usize, edpm_mode: bool) {
        self.pages.get_mut(page).into_iter().for_each(|page| page.edpm_mode = edpm_mode);
    }

    pub fn remove_page(&mut self, page: usize) {
        self.pages.try_remove(page);
    }

    /// Returns its key, unless the table is full.
    pub fn add_region(&mut self, region: Region) -> Option<u32> {
        self.shared.regions.add(region)
    }

    /// Changes what a key stands for.
    pub fn set_region(&mut self, key: u32, region: Region) {
        self.shared.regions.set(key, region);
    }

    pub fn remove_region(&mut self, key: u32) {
        self.shared.regions.remove(key);
    }

    pub fn cq_count(&self) -> usize {
        self.shared.cqs.len()
    }

    /// Returns its icid.
    pub fn add_cq(&mut self, page: usize, ring: RingInfo, slots: u32) -> u16 {
        let icid = self.shared.cqs.vacant_key() as u16 + 1;
        self.shared.cqs.insert(Cq::new(icid, page, ring, slots, &self.quirks));
        icid
    }

    pub fn remove_cq(&mut self, icid: u16) {
        self.shared.cqs.try_remove(usize::from(icid).wrapping_sub(1));
    }

    /// Returns its id, unless all are taken.
    pub fn add_srq(&mut self, spec: SrqSpec) -> Option<u16> {
        let mut ids = if spec.xrc.is_some() { XRC_SRQ_IDS } else { PLAIN_SRQ_IDS };
        let id = ids.find(|id| !self.shared.srqs.contains_key(id))?;
        self.shared.srqs.insert(id, Srq::new(id, spec));
        Some(id)
    }

    pub fn set_srq_limit(&mut self, id: u16, limit: u32) {
        self.shared.srqs.entry(id).and_modify(|srq| srq.limit = limit);
    }

    pub fn remove_srq(&mut self, id: u16) {
        self.shared.srqs.remove(&id);
    }

    /// `icid` must be even and free.
    pub fn add_qp(&mut self, icid: u16, spec: QpSpec) {
        self.qps.insert(icid, Qp::new(icid, self.sq_icid(icid), spec));
    }

    pub fn modify_qp(
        &mut self,
        host: &mut dyn Host,
        icid: u16,
        state: State,
        attributes: Attributes,
    ) {
        let is_forgotten = state == State::Error
            && self.quirks.has(Quirk::NoSelfFlush)
            && attributes.peer_qp_number == self.qp_number(icid)
            && match attributes.peer {
                IpAddr::V4(peer) => peer == self.address,
                IpAddr::V6(peer) => sysfs::owner_of(peer) == Some(self.address),
            };
        self.with_qp(host, icid, |qp, env| {
            if is_forgotten {
                qp.modify(env, State::Reset, attributes);
            }
            qp.modify(env, state, attributes);
        });
    }

    /// Writes no CQE.
    pub fn remove_qp(&mut self, icid: u16) {
        self.replace_qp(icid, None);
    }

    pub(crate) fn replace_qp(&mut self, icid: u16, new: Option<Qp>) -> Option<Qp> {
        let old = self.qps.remove(&icid);
        if let Some(deadline) = old.as_ref().and_then(Qp::deadline) {
            self.shared.deadlines.remove(&(deadline, icid));
        }
        if let Some(qp) = new {
            self.shared.deadlines.extend(qp.deadline().map(|deadline| (deadline, icid)));
            self.qps.insert(icid, qp);
        }
        old
    }

    pub fn qp_state(&self, icid: u16) -> Option<State> {
        self.qps.get(&icid).map(|qp| qp.connection.state)
    }

    pub fn qp_attributes(&self, icid: u16) -> Option<Attributes> {
        self.qps.get(&icid).map(|qp| qp.connection.attributes)
    }

    /// Whether a QP has been given a send since its last reset.
    pub fn has_sent(&self, icid: u16) -> bool {
        self.qps.get(&icid).and_then(|qp| qp.sq.as_ref()).is_some_and(|sq| sq.elements_read() != 0)
    }

    pub fn qp_number(&self, icid: u16) -> u32 {
        u32::from(icid) | if self.shared.iwarp { 0 } else { ROCE_QP_NUMBER_PREFIX }
    }

    pub fn sq_icid(&self, icid: u16) -> u16 {
        icid + u16::from(!self.shared.iwarp)
    }

    /// Tells the NIC's driver where the provider keeps a queue's last doorbell.
    pub fn set_record(&mut self, queue: Recorded, address: u64) {
        if let Some(record) = self.record(queue) {
            (record.exists, record.address) = (true, Some(address));
        }
    }

    /// The kernel replays a record from the queue's creation on, even if no provider maps it.
    pub fn add_unmapped_record(&mut self, queue: Recorded) {
        self.record(queue).into_iter().for_each(|record| record.exists = true);
    }

    fn record(&mut self, queue: Recorded) -> Option<&mut RecoveryRecord> {
        Some(match queue {
            Recorded::Cq(icid) => &mut self.shared.cq(icid)?.record,
            Recorded::Sq(icid) => &mut self.qps.get_mut(&icid)?.sq.as_mut()?.record,
            Recorded::Rq(icid) => &mut self.qps.get_mut(&icid)?.rq.as_mut()?.record,
        })
    }

    pub fn cq_info(&mut self, icid: u16) -> Option<CqInfo> {
        let cq = self.shared.cq(icid)?;
        Some(CqInfo { icid, ring: cq.ring, slots: cq.slots, record: cq.record.address })
    }

    pub fn qp_info(&self, icid: u16) -> Option<QpInfo> {
        fn info<W>(queue: &Queue<W>) -> QueueInfo {
            QueueInfo { icid: queue.id, ring: queue.ring, record: queue.record.address }
        }
        let Qp { connection, sq, rq, .. } = self.qps.get(&icid)?;
        let cqe_handle = connection.spec.cqe_handle;
        Some(QpInfo { cqe_handle, sq: sq.as_ref().map(info), rq: rq.as_ref().map(info) })
    }

    pub fn srq_info(&self, id: u16) -> Option<SrqInfo> {
        let SrqSpec { ring, producers, .. } = self.shared.srqs.get(&id)?.spec;
        Some(SrqInfo { id, ring, producers })
    }

    /// Takes a packet from the wire.
    pub fn receive(&mut self, host: &mut dyn Host, from: impl Into<IpAddr>, packet: &Packet) {
        host.count(Count::PacketsReceived);
        let icid = packet.qp_number as u16;
        if packet.qp_number == self.qp_number(icid) {
            self.with_qp(host, icid, |qp, env| qp.receive(env, from.into(), packet));
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let qps = self.shared.deadlines.first().map(|(deadline, _)| *deadline);
        qps.into_iter().chain(self.recovery.deadline()).min()
    }

    /// Acts on the deadlines that have passed.
    pub fn tick(&mut self, host: &mut dyn Host) {
        let now = host.now();
        while let Some(&(_, icid)) = self.shared.deadlines.first().filter(|(due, _)| *due <= now) {
            self.with_qp(host, icid, Qp::expire);
        }
        if self.recovery.take_due(now) {
            self.replay(host);
        }
    }

    /// Runs `work` on a QP, if there is one, and keeps track of its deadline.
    pub(crate) fn with_qp(
        &mut self,
        host: &mut dyn Host,
        icid: u16,
        work: impl FnOnce(&mut Qp, &mut Env),
    ) {
        let Some(qp) = self.qps.get_mut(&icid) else { return };
        let before = qp.deadline();
        work(qp, &mut Env { host, shared: &mut self.shared });
        let after = qp.deadline();
        if before != after {
            before.map(|deadline| self.shared.deadlines.remove(&(deadline, icid)));
            after.map(|deadline| self.shared.deadlines.insert((deadline, icid)));
        }
    }
}
