//! The variants of the posting functions: for each CPU, and for each common shape of request.
//!
//! A variant is the same code with something made constant, so that its branches fold away.

use std::ffi::c_int;

use rdma_core_sys::verbs::*;

use super::batch::{self, OpenBatch};
use super::object::Object;
use super::post_send::{
    Shape, lock_and_post_single, post_list, stage_one, stage_run, try_post_single,
};
use super::queues::Qp;
use super::work_request::{BadWr, OnlySge, SendWr};
use crate::hw::shuffle::{Portable, Vector};
use crate::os::cpu::unlikely;
use crate::os::lock::Resumed;
use crate::queue::batch::{Poster, Shape as DraftShape};
use crate::queue::inline::WORD_BYTES;

/// `ibv_post_send`, for a CPU with vector instructions or without.
pub fn post_send(cpu: Option<Vector>) -> *const () {
    if cpu.is_some() { post_send_by_shape as _ } else { portable::post_send as _ }
}

/// Gives a QP its `ibv_wr_*` functions.
pub fn install_batch(qp: &mut ibv_qp_ex, cpu: Option<Vector>) {
    match cpu {
        Some(_) => batch::install::<vector::Batches>(qp),
        None => batch::install::<portable::Batches>(qp),
    }
}

/// The most words of inline data for which each count has a function of its own.
const MOST_WORDS: usize = 8;

type PostSingle = unsafe extern "C" fn(Object<Qp>, &SendWr, BadWr<SendWr>, OnlySge) -> c_int;

/// For a request with one SGE: one that is not inline, each count of words, and any other length.
macro_rules! by_size {
    ($opcode:ident, $($words:literal)*) => {
        [post_single::<$opcode, false, 0>, $(post_single::<$opcode, true, $words>),*]
    };
}

/// By opcode. A read ignores the inline flag.
const POST_SINGLE: [[PostSingle; MOST_WORDS + 2]; 5] = [
    by_size!(IBV_WR_RDMA_WRITE, 1 2 3 4 5 6 7 8 0),
    by_size!(IBV_WR_RDMA_WRITE_WITH_IMM, 1 2 3 4 0 0 0 0 0),
    by_size!(IBV_WR_SEND, 1 2 3 4 5 6 7 8 0),
    by_size!(IBV_WR_SEND_WITH_IMM, 1 2 3 4 0 0 0 0 0),
    [post_single::<IBV_WR_RDMA_READ, false, 0>; MOST_WORDS + 2],
];

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))]
extern "C" fn post_send_by_shape(qp: Object<Qp>, wr: Option<&SendWr>, bad: BadWr<SendWr>) -> c_int {
    let Some(single) = wr.filter(|wr| wr.next().is_none()) else {
        return vector::post_send(qp, wr, bad);
    };
    let (Some(by_size), Some(sge)) = (POST_SINGLE.get(single.opcode() as usize), single.only_sge())
    else {
        unlikely();
        return vector::post_send(qp, wr, bad);
    };
    let [not_inline, by_words @ .., any_length] = by_size;
    // SAFETY: each needs the same CPU as this function, and is for the request's shape.
    unsafe {
        if !single.is_inline() {
            return not_inline(qp, single, bad, sge);
        }
        match by_words.get(sge.length().wrapping_sub(1) / WORD_BYTES) {
            Some(post) => post(qp, single, bad, sge),
            None => any_length(qp, single, bad, sge),
        }
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))]
extern "C" fn post_single<const OPCODE: u32, const IS_INLINE: bool, const WORDS: usize>(
    qp: Object<Qp>,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    sge: OnlySge,
) -> c_int {
    let shape = Shape { opcode: OPCODE, is_inline: IS_INLINE };
    if try_post_single(&qp, wr, (shape, WORDS), sge, Vector::enabled()) {
        return bad.accept();
    }
    post_single_slow::<OPCODE, IS_INLINE>(qp, wr, bad, sge)
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))]
#[cold]
#[inline(never)]
extern "C" fn post_single_slow<const OPCODE: u32, const IS_INLINE: bool>(
    qp: Object<Qp>,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    sge: OnlySge,
) -> c_int {
    let shape = Shape { opcode: OPCODE, is_inline: IS_INLINE };
    lock_and_post_single(&qp, (wr, shape, Ok(sge.list())), bad, Vector::enabled())
}

/// Compiles the general posting functions for one set of CPU features. In a list, each run of a
/// common shape gets a loop.
macro_rules! for_cpu {
    ($module:ident, $shuffle:expr $(, $features:meta)?) => {
        mod $module {
            use super::*;

            $(#[$features])?
            #[inline(never)]
            pub extern "C" fn post_send(qp: Object<Qp>, wr: Option<&SendWr>, bad: BadWr<SendWr>) -> c_int {
                match wr {
                    None => bad.accept(),
                    Some(wr) if wr.next().is_some() => list(qp, wr, bad),
                    Some(wr) => post_any_single(qp, wr, bad),
                }
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn post_any_single(qp: Object<Qp>, wr: &SendWr, bad: BadWr<SendWr>) -> c_int {
                lock_and_post_single(&qp, (wr, Shape::of(wr), wr.sges()), bad, $shuffle)
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn list(qp: Object<Qp>, head: &SendWr, bad: BadWr<SendWr>) -> c_int {
                let shuffle = $shuffle;
                post_list(&qp, head, bad, #[inline(always)] |staging, wr| {
                    let shape = |opcode, is_inline| Shape { opcode, is_inline };
                    match (wr.only_sge(), wr.opcode(), wr.is_inline()) {
                        (Some(_), IBV_WR_RDMA_WRITE, false) => stage_run(staging, wr, shape(IBV_WR_RDMA_WRITE, false), shuffle),
                        (Some(_), IBV_WR_RDMA_WRITE, true) => stage_run(staging, wr, shape(IBV_WR_RDMA_WRITE, true), shuffle),
                        (Some(_), IBV_WR_SEND, false) => stage_run(staging, wr, shape(IBV_WR_SEND, false), shuffle),
                        (Some(_), IBV_WR_SEND, true) => stage_run(staging, wr, shape(IBV_WR_SEND, true), shuffle),
                        _ => stage_one(staging, (wr, Shape::of(wr), wr.sges()), shuffle),
                    }
                })
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn stage_latest(batch: OpenBatch) {
                batch::stage_latest(batch, $shuffle);
            }

            $(#[$features])?
            extern "C" fn complete(mut open: OpenBatch) -> c_int {
                if let Some((poster, shape)) = batch::try_resume_single(&mut open) {
                    return match (shape.is_write, shape.is_inline) {
                        (true, true) => complete_single::<true, true>(poster),
                        (true, false) => complete_single::<true, false>(poster),
                        (false, true) => complete_single::<false, true>(poster),
                        (false, false) => complete_single::<false, false>(poster),
                    };
                }
                resume_and_complete(open)
            }

            $(#[$features])?
            #[inline(never)]
            #[allow(improper_ctypes_definitions)]
            extern "C" fn complete_single<const IS_WRITE: bool, const IS_INLINE: bool>(poster: Resumed<Poster>) -> c_int {
                let shape = DraftShape { is_write: IS_WRITE, is_inline: IS_INLINE };
                batch::complete_single(poster, shape, $shuffle, |poster| complete_slow(Some(poster)))
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn resume_and_complete(mut open: OpenBatch) -> c_int {
                complete_slow(open.resume())
            }

            $(#[$features])?
            #[inline(never)]
            #[allow(improper_ctypes_definitions)]
            extern "C" fn complete_slow(poster: Option<Resumed<Poster>>) -> c_int {
                batch::complete(poster, $shuffle)
            }

            pub struct Batches;

            impl batch::Variant for Batches {
                const STAGE_LATEST: unsafe extern "C" fn(OpenBatch) = stage_latest;
                const COMPLETE: unsafe extern "C" fn(OpenBatch) -> c_int = complete;
            }
        }
    };
}

for_cpu!(portable, Portable);
for_cpu!(
    vector,
    Vector::enabled(),
    cfg_attr(target_arch = "x86_64", target_feature(enable = "ssse3"))
);
