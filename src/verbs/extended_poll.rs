//! The newer way to poll: `ibv_start_poll`, `ibv_next_poll` and `ibv_end_poll`.
//!
//! Each of the first two takes one completion, whose fields the program then asks for one by one.
//! The CQ's lock is open from the first call to the last.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use rdma_core_sys::verbs::*;

use super::object::{Object, set_functions};
use super::outcome::refused_on_data_path;
use super::queues::Cq;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::lock::Patience;
use crate::queue::cq::{CompletionQueue, CqState};

/// Gives a CQ its `ibv_cq_ex` functions.
pub fn install(cq: &mut ibv_cq_ex) {
    macro_rules! reader {
        ($type:ty, $($field:ident).+) => {{
            extern "C" fn read(poll: OpenPoll) -> $type {
                // SAFETY: the completion is this caller's, and every field of it is an integer.
                unsafe { (*poll.0.current.get()).$($field).+.into() }
            }
            read
        }};
    }
    set_functions! { cq:
        start_poll = start_poll;
        next_poll = next_poll;
        end_poll = end_poll;
        read_opcode = reader!(ibv_wc_opcode, opcode);
        read_vendor_err = reader!(u32, vendor_err);
        read_byte_len = reader!(u32, byte_len);
        read_imm_data = reader!(u32, __bindgen_anon_1.imm_data);
        read_qp_num = reader!(u32, qp_num);
        read_src_qp = reader!(u32, src_qp);
        read_wc_flags = reader!(u32, wc_flags);
        read_slid = reader!(u32, slid);
        read_sl = reader!(u8, sl);
        read_dlid_path_bits = reader!(u8, dlid_path_bits);
    }
}

/// A CQ, as the calls after a successful `ibv_start_poll` receive it.
///
/// The man page has them made only by whoever started the poll, one at a time. So if the CQ's lock
/// is open, it is the caller's.
#[repr(transparent)]
struct OpenPoll<'a>(Object<'a, Cq>);

/// For a CQ that has grown, the first ring's lock stands for all.
#[inline(always)]
fn first_ring<'a>(cq: Object<'a, Cq>) -> &'a CompletionQueue {
    &cq.body().rings.first.queue
}

#[inline(always)]
fn is_surely_empty(cq: Object<Cq>) -> bool {
    !cq.rings.has_grown() && first_ring(cq).is_empty()
}

extern "C" fn start_poll(cq: Object<Cq>, attributes: Option<&ibv_poll_cq_attr>) -> c_int {
    if attributes.is_some_and(|attributes| attributes.comp_mask != 0) {
        return refused_on_data_path("ibv_start_poll", Refusal::UnknownMask);
    }
    if is_surely_empty(cq) { libc::ENOENT } else { lock_and_start(cq) }
}

#[inline(never)]
extern "C" fn lock_and_start(cq: Object<Cq>) -> c_int {
    if cq.rings.has_grown() && cq.rings.is_empty() {
        return libc::ENOENT;
    }
    let ring = first_ring(cq);
    let Ok(mut state) = ring.state.lock(Patience::Long) else { return libc::ENOENT };
    // SAFETY: this is the CQ's lock, and no poll is open.
    let status = unsafe { advance(cq, ring, &mut state) };
    if status == 0 {
        state.keep_open();
    }
    status
}

extern "C" fn next_poll(poll: OpenPoll) -> c_int {
    // SAFETY: an open lock is this caller's, and so is the poll.
    unsafe {
        let ring = first_ring(poll.0);
        ring.state.resume().map_or(
            libc::EINVAL,
            #[inline(always)]
            |mut state| advance(poll.0, ring, &mut state),
        )
    }
}

extern "C" fn end_poll(poll: OpenPoll) {
    // SAFETY: an open lock is this caller's.
    unsafe { first_ring(poll.0).state.close() }
}

/// Makes the next completion the current one.
///
/// # Safety
/// `ring` is the CQ's first, `state` is from its lock, and no other caller has a poll open on it.
#[inline(always)]
unsafe fn advance(cq: Object<Cq>, ring: &CompletionQueue, state: &mut CqState) -> c_int {
    let (current, header) = (cq.current.get(), cq.header());
    // SAFETY: the current completion is the caller's, and a poll writes only whole ones.
    let room = slice::from_mut(unsafe { &mut *current.cast::<MaybeUninit<ibv_wc>>() });
    let taken = match cq.rings.has_grown() {
        false => ring.poll(state, room),
        true => (unlikely(), cq.rings.poll(Some(state), room)).1,
    };
    if taken == 0 {
        return libc::ENOENT;
    }
    // SAFETY: the CQ is live, and these two fields of its header are the poller's too.
    unsafe { ((*header).wr_id, (*header).status) = ((*current).wr_id, (*current).status) };
    0
}
