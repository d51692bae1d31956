//! The `ibv_wr_*` functions.

use std::ffi::{c_int, c_void};

use qedr_hsi::Be32;
use rdma_core_sys::verbs::*;
use zerocopy::transmute;

use super::{Qp, QpOptions, array, inline_bytes, sges};
use crate::dma::shuffle::{Portable, Shuffle, Vector};
use crate::error::Refusal;
use crate::ffi::object::Body;
use crate::ffi::refused;
use crate::queue::batch::Batch;
use crate::queue::request::{Operation, Remote, Request};
use crate::sync::{Held, Sharing};

type QpEx = *mut ibv_qp_ex;

/// What lasts from `ibv_wr_start` to the end of the batch. It borrows from the QP that it is in.
pub(super) struct Batching {
    held: Option<Held<'static>>,
    batch: Batch<'static>,
    stage_latest: unsafe extern "C" fn(QpEx),
}

impl Batching {
    pub fn new(options: &QpOptions) -> Self {
        let stage_latest =
            if options.vector.is_some() { vector::stage_latest } else { portable::stage_latest };
        Self { held: None, batch: Batch::default(), stage_latest }
    }
}

pub(super) fn install(qp: &mut ibv_qp_ex, options: &QpOptions) {
    let locked = options.sharing == Sharing::Threads;
    qp.wr_start = Some(if locked { start::<true> } else { start::<false> });
    qp.wr_complete = Some(match (locked, options.vector) {
        (true, Some(_)) => vector::complete::<true>,
        (false, Some(_)) => vector::complete::<false>,
        (true, None) => portable::complete::<true>,
        (false, None) => portable::complete::<false>,
    });
    qp.wr_abort = Some(abort);

    qp.wr_send = Some(send);
    qp.wr_send_imm = Some(send_with_imm);
    qp.wr_send_inv = Some(send_with_inv);
    qp.wr_rdma_write = Some(write);
    qp.wr_rdma_write_imm = Some(write_with_imm);
    qp.wr_rdma_read = Some(read);
    qp.wr_atomic_cmp_swp = Some(compare_swap);
    qp.wr_atomic_fetch_add = Some(fetch_add);

    qp.wr_set_sge = Some(set_sge);
    qp.wr_set_sge_list = Some(set_sge_list);
    qp.wr_set_inline_data = Some(set_inline);
    qp.wr_set_inline_data_list = Some(set_inline_list);
    qp.wr_set_xrc_srqn = Some(set_remote_srq);
}

macro_rules! variant {
    ($module:ident, $shuffle:expr $(, $features:meta)?) => {
        mod $module {
            use super::*;

            $(#[$features])?
            #[inline(never)]
            pub unsafe extern "C" fn stage_latest(qp: QpEx) {
                // SAFETY: the verb's contract, and `Batching::new` chose what this CPU can run.
                unsafe { batch(qp).stage_latest($shuffle) }
            }

            $(#[$features])?
            pub unsafe extern "C" fn complete<const LOCKED: bool>(qp: QpEx) -> c_int {
                // SAFETY: the verb's contract, and `install` chose what this CPU can run.
                unsafe {
                    if batch(qp).is_list() {
                        stage_latest(qp);
                    }
                    super::complete(qp, $shuffle, Sharing::new(LOCKED))
                }
            }
        }
    };
}

variant!(portable, Portable);
variant!(
    vector,
    Vector::detected(),
    cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))
);

#[inline(always)]
unsafe fn batching(qp: QpEx) -> *mut Batching {
    // SAFETY: the verb's contract.
    unsafe { Qp::of(qp.cast()) }.batching.get()
}

#[inline(always)]
unsafe fn batch<'a>(qp: QpEx) -> &'a mut Batch<'static> {
    // SAFETY: by the verb's contract this thread started the batch, and so holds the lock.
    unsafe { &mut (*batching(qp)).batch }
}

unsafe extern "C" fn start<const LOCKED: bool>(qp: QpEx) {
    // SAFETY: the verb's contract. The batch is touched only once the lock is held.
    unsafe {
        if let Some(pair) = &Qp::of(qp.cast()).pair {
            let (held, posting) = pair.send.begin(Sharing::new(LOCKED));
            // Any older guard is a batch that was never ended, and must not release our lock.
            (&raw mut (*batching(qp)).held).write(Some(held));
            batch(qp).start(posting);
        }
    }
}

#[inline(always)]
unsafe fn complete(qp: QpEx, shuffle: impl Shuffle, sharing: Sharing) -> c_int {
    // SAFETY: the verb's contract.
    let (held, outcome) =
        unsafe { ((*batching(qp)).held.take(), batch(qp).complete(shuffle, sharing)) };
    drop(held);
    outcome.map_or_else(|refusal| refused("ibv_wr_complete", refusal.into()), |()| 0)
}

unsafe extern "C" fn abort(qp: QpEx) {
    // SAFETY: the verb's contract.
    unsafe {
        let _held = (*batching(qp)).held.take();
        batch(qp).abort();
    }
}

#[inline(always)]
unsafe fn request(qp: QpEx, operation: Operation) -> Request {
    // SAFETY: the verb's contract.
    unsafe { Request { wr_id: (*qp).wr_id, operation, flags: (*qp).wr_flags, remote_srq: 0 } }
}

/// Defines the functions that each start a request.
macro_rules! builders {
    ($($name:ident($($argument:ident: $type:ty),*) => $operation:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: QpEx $(, $argument: $type)*) {
            // SAFETY: the verb's contract.
            unsafe {
                if !batch(qp).is_empty() {
                    ((*batching(qp)).stage_latest)(qp);
                }
                batch(qp).add(request(qp, $operation));
            }
        }
    )*};
}

builders! {
    send() => Operation::send();
    send_with_imm(immediate: u32) => Operation::send_with_imm(big_endian(immediate));
    send_with_inv(key: u32) => Operation::send_with_inv(key);
    write(key: u32, address: u64) => Operation::write(Remote { address, key });
    write_with_imm(key: u32, address: u64, immediate: u32) =>
        Operation::write_with_imm(Remote { address, key }, big_endian(immediate));
    read(key: u32, address: u64) => Operation::read(Remote { address, key });
    compare_swap(key: u32, address: u64, compare: u64, swap: u64) =>
        Operation::compare_swap(Remote { address, key }, compare, swap);
    fetch_add(key: u32, address: u64, add: u64) => Operation::fetch_add(Remote { address, key }, add);
}

#[inline(always)]
fn big_endian(immediate: u32) -> Be32 {
    transmute!(immediate)
}

unsafe extern "C" fn set_sge(qp: QpEx, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the verb's contract.
    unsafe { batch(qp) }.edit(|draft| draft.set_sges(&[ibv_sge { addr, length, lkey }]));
}

unsafe extern "C" fn set_sge_list(qp: QpEx, count: usize, list: *const ibv_sge) {
    // SAFETY: the verb's contract.
    unsafe { batch(qp).edit(|draft| draft.set_sges(sges(list, count)?)) };
}

unsafe extern "C" fn set_inline(qp: QpEx, start: *mut c_void, length: usize) {
    // SAFETY: the verb's contract.
    unsafe {
        batch(qp).edit(|draft| draft.set_inline([inline_bytes(start.cast(), length)].into_iter()))
    };
}

unsafe extern "C" fn set_inline_list(qp: QpEx, count: usize, list: *const ibv_data_buf) {
    const MOST: usize = isize::MAX as usize / size_of::<ibv_data_buf>();
    // SAFETY: the verb's contract.
    unsafe {
        batch(qp).edit(|draft| {
            let pieces = array(list, count, MOST, Refusal::InlineTooLong)?.iter();
            draft.set_inline(pieces.map(|piece| inline_bytes(piece.addr.cast(), piece.length)))
        });
    }
}

unsafe extern "C" fn set_remote_srq(qp: QpEx, number: u32) {
    // SAFETY: the verb's contract.
    unsafe { batch(qp) }.edit(|draft| {
        draft.set_remote_srq(number);
        Ok(())
    });
}
