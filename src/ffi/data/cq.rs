//! The CQ object, and its two polling interfaces.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use rdma_core_sys::verbs::*;

use crate::dma::Lookup;
use crate::error::Error;
use crate::ffi::object::{Blank, Body};
use crate::ffi::refused;
use crate::queue::completion::{CompletionQueue, Queues};
use crate::sync::Sharing;

type CqEx = *mut ibv_cq_ex;

pub struct Cq {
    pub queue: Arc<CompletionQueue>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    sharing: Sharing,
    /// From `ibv_start_poll` to `ibv_end_poll`: the poller's lock, which guards these two fields.
    lookup: UnsafeCell<Option<Lookup<'static, Queues>>>,
    current: UnsafeCell<ibv_wc>,
    /// Keeps the CQ's parent domain from being deallocated.
    _domain: Option<Arc<dyn Send + Sync>>,
}

impl Body for Cq {
    type Header = ibv_cq_ex;
    type Public = ibv_cq;
}

/// Makes the `ibv_wc_read_*` function for a field of the current completion.
macro_rules! reader {
    ($type:ty, |$completion:ident| $value:expr) => {{
        unsafe extern "C" fn read(cq: CqEx) -> $type {
            // SAFETY: by the verb's contract this thread is polling. The union is one integer.
            unsafe {
                let $completion = &*Cq::of(cq.cast()).current.get();
                $value
            }
        }
        Some(read)
    }};
}

impl Cq {
    /// Every CQ is an extended one too.
    pub fn finish(
        blank: Blank<Self>,
        queue: Arc<CompletionQueue>,
        sharing: Sharing,
        domain: Option<Arc<dyn Send + Sync>>,
    ) -> *mut ibv_cq {
        let locked = sharing == Sharing::Threads;
        // SAFETY: nobody else has the object yet.
        let header = unsafe { &mut *blank.header() };
        header.cqe = queue.depth() as c_int;
        header.start_poll = Some(if locked { start_poll::<true> } else { start_poll::<false> });
        header.next_poll = Some(next_poll);
        header.end_poll = Some(if locked { end_poll::<true> } else { end_poll::<false> });
        header.read_opcode = reader!(ibv_wc_opcode, |wc| wc.opcode);
        header.read_vendor_err = reader!(u32, |wc| wc.vendor_err);
        header.read_byte_len = reader!(u32, |wc| wc.byte_len);
        header.read_imm_data = reader!(u32, |wc| wc.__bindgen_anon_1.imm_data);
        header.read_qp_num = reader!(u32, |wc| wc.qp_num);
        header.read_src_qp = reader!(u32, |wc| wc.src_qp);
        header.read_wc_flags = reader!(u32, |wc| wc.wc_flags);
        header.read_slid = reader!(u32, |wc| wc.slid.into());
        header.read_sl = reader!(u8, |wc| wc.sl);
        header.read_dlid_path_bits = reader!(u8, |wc| wc.dlid_path_bits);
        let poll = if locked { poll::<true> } else { poll::<false> };
        let (lookup, current) = Default::default();
        blank.finish(Self { queue, poll, sharing, lookup, current, _domain: domain })
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let ours = Cq::of(cq);
        if ours.queue.is_empty() {
            return 0;
        }
        // A program that spins finds most polls empty.
        crate::queue::unlikely();
        (ours.poll)(cq, room, completions)
    }
}

unsafe extern "C" fn poll<const LOCKED: bool>(
    cq: *mut ibv_cq,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    if room <= 0 || completions.is_null() {
        return no_room(room);
    }
    let sharing = Sharing::new(LOCKED);
    // SAFETY: the verb's contract, which for an unlocked CQ includes one thread at a time.
    let (queue, lookup, completions) = unsafe {
        let queue = &*Cq::of(cq).queue;
        let completions = slice::from_raw_parts_mut(completions.cast(), room as usize);
        (queue, queue.handles.enter(sharing), completions)
    };
    let count = queue.poll(&lookup, completions);
    queue.report_if_due(sharing);
    count as c_int
}

#[cold]
fn no_room(room: c_int) -> c_int {
    // This one verb returns a count, so its errors are negative.
    if room == 0 { 0 } else { -refused("ibv_poll_cq", Error::invalid("no array to fill")) }
}

unsafe extern "C" fn start_poll<const LOCKED: bool>(
    cq: CqEx,
    attributes: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the verb's contract. `lookup` is touched only with the lock held, and borrows from
    // the queue, which the CQ keeps alive.
    unsafe {
        if attributes.as_ref().is_some_and(|attributes| attributes.comp_mask != 0) {
            return refused("ibv_start_poll", Error::unsupported("unknown comp_mask bits"));
        }
        let ours = Cq::of(cq.cast());
        if ours.queue.is_empty() {
            return libc::ENOENT;
        }
        let lookup = ours.queue.handles.enter(Sharing::new(LOCKED));
        let status = advance(cq, ours, &lookup);
        if status == 0 {
            ours.lookup.get().write(Some(lookup));
        } else {
            // There will be no `ibv_end_poll`, and CQEs may have been skipped.
            ours.queue.report_if_due(Sharing::new(LOCKED));
        }
        status
    }
}

unsafe extern "C" fn next_poll(cq: CqEx) -> c_int {
    // SAFETY: by the verb's contract this thread started the poll.
    unsafe {
        let ours = Cq::of(cq.cast());
        let Some(lookup) = &*ours.lookup.get() else { return libc::EINVAL };
        let status = advance(cq, ours, lookup);
        // A program may post as it polls, and never reach the end.
        ours.queue.report_if_due(ours.sharing);
        status
    }
}

unsafe extern "C" fn end_poll<const LOCKED: bool>(cq: CqEx) {
    // SAFETY: by the verb's contract this thread started the poll.
    unsafe {
        let ours = Cq::of(cq.cast());
        let _lookup = (*ours.lookup.get()).take();
        ours.queue.report_if_due(Sharing::new(LOCKED));
    }
}

#[inline(always)]
unsafe fn advance(cq: CqEx, ours: &Cq, lookup: &Lookup<Queues>) -> c_int {
    // SAFETY: `lookup` makes this the only poller, and `poll` writes nothing but whole completions.
    unsafe {
        let current = ours.current.get();
        if ours.queue.poll(lookup, slice::from_mut(&mut *current.cast::<MaybeUninit<ibv_wc>>()))
            == 0
        {
            return libc::ENOENT;
        }
        ((*cq).wr_id, (*cq).status) = ((*current).wr_id, (*current).status);
    }
    0
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the verb's contract.
    let cq = unsafe { Cq::of(cq) };
    cq.queue.arm(solicited_only != 0, cq.sharing);
    0
}

pub unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: libibverbs passes the CQ that the kernel named.
    unsafe { Cq::of(cq) }.queue.disarm();
}
