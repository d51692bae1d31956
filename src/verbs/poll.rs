//! `ibv_poll_cq`, arming and events.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use rdma_core_sys::verbs::*;

use super::object::Object;
use super::outcome::refused_on_data_path;
use super::queues::Cq;
use crate::growth::GrowingCq;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::queue::cq::CompletionQueue;

/// A program that spins finds most polls empty, so this much takes no lock and saves no register.
///
/// # Safety
/// `completions` is NULL, or has room for `room` of them.
pub unsafe extern "C" fn poll_cq(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    let (rings, queue) = (&cq.rings, &*cq.rings.first.queue);
    // SAFETY: the arguments are the caller's own.
    unsafe {
        if rings.has_grown() {
            unlikely();
            return poll_each_ring(rings, room, completions);
        }
        if queue.is_empty() {
            return 0;
        }
        unlikely();
        poll_ring(queue, room, completions)
    }
}

/// # Safety
/// As for [`poll_cq`].
#[inline(never)]
unsafe extern "C" fn poll_ring(
    queue: &CompletionQueue,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    // SAFETY: the caller's promise.
    match unsafe { array_to_fill(room, completions) } {
        Ok(room) => queue.lock_and_poll(room) as c_int,
        Err(result) => result,
    }
}

/// For a CQ that has grown.
///
/// # Safety
/// As for [`poll_cq`].
#[inline(never)]
unsafe extern "C" fn poll_each_ring(
    rings: &GrowingCq,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    if rings.is_empty() {
        return 0;
    }
    // SAFETY: the caller's promise.
    unsafe { array_to_fill(room, completions) }
        .map_or_else(|result| result, |room| rings.poll(None, room) as c_int)
}

/// If there is no room, gives what the poll is to return.
///
/// # Safety
/// As for [`poll_cq`].
#[inline(always)]
unsafe fn array_to_fill<'a>(
    room: c_int,
    start: *mut ibv_wc,
) -> Result<&'a mut [MaybeUninit<ibv_wc>], c_int> {
    if room <= 0 || start.is_null() {
        unlikely();
        // This one verb returns a count, so its errors are negative.
        return Err(if room == 0 {
            0
        } else {
            -refused_on_data_path("ibv_poll_cq", Refusal::NullPointer)
        });
    }
    // SAFETY: the array is not NULL, so it has that room.
    Ok(unsafe { slice::from_raw_parts_mut(start.cast(), room as usize) })
}

pub extern "C" fn req_notify_cq(cq: Object<Cq>, solicited_only: c_int) -> c_int {
    cq.rings.arm(solicited_only != 0);
    0
}

/// libibverbs calls this from `ibv_get_cq_event`, once it has read an event.
pub extern "C" fn cq_event(cq: Object<Cq>) {
    cq.rings.read_event();
}
