//! Asynchronous events: what the NIC reports about an object apart from its completions.
//!
//! The program reads them with `ibv_get_async_event`, and libibverbs shows each to us first. Two of
//! them change what a query must answer, which the kernel overlooks (`qedr_affiliated_event`).

use std::sync::atomic::Ordering::Relaxed;

use rdma_core_sys::verbs::{IBV_EVENT_SQ_DRAINED, IBV_EVENT_SRQ_LIMIT_REACHED, ibv_async_event};

use super::context::OpenContext;
use super::object::Object;
use super::queues::{Qp, Srq};

/// # Safety
/// `event` is one that libibverbs has just read from the kernel.
pub unsafe extern "C" fn async_event(context: OpenContext, event: &ibv_async_event) {
    // SAFETY: the event's type tells what kind of object it names. That object is live, as it
    // cannot be destroyed until the program has acknowledged the event.
    let _ = unsafe {
        match event.event_type {
            IBV_EVENT_SQ_DRAINED => Object::<Qp>::named(event.element.qp, context.raw())
                .map(|qp| qp.is_draining.store(false, Relaxed)),
            IBV_EVENT_SRQ_LIMIT_REACHED => Object::<Srq>::named(event.element.srq, context.raw())
                .map(|srq| srq.limit.store(0, Relaxed)),
            _ => Ok(()),
        }
    };
}
