//! Polling, by both interfaces, and arming.

use std::ffi::c_int;
use std::mem::{MaybeUninit, transmute};
use std::slice;

use rdma_core_sys::verbs::*;

use super::object::{INHERITED, Object};
use super::outcome::{UNKNOWN_MASK, refused};
use super::queues::Cq;
use crate::error::Error;
use crate::hw::cpu::unlikely;
use crate::hw::lock::{Guard, Lock};
use crate::queue::cq::{CompletionQueue, Current, Poller};

const NO_ARRAY: Error = Error::invalid("no array to fill");
const INSIDE_POLL: Error = Error::invalid("this thread has an extended poll open on the CQ");

/// # Safety
/// `completions` is NULL, or has room for `room` of them.
pub unsafe extern "C" fn poll_cq(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    if cq.queue.is_empty() {
        return 0;
    }
    // A program that spins finds most polls empty.
    unlikely();
    // SAFETY: the arguments are the caller's own.
    unsafe { if room == 1 { poll_one(cq, room, completions) } else { poll(cq, room, completions) } }
}

/// The functions that this jumps to are `extern "C"`, so it saves no register for them.
///
/// # Safety
/// As for [`poll_cq`], and `room` is 1.
#[inline(never)]
unsafe extern "C" fn poll_one(cq: Object<Cq>, room: c_int, completion: *mut ibv_wc) -> c_int {
    let queue = &*cq.body().queue;
    // SAFETY: the pointer is NULL or to room for one, whose contents do not matter.
    if let Some(slot) = unsafe { completion.cast::<MaybeUninit<ibv_wc>>().as_mut() }
        && let Some(mut poller) = queue.poller.try_lock_to_poll()
    {
        return match queue.try_poll_one(&mut poller, slot) {
            true => 1,
            false => poll_locked(queue, poller, slice::from_mut(slot)),
        };
    }
    // SAFETY: the arguments are the caller's own.
    unsafe { poll(cq, room, completion) }
}

/// # Safety
/// As for [`poll_cq`].
#[inline(never)]
unsafe extern "C" fn poll(cq: Object<Cq>, room: c_int, completions: *mut ibv_wc) -> c_int {
    if room <= 0 || completions.is_null() {
        return if room == 0 { 0 } else { refuse_poll(&NO_ARRAY) };
    }
    // SAFETY: the array is not NULL, so it has that room, and its contents do not matter.
    let completions: &mut [MaybeUninit<ibv_wc>] =
        unsafe { slice::from_raw_parts_mut(completions.cast(), room as usize) };
    let queue = &*cq.queue;
    match queue.poller.lock_to_poll() {
        Some(poller) => poll_locked(queue, poller, completions),
        None => refuse_poll(&INSIDE_POLL),
    }
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn poll_locked(
    queue: &CompletionQueue,
    mut poller: Guard<Poller>,
    completions: &mut [MaybeUninit<ibv_wc>],
) -> c_int {
    queue.poll(&mut poller, completions) as c_int
}

/// This one verb returns a count, so its errors are negative.
#[cold]
#[inline(never)]
extern "C" fn refuse_poll(error: &Error) -> c_int {
    -refused("ibv_poll_cq", *error)
}

pub extern "C" fn req_notify_cq(cq: Object<Cq>, solicited_only: c_int) -> c_int {
    if cq.is_inherited() {
        return refused("ibv_req_notify_cq", INHERITED);
    }
    cq.queue.arm(solicited_only != 0);
    0
}

pub extern "C" fn cq_event(cq: Object<Cq>) {
    cq.queue.read_event();
}

/// A CQ, as the calls after a successful `ibv_start_poll` receive it.
///
/// The man page has them made only by whoever started the poll. So if the CQ's lock is parked, it
/// is the caller's.
#[repr(transparent)]
struct OpenPoll<'a>(Object<'a, Cq>);

impl<'a> OpenPoll<'a> {
    #[inline(always)]
    fn lock(&self) -> &'a Lock<Poller> {
        // SAFETY: the calls of an open poll only resume the lock that `start_poll` took.
        unsafe { self.0.body().queue.poller.parking() }
    }

    #[inline(always)]
    fn current(&self) -> &Current {
        // SAFETY: only an extended poll writes this field, and the one that is open is the caller's.
        unsafe { &(*self.lock().as_ptr()).current }
    }
}

/// Gives a CQ its `ibv_cq_ex` functions.
pub fn install(cq: &mut ibv_cq_ex) {
    macro_rules! set {
        ($($field:ident = $function:expr;)*) => {$(
            // SAFETY: the function has the field's signature, with our types for the pointers.
            cq.$field = Some(unsafe { transmute($function as *const ()) });
        )*};
    }
    macro_rules! reader {
        ($type:ty, |$wc:ident| $value:expr) => {{
            extern "C" fn read(poll: OpenPoll) -> $type {
                let $wc = poll.current();
                $value
            }
            read
        }};
    }
    #[allow(clippy::missing_transmute_annotations, unused_unsafe)]
    {
        set! {
            start_poll = start_poll;
            next_poll = next_poll;
            end_poll = end_poll;
            read_opcode = reader!(ibv_wc_opcode, |wc| wc.opcode);
            read_vendor_err = reader!(u32, |_wc| 0);
            read_byte_len = reader!(u32, |wc| wc.byte_len);
            read_imm_data = read_imm_data;
            read_qp_num = reader!(u32, |wc| wc.qp_num);
            read_src_qp = reader!(u32, |wc| wc.src_qp);
            read_wc_flags = reader!(u32, |wc| wc.wc_flags);
            read_slid = reader!(u32, |_wc| 0);
            read_sl = reader!(u8, |_wc| 0);
            read_dlid_path_bits = reader!(u8, |_wc| 0);
        }
    }
}

extern "C" fn read_imm_data(poll: OpenPoll) -> u32 {
    // SAFETY: both members of the union are one integer.
    unsafe { poll.current().imm_or_rkey.imm_data }
}

extern "C" fn start_poll(cq: Object<Cq>, attributes: Option<&ibv_poll_cq_attr>) -> c_int {
    if attributes.is_some_and(|attributes| attributes.comp_mask != 0) {
        return refuse_start(&const { Error::unsupported(UNKNOWN_MASK) });
    }
    if cq.queue.is_empty() {
        return libc::ENOENT;
    }
    start_filled_poll(cq)
}

#[inline(never)]
extern "C" fn start_filled_poll(cq: Object<Cq>) -> c_int {
    let queue = &*cq.body().queue;
    let Some(mut poller) = queue.poller.try_lock_to_poll() else { return wait_to_start(cq) };
    if !queue.try_poll_next(&mut poller) {
        return start_at_any(cq, poller);
    }
    show_current(cq, &poller);
    poller.park();
    0
}

#[cold]
#[inline(never)]
extern "C" fn wait_to_start(cq: Object<Cq>) -> c_int {
    match cq.queue.poller.lock_to_poll() {
        Some(poller) => start_at_any(cq, poller),
        None => refuse_start(&INSIDE_POLL),
    }
}

#[cold]
#[inline(never)]
extern "C" fn refuse_start(error: &Error) -> c_int {
    refused("ibv_start_poll", *error)
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn start_at_any(cq: Object<Cq>, mut poller: Guard<Poller>) -> c_int {
    let status = advance_to_any(cq, &mut poller);
    if status == 0 {
        poller.park();
    }
    status
}

extern "C" fn next_poll(poll: OpenPoll) -> c_int {
    // SAFETY: the lock is this caller's, and this is the call's one reference to what it guards.
    let Some(poller) = (unsafe { poll.lock().parked() }) else { return libc::EINVAL };
    if !poll.0.queue.try_poll_next(poller) {
        return advance_to_any(poll.0, poller);
    }
    show_current(poll.0, poller);
    0
}

extern "C" fn end_poll(poll: OpenPoll) {
    // SAFETY: the lock is this caller's, and this is the call's one reference to what it guards.
    if let Some(poller) = unsafe { poll.lock().unpark() }
        && poll.0.queue.is_unsettled()
    {
        end_unsettled(poll.0, poller);
    }
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn end_unsettled(cq: Object<Cq>, mut poller: Guard<Poller>) {
    cq.queue.end_poll(&mut poller);
}

#[inline(never)]
extern "C" fn advance_to_any(cq: Object<Cq>, poller: &mut Poller) -> c_int {
    if !cq.queue.poll_next(poller) {
        return libc::ENOENT;
    }
    show_current(cq, poller);
    0
}

#[inline(always)]
fn show_current(cq: Object<Cq>, Poller { current, .. }: &Poller) {
    let header = cq.header();
    // SAFETY: the CQ is live, and the lock makes this the only poller, whose fields these are.
    unsafe { ((*header).wr_id, (*header).status) = (current.wr_id, current.status) };
}
