//! What the kernel keeps between commands: its records of each NIC, context and object.

pub mod events;
mod leaks;

use std::collections::BTreeMap;
use std::sync::Arc;

use qedr_nic::{QpId, QpTable};
use rdma_core_sys::kernel::ib_uverbs_query_qp_resp;
use slab::Slab;

use self::events::{EventFile, Listeners};
use self::leaks::Leaks;
use crate::run::Run;

/// What the kernel keeps for one NIC.
pub struct Driver {
    pub listeners: Listeners,
    pub pds: Slab<()>,
    pub xrcds: Slab<Domain>,
    pub qps: QpTable<Qp>,
    leaks: Leaks,
}

impl Driver {
    pub fn new(run: &Run, nic: usize) -> nix::Result<Self> {
        Ok(Self {
            listeners: Listeners::default(),
            pds: Slab::new(),
            xrcds: Slab::new(),
            qps: QpTable::new(&run.config.device),
            leaks: Leaks::open(run, nic)?,
        })
    }

    /// Takes over icids, some of which an earlier process may have leaked.
    pub fn supply(&mut self, icids: impl Iterator<Item = u16>) {
        icids.for_each(|icid| self.qps.supply(icid, self.leaks.contains(icid)));
    }

    /// To be called after each change to a QP that has `icid`.
    pub fn note_leak(&self, icid: u16) {
        // The icid of an inherited QP is the parent's to account for.
        if self.qps.is_supplied(icid) {
            self.leaks.set(icid, self.qps.would_leak(icid));
        }
    }
}

pub struct Context {
    pub nic: usize,
    /// The NIC's number for the doorbell page, once the program has asked for a context.
    pub page: Option<usize>,
    pub has_records: bool,
    pub async_events: Option<Arc<EventFile>>,
    /// By handle.
    pub objects: Slab<Object>,
    pub pinned_pages: u64,
}

impl Context {
    pub fn new(nic: usize) -> Self {
        Self {
            nic,
            page: None,
            has_records: false,
            async_events: None,
            objects: Slab::new(),
            pinned_pages: 0,
        }
    }

    /// Pinned pages count against the limit of the process that pinned them.
    pub fn leave_to_parent(&mut self) {
        self.pinned_pages = 0;
        self.objects.iter_mut().for_each(|(_, object)| object.pinned_pages = 0);
    }
}

/// An object, by the number that the NIC or its driver knows it by.
#[derive(Clone, Copy)]
pub enum Kind {
    Pd(u32),
    Mr(u32),
    Cq(u16),
    Qp(QpId),
    Srq(Srq),
    Xrcd(u32),
}

pub struct Object {
    pub kind: Kind,
    /// The handles of the objects that it needs.
    pub uses: Vec<u32>,
    pub users: usize,
    pub pinned_pages: u64,
}

pub struct Qp {
    pub qp_type: u32,
    /// What the program has asked for. The state here does not follow errors that the NIC meets.
    pub settings: ib_uverbs_query_qp_resp,
    pub xrcd: Option<u32>,
    pub handles: usize,
}

#[derive(Clone, Copy)]
pub struct Srq {
    pub id: u16,
    pub is_xrc: bool,
    pub max_wr: u32,
    pub limit: u32,
}

pub struct Domain {
    /// The device and inode of the file that names it.
    pub file: Option<(u64, u64)>,
    pub handles: usize,
    /// The targets that can be opened, by icid. As on Linux, a second one with an icid replaces the
    /// first, and destroying either leaves none.
    pub targets: BTreeMap<u16, QpId>,
}
