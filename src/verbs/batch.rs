//! The `ibv_wr_*` functions: the newer way to post sends.
//!
//! A program calls `ibv_wr_start`, then for each request a *builder* such as `ibv_wr_send` and a
//! *setter* such as `ibv_wr_set_sge`, and at last `ibv_wr_complete`. That is a *batch*, and it posts
//! all of its requests or none. The send queue's lock is open from the first call to the last.

use std::ffi::{c_int, c_void};

use rdma_core_sys::verbs::*;

use super::drafts::{Draft, Drafts, Target};
use super::inline_data::bytes;
use super::object::{Object, set_functions};
use super::outcome::refused_on_data_path;
use super::post_send::post;
use super::queues::Qp;
use super::work_request::{BadWr, SGE_LIMIT, array};
use crate::os::error::Refusal;
use crate::os::lock::{Guard, Patience, Resumed};
use crate::queue::pair::QueuePair;
use crate::queue::send::SendQueue;

/// Gives a QP its `ibv_wr_*` functions.
pub fn install(qp: &mut ibv_qp_ex) {
    set_functions! { qp:
        wr_start = start;
        wr_complete = complete;
        wr_abort = abort;
        wr_send = send;
        wr_send_imm = send_with_imm;
        wr_send_inv = send_with_inv;
        wr_rdma_write = write;
        wr_rdma_write_imm = write_with_imm;
        wr_rdma_read = read;
        wr_atomic_cmp_swp = compare_swap;
        wr_atomic_fetch_add = fetch_add;
        wr_set_sge = set_sge;
        wr_set_sge_list = set_sge_list;
        wr_set_inline_data = set_inline;
        wr_set_inline_data_list = set_inline_list;
        wr_set_xrc_srqn = set_remote_srq;
    }
}

/// A QP, as the calls after `ibv_wr_start` receive it.
///
/// The man page has them made only by whoever started the batch, one at a time. So the drafts are
/// the caller's, and so is the send queue's lock if it is open.
#[repr(transparent)]
struct OpenBatch<'a>(Object<'a, Qp>);

impl<'a> OpenBatch<'a> {
    #[inline(always)]
    fn drafts(&mut self) -> Option<&mut Drafts> {
        // SAFETY: the drafts are this caller's, and the result borrows its only `OpenBatch`.
        self.0.body().batch.as_ref().map(|batch| unsafe { &mut *batch.0.get() })
    }

    /// Enters the send queue's lock, if the batch is open.
    #[inline(always)]
    fn resume(&self) -> Option<Resumed<'a, SendQueue>> {
        // SAFETY: an open lock is this caller's.
        unsafe { self.0.body().pair().ok()?.send.resume() }
    }

    /// Gives `work` the drafts, and the `queue` if there is one.
    #[inline(always)]
    fn with_target<R>(
        &mut self,
        queue: Option<&mut SendQueue>,
        work: impl FnOnce(&mut Drafts, Option<Target>) -> R,
    ) -> Option<R> {
        let qp = self.0.body();
        let (resets, inline_all) = (qp.pair().ok()?.resets(), &qp.inline_all);
        Some(work(self.drafts()?, queue.map(|queue| Target { queue, resets, inline_all })))
    }

    /// Starts a request, with the `wr_id` and the flags that the program has put in the QP.
    #[inline(always)]
    fn add(mut self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        let (header, Ok(pair)) = (self.0.header(), self.0.body().pair()) else { return };
        // SAFETY: the QP is live, and only the batch's owner, which is the caller, writes these.
        let (wr_id, flags) = unsafe { ((*header).public.wr_id, (*header).public.wr_flags) };
        let Some(drafts) = self.drafts() else { return };
        drafts.add(opcode, wr_id, flags, pair.resets()).map(operands);
        if drafts.is_full() {
            make_room(self);
        }
    }

    /// Changes the request that was started last.
    #[inline(always)]
    fn set(mut self, change: impl FnOnce(&mut Draft) -> Result<(), Refusal>) {
        if let Some(Err(refusal)) = self.drafts().map(|drafts| drafts.latest().and_then(change)) {
            fail(self, refusal);
        }
    }
}

#[inline(never)]
extern "C" fn make_room(mut batch: OpenBatch) {
    batch.with_target(batch.resume().as_deref_mut(), Drafts::make_room);
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn fail(mut batch: OpenBatch, refusal: Refusal) {
    batch.with_target(batch.resume().as_deref_mut(), |drafts, target| drafts.fail(target, refusal));
}

extern "C" fn start(qp: Object<Qp>) {
    if let Ok(pair) = qp.pair()
        && let Ok(queue) = pair.send.lock(Patience::Endless)
    {
        queue.keep_open();
        OpenBatch(qp).drafts().map(Drafts::start);
    }
}

extern "C" fn complete(mut batch: OpenBatch) -> c_int {
    let (qp, Some(queue)) = (batch.0.body(), batch.resume().map(Resumed::close)) else {
        return refused_on_data_path("ibv_wr_complete", Refusal::OutOfOrder);
    };
    let resets = qp.pair().map_or(0, QueuePair::resets);
    match batch.drafts().and_then(|drafts| drafts.lone_request(resets)) {
        Some(wr) => post(queue, wr, BadWr::OF_BATCH, &qp.inline_all),
        None => complete_list(batch, queue),
    }
}

#[inline(never)]
extern "C" fn complete_list(mut batch: OpenBatch, mut queue: Guard<SendQueue>) -> c_int {
    let outcome =
        batch.with_target(Some(&mut queue), |drafts, target| target.map(|it| drafts.complete(it)));
    drop(queue);
    match outcome.flatten().unwrap_or(Err(Refusal::NoQueue)) {
        Ok(()) => 0,
        Err(refusal) => refused_on_data_path("ibv_wr_complete", refusal),
    }
}

extern "C" fn abort(mut batch: OpenBatch) {
    let mut queue = batch.resume().map(Resumed::close);
    batch.with_target(queue.as_deref_mut(), |drafts, target| target.map(|it| drafts.abort(it)));
}

extern "C" fn send(batch: OpenBatch) {
    batch.add(IBV_WR_SEND, |_| {});
}

extern "C" fn send_with_imm(batch: OpenBatch, immediate: u32) {
    batch.add(IBV_WR_SEND_WITH_IMM, |wr| wr.__bindgen_anon_1.imm_data = immediate);
}

extern "C" fn send_with_inv(batch: OpenBatch, rkey: u32) {
    batch.add(IBV_WR_SEND_WITH_INV, |wr| wr.__bindgen_anon_1.invalidate_rkey = rkey);
}

extern "C" fn write(batch: OpenBatch, rkey: u32, address: u64) {
    batch.add(IBV_WR_RDMA_WRITE, |wr| aim_rdma(wr, rkey, address));
}

extern "C" fn write_with_imm(batch: OpenBatch, rkey: u32, address: u64, immediate: u32) {
    batch.add(IBV_WR_RDMA_WRITE_WITH_IMM, |wr| {
        aim_rdma(wr, rkey, address);
        wr.__bindgen_anon_1.imm_data = immediate;
    });
}

extern "C" fn read(batch: OpenBatch, rkey: u32, address: u64) {
    batch.add(IBV_WR_RDMA_READ, |wr| aim_rdma(wr, rkey, address));
}

extern "C" fn compare_swap(batch: OpenBatch, rkey: u32, address: u64, compare: u64, swap: u64) {
    batch.add(IBV_WR_ATOMIC_CMP_AND_SWP, |wr| aim_atomic(wr, rkey, address, compare, swap));
}

extern "C" fn fetch_add(batch: OpenBatch, rkey: u32, address: u64, add: u64) {
    batch.add(IBV_WR_ATOMIC_FETCH_AND_ADD, |wr| aim_atomic(wr, rkey, address, add, 0));
}

#[inline(always)]
fn aim_rdma(wr: &mut ibv_send_wr, rkey: u32, address: u64) {
    (wr.wr.rdma.rkey, wr.wr.rdma.remote_addr) = (rkey, address);
}

#[inline(always)]
fn aim_atomic(wr: &mut ibv_send_wr, rkey: u32, address: u64, compare_add: u64, swap: u64) {
    (wr.wr.atomic.rkey, wr.wr.atomic.remote_addr) = (rkey, address);
    (wr.wr.atomic.compare_add, wr.wr.atomic.swap) = (compare_add, swap);
}

extern "C" fn set_sge(batch: OpenBatch, lkey: u32, addr: u64, length: u32) {
    batch.set(|draft| draft.set_sges(&[ibv_sge { addr, length, lkey }]));
}

unsafe extern "C" fn set_sge_list(batch: OpenBatch, count: usize, list: *const ibv_sge) {
    // SAFETY: the program passes a list with its length, and it is copied before this returns.
    batch.set(|draft| draft.set_sges(unsafe { array(list, count, SGE_LIMIT) }?));
}

unsafe extern "C" fn set_inline(batch: OpenBatch, start: *mut c_void, length: usize) {
    // SAFETY: the program passes a buffer with its length, and it is copied before this returns.
    batch.set(|draft| draft.set_inline([unsafe { bytes(start.cast(), length) }].into_iter()));
}

unsafe extern "C" fn set_inline_list(batch: OpenBatch, count: usize, list: *const ibv_data_buf) {
    const MOST: usize = isize::MAX as usize / size_of::<ibv_data_buf>();
    // SAFETY: the program passes a list with its length, and each buffer in it with its own.
    batch.set(|draft| unsafe {
        let pieces = array(list, count, (MOST, Refusal::InlineTooLong))?.iter();
        draft.set_inline(pieces.map(|piece| bytes(piece.addr.cast(), piece.length)))
    });
}

extern "C" fn set_remote_srq(batch: OpenBatch, number: u32) {
    batch.set(|draft| {
        draft.wr.qp_type.xrc.remote_srqn = number;
        Ok(())
    });
}
