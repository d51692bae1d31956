//! The bodies of the objects that the data path takes.

use rdma_core_sys::provider;
use rdma_core_sys::verbs::{ibv_cq, ibv_cq_ex, ibv_qp, ibv_qp_cap, ibv_srq};

use super::domain::Domain;
use super::object::Body;
use super::qp::KernelState;
use crate::error::Refusal;
use crate::hw::heap::Shared;
use crate::queue::cq::CompletionQueue;
use crate::queue::pair::QueuePair;
use crate::queue::request::refuse;
use crate::queue::shared_receive::SharedReceiveQueue;

/// Every CQ is an extended one too.
pub struct Cq {
    pub queue: Shared<CompletionQueue>,
    /// Keeps a domain from being deallocated.
    pub domain: Option<Shared<Domain>>,
}

impl Body for Cq {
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

#[repr(C, align(64))]
pub struct Qp {
    pub queues: Queues,
    pub capacity: ibv_qp_cap,
    pub sq_sig_all: bool,
    pub has_srq: bool,
    pub number: KernelState,
    pub domain: Option<Shared<Domain>>,
}

impl Body for Qp {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

impl Qp {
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
    pub domain: Option<Shared<Domain>>,
}

impl Body for Srq {
    type Header = provider::Srq;
    type Public = ibv_srq;
}
