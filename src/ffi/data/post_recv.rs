//! `ibv_post_recv` and `ibv_post_srq_recv`, and the SRQ object.

use std::ffi::c_int;
use std::slice;
use std::sync::Arc;

use rdma_core_sys::provider;
use rdma_core_sys::verbs::{ibv_qp, ibv_recv_wr, ibv_srq};

use super::{Qp, accept, refuse_at, sges};
use crate::error::Refusal;
use crate::ffi::object::Body;
use crate::queue::receive::{ReceiveQueue, Receiving};
use crate::queue::shared_receive::SharedReceiveQueue;
use crate::sync::Sharing;

type Wr = *mut ibv_recv_wr;
pub(super) type Entry<Target = ibv_qp> = unsafe extern "C" fn(*mut Target, Wr, *mut Wr) -> c_int;

pub unsafe extern "C" fn post_recv(qp: *mut ibv_qp, wr: Wr, bad: *mut Wr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { (Qp::of(qp).post_recv)(qp, wr, bad) }
}

/// `unusual` is iWARP, or a doorbell for each receive.
pub(super) fn entry(sharing: Sharing, unusual: bool) -> Entry {
    match (sharing, unusual) {
        (Sharing::Threads, false) => post_usual::<true>,
        (Sharing::OneThread, false) => post_usual::<false>,
        (Sharing::Threads, true) => post_to_qp::<true, true>,
        (Sharing::OneThread, true) => post_to_qp::<false, true>,
    }
}

/// A lone receive with one SGE needs no loop, and so no registers saved. A refusal changes
/// nothing, so the general path can meet it again and report it.
unsafe extern "C" fn post_usual<const LOCKED: bool>(
    qp: *mut ibv_qp,
    wr: Wr,
    bad: *mut Wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        if let Some(request) = wr.as_ref()
            && request.next.is_null()
            && request.num_sge == 1
            && let Some(sge) = request.sg_list.as_ref()
            && let Some(queue) = receive_queue(Qp::of(qp))
        {
            let mut posting = queue.begin(Sharing::new(LOCKED), false);
            if posting.stage(request.wr_id, slice::from_ref(sge)).is_ok() {
                posting.post();
                return accept(bad);
            }
        }
        post_to_qp::<LOCKED, false>(qp, wr, bad)
    }
}

#[inline(always)]
fn receive_queue(qp: &Qp) -> Option<&ReceiveQueue> {
    qp.pair.as_ref()?.receive.as_ref()
}

#[inline(never)]
unsafe extern "C" fn post_to_qp<const LOCKED: bool, const UNUSUAL: bool>(
    qp: *mut ibv_qp,
    wr: Wr,
    bad: *mut Wr,
) -> c_int {
    const VERB: &str = "ibv_post_recv";
    // SAFETY: the verb's contract.
    unsafe {
        let qp = Qp::of(qp);
        let Some(queue) = receive_queue(qp) else {
            return refuse_at(VERB, wr, bad, Refusal::NoQueue);
        };
        let one_by_one = UNUSUAL && qp.options.stock_doorbells;
        post_list(VERB, queue.begin(Sharing::new(LOCKED), UNUSUAL), one_by_one, wr, bad)
    }
}

pub struct Srq {
    post: Entry<ibv_srq>,
    pub queue: SharedReceiveQueue,
    /// What the kernel calls it.
    pub id: u16,
    /// Keeps the SRQ's domain from being deallocated.
    _domain: Option<Arc<dyn Send + Sync>>,
}

impl Body for Srq {
    type Header = provider::Srq;
    type Public = ibv_srq;
}

impl Srq {
    pub fn new(
        queue: SharedReceiveQueue,
        id: u16,
        sharing: Sharing,
        domain: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        let post = match sharing {
            Sharing::Threads => post_to_srq::<true>,
            Sharing::OneThread => post_to_srq::<false>,
        };
        Self { post, queue, id, _domain: domain }
    }
}

pub unsafe extern "C" fn post_srq_recv(srq: *mut ibv_srq, wr: Wr, bad: *mut Wr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { (Srq::of(srq).post)(srq, wr, bad) }
}

unsafe extern "C" fn post_to_srq<const LOCKED: bool>(
    srq: *mut ibv_srq,
    wr: Wr,
    bad: *mut Wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let posting = Srq::of(srq).queue.begin(Sharing::new(LOCKED));
        post_list("ibv_post_srq_recv", posting, false, wr, bad)
    }
}

#[inline(always)]
unsafe fn post_list(
    verb: &str,
    mut posting: impl Receiving,
    one_by_one: bool,
    mut wr: Wr,
    bad: *mut Wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let outcome = loop {
            let Some(request) = wr.as_ref() else { break Ok(()) };
            let staged = match (request.num_sge, request.sg_list.is_null()) {
                // The usual case, with the loop over the SGEs folded away.
                (1, false) => posting.stage(request.wr_id, slice::from_ref(&*request.sg_list)),
                (count, _) => {
                    crate::queue::unlikely();
                    match sges(request.sg_list, count as usize) {
                        Ok(sges) => posting.stage(request.wr_id, sges),
                        Err(refusal) => Err(refusal),
                    }
                }
            };
            if staged.is_err() {
                break staged;
            }
            if one_by_one {
                posting.post();
            }
            wr = request.next;
        };
        posting.post();
        drop(posting);
        match outcome {
            Ok(()) => accept(bad),
            Err(refusal) => refuse_at(verb, wr, bad, refusal),
        }
    }
}
