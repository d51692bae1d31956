//! The data path's entry points, and the objects that they take. None of it needs libibverbs.
//!
//! Each entry point has a variant for each way of sharing and of shuffling bytes. An object holds
//! pointers to the ones that it was created for.

mod batch;
mod cq;
mod post_recv;
mod post_send;
mod qp;

use std::ffi::c_int;

pub use cq::{Cq, cq_event, poll_cq, req_notify_cq};
pub use post_recv::{Srq, post_recv, post_srq_recv};
pub use post_send::post_send;
pub use qp::{Qp, QpOptions};

use crate::error::Refusal;
use crate::queue::request::refuse;

/// The caller's array of `count` items, which may be NULL if it is empty.
#[inline(always)]
unsafe fn array<'a, T>(
    start: *const T,
    count: usize,
    limit: usize,
    too_many: Refusal,
) -> Result<&'a [T], Refusal> {
    if count == 0 {
        Ok(&[])
    } else if count > limit {
        refuse(too_many)
    } else if start.is_null() {
        refuse(Refusal::NullPointer)
    } else {
        // SAFETY: the verb's contract.
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }
}

/// A request's SGEs. A negative count becomes one that is too large.
#[inline(always)]
unsafe fn sges<'a>(
    list: *const rdma_core_sys::verbs::ibv_sge,
    count: usize,
) -> Result<&'a [rdma_core_sys::verbs::ibv_sge], Refusal> {
    // SAFETY: the verb's contract.
    unsafe { array(list, count, qedr_hsi::MAX_SGES, Refusal::SgeCount) }
}

#[inline(always)]
unsafe fn inline_bytes<'a>(start: *const u8, length: usize) -> Result<&'a [u8], Refusal> {
    // SAFETY: the verb's contract.
    unsafe { array(start, length, qedr_hsi::MAX_INLINE_ROCE, Refusal::InlineTooLong) }
}

/// Ends a post at `request`.
#[cold]
#[inline(never)]
unsafe fn refuse_at<T>(verb: &str, request: *mut T, bad: *mut *mut T, refusal: Refusal) -> c_int {
    // SAFETY: the verb's contract.
    if let Some(bad) = unsafe { bad.as_mut() } {
        *bad = request;
    }
    super::refused(verb, refusal.into())
}

/// Ends a post of a whole list. Programs that grew up with the stock provider may look at `bad`.
#[inline(always)]
unsafe fn accept<T>(bad: *mut *mut T) -> c_int {
    // SAFETY: the verb's contract.
    if let Some(bad) = unsafe { bad.as_mut() } {
        *bad = std::ptr::null_mut();
    }
    0
}
