//! `ibv_poll_cq`, arming and events.

mod extended;

use std::ffi::c_int;
use std::marker::PhantomData;

use rdma_core_sys::verbs::*;

pub use self::extended::{Current, install};
use super::object::Object;
use super::outcome::refused;
use super::queues::Cq;
use crate::os::cpu::unlikely;
use crate::os::error::Error;
use crate::os::lock::Guard;
use crate::queue::cq::{CompletionQueue, CqState, Output, Single};

/// The program's array of completions.
struct Array<'a> {
    start: *mut ibv_wc,
    next: *mut ibv_wc,
    end: *mut ibv_wc,
    array: PhantomData<&'a mut [ibv_wc]>,
}

impl Array<'_> {
    /// # Safety
    /// `start` has room for `room` completions, of which `filled` are there already.
    #[inline(always)]
    unsafe fn new(start: *mut ibv_wc, filled: usize, room: usize) -> Self {
        // SAFETY: both are inside the array, or at its end.
        let (next, end) = unsafe { (start.add(filled), start.add(room)) };
        Self { start, next, end, array: PhantomData }
    }

    #[inline(always)]
    fn filled(&self) -> usize {
        // SAFETY: `next` is in the same array as `start`, and never before it.
        unsafe { self.next.offset_from_unsigned(self.start) }
    }
}

impl Output for Array<'_> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.next == self.end
    }

    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) -> bool {
        if self.is_full() {
            return false;
        }
        // SAFETY: `next` is before the array's end.
        unsafe {
            self.next.write(completion);
            self.next = self.next.add(1);
        }
        true
    }

    #[inline(always)]
    fn take_back(&mut self, completions: u32) {
        self.next = self.next.wrapping_sub(self.filled().min(completions as usize));
    }
}

/// # Safety
/// `completions` is NULL, or has room for `room` of them.
pub unsafe extern "C" fn poll_cq(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    if cq.rings.has_grown() {
        unlikely();
        // SAFETY: the arguments are the caller's own.
        return unsafe { poll_slowly(cq, room, completions) };
    }
    if cq.rings.first.queue.is_empty() {
        return 0;
    }
    // A program that spins finds most polls empty.
    unlikely();
    cq.rings.first.queue.prefetch_for_reply();
    // SAFETY: the arguments are the caller's own.
    unsafe {
        match room {
            1 if !completions.is_null() => poll_one(cq, completions),
            2.. if !completions.is_null() => poll_many(cq, room, completions),
            _ => poll_slowly(cq, room, completions),
        }
    }
}

/// The functions that this jumps to are `extern "C"`, so it saves no register for them.
///
/// # Safety
/// `completions` has room for `room` of them.
#[inline(never)]
unsafe extern "C" fn poll_many(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    let queue = &*cq.body().rings.first.queue;
    // SAFETY: the caller vouches for the array.
    unsafe {
        let Some(mut state) = queue.state.try_lock() else {
            return poll_slowly(cq, room, completions);
        };
        let mut array = Array::new(completions, 0, room as usize);
        if !queue.start_poll(&mut state, &mut array) {
            return finish(queue, state, completions, array.filled(), room as usize);
        }
        array.filled() as c_int
    }
}

/// # Safety
/// `completion` has room for one.
#[inline(never)]
unsafe extern "C" fn poll_one(cq: Object<Cq>, completion: *mut ibv_wc) -> c_int {
    let queue = &*cq.body().rings.first.queue;
    // SAFETY: the caller vouches for the room, to which one completion at most is written.
    unsafe {
        let Some(mut state) = queue.state.try_lock() else { return poll_slowly(cq, 1, completion) };
        let mut single = Single::new(|taken| completion.write(taken));
        queue.start_poll(&mut state, &mut single);
        if single.is_full() { 1 } else { finish(queue, state, completion, 0, 1) }
    }
}

/// # Safety
/// As for [`Array::new`].
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn finish(
    queue: &CompletionQueue,
    mut state: Guard<CqState>,
    completions: *mut ibv_wc,
    filled: usize,
    room: usize,
) -> c_int {
    // SAFETY: the caller vouches for the array.
    let mut array = unsafe { Array::new(completions, filled, room) };
    queue.finish_poll(&mut state, &mut array);
    array.filled() as c_int
}

/// For bad arguments, a lock that is taken, and a CQ that has grown.
///
/// # Safety
/// As for [`poll_cq`].
#[inline(never)]
unsafe extern "C" fn poll_slowly(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    if room == 0 || cq.rings.is_empty() {
        return 0;
    }
    if room < 0 || completions.is_null() {
        // This one verb returns a count, so its errors are negative.
        return -refused("ibv_poll_cq", Error::invalid("no array to fill"));
    }
    // SAFETY: the array is not NULL, so it has that room.
    let mut array = unsafe { Array::new(completions, 0, room as usize) };
    cq.rings.poll(None, &mut array);
    array.filled() as c_int
}

pub extern "C" fn req_notify_cq(cq: Object<Cq>, solicited_only: c_int) -> c_int {
    cq.rings.arm(solicited_only != 0);
    0
}

pub extern "C" fn cq_event(cq: Object<Cq>) {
    cq.rings.read_event();
}
