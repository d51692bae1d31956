//! The bodies of the objects that the data path takes.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rdma_core_sys::provider;
use rdma_core_sys::verbs::{
    ibv_comp_channel, ibv_cq, ibv_cq_ex, ibv_qp, ibv_qp_cap, ibv_srq, ibv_wc,
};

use super::domain::Domain;
use super::drafts::Batch;
use super::inline_data::InlineAll;
use super::object::Body;
use super::qp_state::QpState;
use crate::growth::{GrowingCq, Reservation};
use crate::os::error::Refusal;
use crate::os::heap::Shared;
use crate::os::lock::{Lock, LockMode};
use crate::os::memlock::MemlockShare;
use crate::queue::pair::QueuePair;
use crate::queue::request::refuse;
use crate::queue::shared_receive::SharedReceiveQueue;

/// What each of a CQ's rings is created with.
#[derive(Clone, Copy)]
pub struct RingSettings {
    pub channel: *mut ibv_comp_channel,
    pub vector: c_int,
    pub pollers: LockMode,
}

/// Every CQ is an extended one too.
#[repr(C)]
pub struct Cq {
    pub rings: GrowingCq,
    /// The completion that an extended poll is at. It belongs to whoever has the poll open.
    pub(super) current: UnsafeCell<ibv_wc>,
    pub(super) settings: RingSettings,
    /// The locked memory of the rings' spare slots.
    pub(super) spare_memory: MemlockShare,
    /// Keeps a domain from being deallocated.
    _domain: Option<Shared<Domain>>,
}

impl Cq {
    pub fn new(rings: GrowingCq, settings: RingSettings, domain: Option<Shared<Domain>>) -> Self {
        Self {
            rings,
            current: UnsafeCell::default(),
            settings,
            spare_memory: MemlockShare::default(),
            _domain: domain,
        }
    }
}

// SAFETY: an `ibv_cq_ex` is C data that starts as an `ibv_cq`, with its context.
unsafe impl Body for Cq {
    type Header = ibv_cq_ex;
    type Public = ibv_cq;
}

/// An `Option` whose tag is sure to be in the first cache line.
#[repr(u8)]
#[allow(clippy::large_enum_variant)]
pub enum Queues {
    /// An XRC target has none in this process.
    None,
    Pair(QueuePair),
}

/// It starts on a cache line, so that a post reads the same few lines wherever malloc puts it.
#[repr(C, align(64))]
pub struct Qp {
    pub inline_all: Option<InlineAll>,
    /// Only an extended QP has one.
    pub batch: Option<Batch>,
    pub queues: Queues,
    pub capacity: ibv_qp_cap,
    pub sq_sig_all: bool,
    pub state: Lock<QpState>,
    /// It went to SQD with sends outstanding, and the program has not yet heard that they are done.
    pub is_draining: AtomicBool,
    pub reservations: [Option<Reservation>; 2],
    pub domain: Option<Shared<Domain>>,
}

// SAFETY: a `provider::Qp` is C data that starts as an `ibv_qp`, with its context.
unsafe impl Body for Qp {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

impl Qp {
    /// With these queues and nothing else.
    pub fn new(queues: Queues, state: QpState) -> Self {
        Self {
            inline_all: None,
            batch: None,
            queues,
            capacity: ibv_qp_cap::default(),
            sq_sig_all: false,
            state: state.locked(),
            is_draining: false.into(),
            reservations: [None, None],
            domain: None,
        }
    }

    #[inline(always)]
    pub fn pair(&self) -> Result<&QueuePair, Refusal> {
        match &self.queues {
            Queues::Pair(pair) => Ok(pair),
            Queues::None => refuse(Refusal::NoQueue),
        }
    }
}

pub struct Srq {
    pub queue: SharedReceiveQueue,
    /// What the kernel calls it.
    pub id: u16,
    /// The NIC raises an event when fewer receives than this are left. It is then 0 again.
    pub limit: AtomicU32,
    /// An XRC SRQ has a CQ.
    pub reservation: Option<Reservation>,
    pub domain: Option<Shared<Domain>>,
}

// SAFETY: a `provider::Srq` is C data that starts as an `ibv_srq`, with its context.
unsafe impl Body for Srq {
    type Header = provider::Srq;
    type Public = ibv_srq;
}
