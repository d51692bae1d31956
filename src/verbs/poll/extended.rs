//! `ibv_start_poll`, and the calls that follow it. The CQ's lock is open from the first to the last.

use std::cell::Cell;
use std::ffi::c_int;

use rdma_core_sys::verbs::*;

use crate::os::error::Error;
use crate::os::lock::{Guard, Lock, Resumed};
use crate::queue::cq::{CqState, Output, Single};
use crate::verbs::object::{Object, set_functions};
use crate::verbs::outcome::{UNKNOWN_MASK, refused};
use crate::verbs::queues::Cq;

/// The completion that an extended poll is at, without the fields that are in the CQ's header or are
/// always zero. It belongs to whoever has the poll open, and no control verb touches it.
#[derive(Default)]
#[repr(C)]
pub struct Current {
    opcode: Cell<ibv_wc_opcode>,
    byte_len: Cell<u32>,
    imm_or_rkey: Cell<u32>,
    qp_num: Cell<u32>,
    src_qp: Cell<u32>,
    wc_flags: Cell<u32>,
}

/// Only the holder of the CQ's lock calls this.
#[inline(always)]
fn show(cq: Object<Cq>, completion: ibv_wc) {
    let (header, current) = (cq.header(), &cq.current);
    // SAFETY: the CQ is live, and the lock makes this the only poller, whose fields these are. Both
    // members of the union are one integer.
    unsafe {
        ((*header).wr_id, (*header).status) = (completion.wr_id, completion.status);
        current.imm_or_rkey.set(completion.__bindgen_anon_1.imm_data);
    }
    current.opcode.set(completion.opcode);
    current.byte_len.set(completion.byte_len);
    current.qp_num.set(completion.qp_num);
    current.src_qp.set(completion.src_qp);
    current.wc_flags.set(completion.wc_flags);
}

/// A CQ, as the calls after a successful `ibv_start_poll` receive it.
///
/// The man page has them made only by whoever started the poll. So if the CQ's lock is open, it is
/// the caller's.
#[repr(transparent)]
struct OpenPoll<'a>(Object<'a, Cq>);

#[inline(always)]
fn lock<'a>(cq: Object<'a, Cq>) -> &'a Lock<CqState> {
    &cq.body().rings.first.queue.state
}

/// Gives a CQ its `ibv_cq_ex` functions.
pub fn install(cq: &mut ibv_cq_ex) {
    macro_rules! reader {
        ($type:ty, |$wc:ident| $value:expr) => {{
            extern "C" fn read(poll: OpenPoll) -> $type {
                let $wc = &poll.0.current;
                $value
            }
            read
        }};
    }
    set_functions! { cq:
        start_poll = start_poll;
        next_poll = next_poll;
        end_poll = end_poll;
        read_opcode = reader!(ibv_wc_opcode, |wc| wc.opcode.get());
        read_vendor_err = reader!(u32, |_wc| 0);
        read_byte_len = reader!(u32, |wc| wc.byte_len.get());
        read_imm_data = reader!(u32, |wc| wc.imm_or_rkey.get());
        read_qp_num = reader!(u32, |wc| wc.qp_num.get());
        read_src_qp = reader!(u32, |wc| wc.src_qp.get());
        read_wc_flags = reader!(u32, |wc| wc.wc_flags.get());
        read_slid = reader!(u32, |_wc| 0);
        read_sl = reader!(u8, |_wc| 0);
        read_dlid_path_bits = reader!(u8, |_wc| 0);
    }
}

extern "C" fn start_poll(cq: Object<Cq>, attributes: Option<&ibv_poll_cq_attr>) -> c_int {
    if attributes.is_some_and(|attributes| attributes.comp_mask != 0) {
        return refuse_mask();
    }
    if cq.rings.has_grown() {
        return start_slowly(cq);
    }
    if cq.rings.first.queue.is_empty() {
        return libc::ENOENT;
    }
    start_filled_poll(cq)
}

#[cold]
#[inline(never)]
extern "C" fn refuse_mask() -> c_int {
    refused("ibv_start_poll", Error::unsupported(UNKNOWN_MASK))
}

#[inline(never)]
extern "C" fn start_filled_poll(cq: Object<Cq>) -> c_int {
    let Some(mut state) = lock(cq).try_lock() else { return start_slowly(cq) };
    if !try_advance(cq, &mut state) {
        return start_locked(cq, state);
    }
    drop(state.keep_open());
    0
}

#[inline(never)]
extern "C" fn start_slowly(cq: Object<Cq>) -> c_int {
    if cq.rings.is_empty() { libc::ENOENT } else { start_locked(cq, lock(cq).lock()) }
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn start_locked(cq: Object<Cq>, mut state: Guard<CqState>) -> c_int {
    let status = advance(cq, &mut state);
    if status == 0 {
        drop(state.keep_open());
    }
    status
}

extern "C" fn next_poll(poll: OpenPoll) -> c_int {
    // SAFETY: an open lock is this caller's, and this is its one call.
    let Some(mut state) = (unsafe { lock(poll.0).try_resume() }) else { return next_slowly(poll) };
    if poll.0.rings.has_grown() || !try_advance(poll.0, &mut state) {
        return next_locked(poll.0, state);
    }
    0
}

#[cold]
#[inline(never)]
extern "C" fn next_slowly(poll: OpenPoll) -> c_int {
    // SAFETY: an open lock is this caller's, and this is its one call.
    unsafe { lock(poll.0).resume() }.map_or(libc::EINVAL, |state| next_locked(poll.0, state))
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn next_locked(cq: Object<Cq>, mut state: Resumed<CqState>) -> c_int {
    if cq.rings.is_empty() { libc::ENOENT } else { advance(cq, &mut state) }
}

extern "C" fn end_poll(poll: OpenPoll) {
    // SAFETY: an open lock is this caller's, and this is its one call.
    unsafe { lock(poll.0).close() }
}

/// Shows the next completion, if there is one and that needs no call.
#[inline(always)]
fn try_advance(cq: Object<Cq>, state: &mut CqState) -> bool {
    let mut shown = Single::new(
        #[inline(always)]
        |completion| show(cq, completion),
    );
    cq.rings.first.queue.start_poll(state, &mut shown);
    shown.is_full()
}

fn advance(cq: Object<Cq>, state: &mut CqState) -> c_int {
    let mut shown = Single::new(
        #[inline(always)]
        |completion| show(cq, completion),
    );
    cq.rings.poll(Some(state), &mut shown);
    if shown.is_full() { 0 } else { libc::ENOENT }
}
