//! The QP object.

use std::cell::UnsafeCell;
use std::sync::{Arc, Mutex};

use rdma_core_sys::provider;
use rdma_core_sys::verbs::{IBV_QPS_RESET, ibv_qp, ibv_qp_cap, ibv_qp_state};

use super::batch::Batching;
use super::{post_recv, post_send};
use crate::dma::shuffle::Vector;
use crate::ffi::object::{Blank, Body};
use crate::queue::pair::QueuePair;
use crate::sync::Sharing;

#[derive(Clone)]
pub struct QpOptions {
    pub sharing: Sharing,
    pub vector: Option<Vector>,
    pub stock_doorbells: bool,
    pub capacity: ibv_qp_cap,
    /// Keeps the QP's domain from being deallocated.
    pub domain: Option<Arc<dyn Send + Sync>>,
}

/// In the order of use, so that a post touches few cache lines.
#[repr(C)]
pub struct Qp {
    pub(super) post_send: post_send::Entry,
    pub(super) post_recv: post_recv::Entry,
    /// `None` for an XRC target, which has no queues in this process.
    pub pair: Option<QueuePair>,
    /// Guarded by the send queue's lock.
    pub(super) batching: UnsafeCell<Batching>,
    pub options: QpOptions,
    /// Held while the kernel changes the state, so that we follow its changes in order.
    pub state: Mutex<ibv_qp_state>,
}

impl Body for Qp {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

impl Qp {
    pub fn finish(blank: Blank<Self>, pair: Option<QueuePair>, options: QpOptions) -> *mut ibv_qp {
        // SAFETY: nobody else has the object yet.
        super::batch::install(unsafe { &mut (*blank.header()).public }, &options);
        let receive = pair.as_ref().and_then(|pair| pair.receive.as_ref());
        let iwarp = receive.is_some_and(|queue| queue.has_second_doorbell());
        blank.finish(Self {
            post_send: post_send::entry(&options),
            post_recv: post_recv::entry(options.sharing, iwarp || options.stock_doorbells),
            pair,
            batching: UnsafeCell::new(Batching::new(&options)),
            options,
            state: Mutex::new(IBV_QPS_RESET),
        })
    }
}
