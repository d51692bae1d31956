//! The `ibv_wr_*` functions.

use std::ffi::{c_int, c_void};

use qedr_hsi::{Be32, MAX_INLINE_ROCE};
use rdma_core_sys::verbs::*;

use super::object::{Object, set_functions};
use super::outcome::refused;
use super::queues::Qp;
use super::work_request::{SGE_LIMIT, array};
use crate::hw::shuffle::Shuffle;
use crate::os::error::Refusal;
use crate::os::lock::{Lock, Resumed};
use crate::queue::batch::{Draft, Poster, Shape};
use crate::queue::request::{Operation, Remote, Request, refuse};

/// A QP, as the calls after `ibv_wr_start` receive it.
///
/// The man page has them made only by whoever started the batch. So if the send queue's lock is
/// open, it is the caller's. If it is not, they do nothing.
#[repr(transparent)]
pub struct OpenBatch<'a>(Object<'a, Qp>);

impl OpenBatch<'_> {
    /// As [`resume`](Self::resume), if that needs no call.
    #[inline(always)]
    fn try_resume(&mut self) -> Option<Resumed<'_, Poster>> {
        // SAFETY: an open lock is this caller's, and the result borrows its only `OpenBatch`.
        unsafe { self.0.body().pair().ok()?.send.try_resume() }
    }

    #[inline(always)]
    pub(super) fn resume(&mut self) -> Option<Resumed<'_, Poster>> {
        // SAFETY: an open lock is this caller's, and the result borrows its only `OpenBatch`.
        unsafe { self.0.body().pair().ok()?.send.resume() }
    }

    #[inline(always)]
    fn again(&mut self) -> OpenBatch<'_> {
        OpenBatch(self.0)
    }

    #[inline(always)]
    fn edit(mut self, change: impl FnOnce(&mut Draft) -> Result<(), Refusal>) {
        if let Some((batch, sender)) = self.resume().as_deref_mut().and_then(Poster::batch) {
            batch.edit(sender, change);
        }
    }

    /// Starts a request without a call, so that no register is saved. False if it did nothing.
    #[inline(always)]
    fn try_add(&mut self, operation: Operation) -> bool {
        let qp = self.0;
        let Some(mut poster) = self.try_resume() else { return false };
        let Some((batch, sender)) = poster.batch() else { return false };
        let has_way = batch.try_make_way(sender, operation.opcode());
        if has_way {
            batch.add(request(qp, operation));
        }
        has_way
    }

    /// A RESET between the two steps fails the batch, which then ignores its draft.
    #[inline(always)]
    fn add<V: Variant>(mut self, operation: Operation) {
        // SAFETY: `install` is given only a variant that this CPU can run.
        unsafe { V::STAGE_LATEST(self.again()) };
        let request = request(self.0, operation);
        if let Some((batch, _)) = self.resume().as_deref_mut().and_then(Poster::batch) {
            batch.add(request);
        }
    }
}

/// The `wr_id` and the flags are those that the owner of the batch has put in the QP.
#[inline(always)]
fn request(qp: Object<Qp>, operation: Operation) -> Request {
    let header = qp.header();
    // SAFETY: the QP is live, and only the batch's owner, which is the caller, writes these fields.
    let (wr_id, flags) = unsafe { ((*header).public.wr_id, (*header).public.wr_flags) };
    Request { wr_id, operation, flags, remote_srq: 0 }
}

/// The two functions that write inline data to the ring, compiled for some CPU.
pub(super) trait Variant {
    const STAGE_LATEST: unsafe extern "C" fn(OpenBatch);
    const COMPLETE: unsafe extern "C" fn(OpenBatch) -> c_int;
}

/// This CPU must be able to run `V`.
pub(super) fn install<V: Variant>(qp: &mut ibv_qp_ex) {
    set_functions! { qp:
        wr_start = start;
        wr_complete = V::COMPLETE;
        wr_abort = abort;
        wr_send = send::<V>;
        wr_send_imm = send_with_imm::<V>;
        wr_send_inv = send_with_inv::<V>;
        wr_rdma_write = write::<V>;
        wr_rdma_write_imm = write_with_imm::<V>;
        wr_rdma_read = read::<V>;
        wr_atomic_cmp_swp = compare_swap::<V>;
        wr_atomic_fetch_add = fetch_add::<V>;
        wr_set_sge = set_sge;
        wr_set_sge_list = set_sge_list;
        wr_set_inline_data = set_inline;
        wr_set_inline_data_list = set_inline_list;
        wr_set_xrc_srqn = set_remote_srq;
    }
}

extern "C" fn start(qp: Object<Qp>) {
    #[cold]
    #[inline(never)]
    extern "C" fn after_waiting(lock: &Lock<Poster>) {
        drop(lock.lock().keep_open());
    }
    let Ok(pair) = qp.pair() else { return };
    match pair.send.try_lock() {
        Some(poster) => drop(poster.keep_open()),
        None => after_waiting(&pair.send),
    }
}

#[inline(always)]
pub(super) fn stage_latest(mut open: OpenBatch, shuffle: impl Shuffle) {
    if let Some((batch, sender)) = open.resume().as_deref_mut().and_then(Poster::batch) {
        batch.stage_latest(sender, shuffle);
    }
}

/// Enters the lock of a batch that is one request of a common shape.
#[inline(always)]
pub(super) fn try_resume_single<'a>(
    open: &'a mut OpenBatch,
) -> Option<(Resumed<'a, Poster>, Shape)> {
    let mut poster = open.try_resume()?;
    let shape = poster.batch()?.0.single_shape()?;
    Some((poster, shape))
}

/// Ends such a batch.
#[inline(always)]
pub(super) fn complete_single<'a>(
    mut poster: Resumed<'a, Poster>,
    shape: Shape,
    shuffle: impl Shuffle,
    otherwise: impl FnOnce(Resumed<'a, Poster>) -> c_int,
) -> c_int {
    if let Some((batch, sender)) = poster.batch()
        && batch.try_complete(shape, sender, shuffle)
    {
        drop(poster.close());
        return 0;
    }
    otherwise(poster)
}

#[inline(always)]
pub(super) fn complete(poster: Option<Resumed<Poster>>, shuffle: impl Shuffle) -> c_int {
    let outcome = match poster.map(Resumed::close).as_deref_mut().and_then(Poster::batch) {
        Some((batch, sender)) => batch.complete(sender, shuffle),
        None => refuse(Refusal::OutOfOrder),
    };
    outcome.map_or_else(|refusal| refused("ibv_wr_complete", refusal.into()), |()| 0)
}

extern "C" fn abort(mut open: OpenBatch) {
    let mut poster = open.resume().map(Resumed::close);
    if let Some((batch, sender)) = poster.as_deref_mut().and_then(Poster::batch) {
        batch.abort(sender);
    }
}

/// Defines the functions that each start a request.
macro_rules! builders {
    ($($name:ident($($argument:ident: $type:ty),*) => $operation:expr;)*) => {$(
        extern "C" fn $name<V: Variant>(mut batch: OpenBatch $(, $argument: $type)*) {
            #[inline(never)]
            extern "C" fn after_any<V: Variant>(batch: OpenBatch $(, $argument: $type)*) {
                batch.add::<V>($operation);
            }
            if !batch.try_add($operation) {
                after_any::<V>(batch $(, $argument)*);
            }
        }
    )*};
}

builders! {
    send() => Operation::send();
    send_with_imm(immediate: u32) => Operation::send_with_imm(big_endian(immediate));
    send_with_inv(rkey: u32) => Operation::send_with_inv(rkey);
    write(rkey: u32, address: u64) => Operation::write(Remote { address, rkey });
    write_with_imm(rkey: u32, address: u64, immediate: u32) =>
        Operation::write_with_imm(Remote { address, rkey }, big_endian(immediate));
    read(rkey: u32, address: u64) => Operation::read(Remote { address, rkey });
    compare_swap(rkey: u32, address: u64, compare: u64, swap: u64) =>
        Operation::compare_swap(Remote { address, rkey }, compare, swap);
    fetch_add(rkey: u32, address: u64, add: u64) => Operation::fetch_add(Remote { address, rkey }, add);
}

#[inline(always)]
fn big_endian(immediate: u32) -> Be32 {
    zerocopy::transmute!(immediate)
}

extern "C" fn set_sge(mut batch: OpenBatch, lkey: u32, addr: u64, length: u32) {
    #[cold]
    #[inline(never)]
    extern "C" fn after_any(batch: OpenBatch, lkey: u32, addr: u64, length: u32) {
        batch.edit(|draft| draft.set_sges(&[ibv_sge { addr, length, lkey }]));
    }
    let set = |draft: &mut Draft| draft.set_sges(&[ibv_sge { addr, length, lkey }]);
    let mut poster = batch.try_resume();
    let draft = poster.as_deref_mut().and_then(|poster| poster.batch()?.0.draft());
    let is_set = draft.is_some_and(|draft| set(draft).is_ok());
    drop(poster);
    if !is_set {
        after_any(batch, lkey, addr, length);
    }
}

unsafe extern "C" fn set_sge_list(batch: OpenBatch, count: usize, list: *const ibv_sge) {
    // SAFETY: the program passes a list with its length, and it is copied before this returns.
    batch.edit(|draft| draft.set_sges(unsafe { array(list, count, SGE_LIMIT) }?));
}

const INLINE_LIMIT: (usize, Refusal) = (MAX_INLINE_ROCE, Refusal::InlineTooLong);

unsafe extern "C" fn set_inline(batch: OpenBatch, start: *mut c_void, length: usize) {
    // SAFETY: the program passes a buffer with its length, and it is copied before this returns.
    let data = unsafe { array(start.cast(), length, INLINE_LIMIT) };
    batch.edit(|draft| draft.set_inline([data].into_iter()));
}

unsafe extern "C" fn set_inline_list(batch: OpenBatch, count: usize, list: *const ibv_data_buf) {
    const MOST: usize = isize::MAX as usize / size_of::<ibv_data_buf>();
    // SAFETY: the program passes a list with its length, and each buffer in it with its own.
    batch.edit(|draft| unsafe {
        let pieces = array(list, count, (MOST, Refusal::InlineTooLong))?.iter();
        draft.set_inline(pieces.map(|piece| array(piece.addr.cast(), piece.length, INLINE_LIMIT)))
    });
}

extern "C" fn set_remote_srq(batch: OpenBatch, number: u32) {
    batch.edit(|draft| {
        draft.set_remote_srq(number);
        Ok(())
    });
}
