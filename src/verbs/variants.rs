//! The variants of the posting functions: for each CPU, and for each common shape of request.
//!
//! A variant is the same code with something made constant, so that its branches fold away.

use std::ffi::c_int;

use qedr_hsi::{ELEMENT_BYTES, MAX_INLINE_ROCE};
use rdma_core_sys::verbs::{IBV_WR_RDMA_WRITE, IBV_WR_SEND, ibv_qp_ex};

use super::batch::{self, OpenBatch};
use super::object::Object;
use super::post_send::{
    Shape, lock_and_post_single, post_list, stage_one, stage_run, try_post_single,
};
use super::queues::Qp;
use super::work_request::{BadWr, OnlySge, SendWr};
use crate::hw::shuffle::{Portable, Vector};

/// `ibv_post_send`, for a CPU with vector instructions or without.
pub fn post_send(cpu: Option<Vector>) -> *const () {
    if cpu.is_some() { vector::post_send as _ } else { portable::post_send as _ }
}

/// Gives a QP its `ibv_wr_*` functions.
pub fn install_batch(qp: &mut ibv_qp_ex, cpu: Option<Vector>) {
    match cpu {
        Some(_) => batch::install::<vector::Batches>(qp),
        None => batch::install::<portable::Batches>(qp),
    }
}

/// Bounds on inline data. What fits one element needs no loop.
const SHORT: usize = ELEMENT_BYTES;
const LONG: usize = MAX_INLINE_ROCE;

/// Compiles the posting functions for one set of CPU features.
///
/// The commonest single requests each get a function in which the opcode and the number of SGEs are
/// constants, and in a list each run of them gets a loop.
macro_rules! for_cpu {
    ($module:ident, $shuffle:expr $(, $features:meta)?) => {
        mod $module {
            use super::*;

            $(#[$features])?
            pub extern "C" fn post_send(qp: Object<Qp>, wr: Option<&SendWr>, bad: BadWr<SendWr>) -> c_int {
                let Some(wr) = wr else { return bad.accept() };
                if wr.next().is_some() {
                    return list(qp, wr, bad);
                }
                let Some(sge) = wr.only_sge() else { return post_any_single(qp, wr, bad) };
                match (wr.opcode(), wr.is_inline(), sge.length()) {
                    (IBV_WR_RDMA_WRITE, false, _) => post_single::<IBV_WR_RDMA_WRITE, 0>(qp, wr, bad, sge),
                    (IBV_WR_RDMA_WRITE, true, ..=SHORT) => post_single::<IBV_WR_RDMA_WRITE, SHORT>(qp, wr, bad, sge),
                    (IBV_WR_RDMA_WRITE, true, _) => post_single::<IBV_WR_RDMA_WRITE, LONG>(qp, wr, bad, sge),
                    (IBV_WR_SEND, false, _) => post_single::<IBV_WR_SEND, 0>(qp, wr, bad, sge),
                    (IBV_WR_SEND, true, ..=SHORT) => post_single::<IBV_WR_SEND, SHORT>(qp, wr, bad, sge),
                    (IBV_WR_SEND, true, _) => post_single::<IBV_WR_SEND, LONG>(qp, wr, bad, sge),
                    _ => post_any_single(qp, wr, bad),
                }
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn post_single<const OPCODE: u32, const INLINE: usize>(
                qp: Object<Qp>,
                wr: &SendWr,
                bad: BadWr<SendWr>,
                sge: OnlySge,
            ) -> c_int {
                let shape = Shape { opcode: OPCODE, inline: INLINE };
                if try_post_single(&qp, wr, shape, sge, $shuffle) {
                    return bad.accept();
                }
                post_single_slow::<OPCODE, INLINE>(qp, wr, bad, sge)
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn post_single_slow<const OPCODE: u32, const INLINE: usize>(
                qp: Object<Qp>,
                wr: &SendWr,
                bad: BadWr<SendWr>,
                sge: OnlySge,
            ) -> c_int {
                let shape = Shape { opcode: OPCODE, inline: INLINE };
                lock_and_post_single(&qp, (wr, shape, Ok(sge.list())), bad, $shuffle)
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
                    let shape = |opcode, inline| Shape { opcode, inline };
                    match (wr.only_sge(), wr.opcode(), wr.is_inline()) {
                        (Some(_), IBV_WR_RDMA_WRITE, false) => stage_run(staging, wr, shape(IBV_WR_RDMA_WRITE, 0), shuffle),
                        (Some(_), IBV_WR_RDMA_WRITE, true) => stage_run(staging, wr, shape(IBV_WR_RDMA_WRITE, LONG), shuffle),
                        (Some(_), IBV_WR_SEND, false) => stage_run(staging, wr, shape(IBV_WR_SEND, 0), shuffle),
                        (Some(_), IBV_WR_SEND, true) => stage_run(staging, wr, shape(IBV_WR_SEND, LONG), shuffle),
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
            extern "C" fn complete(mut batch: OpenBatch) -> c_int {
                if batch::try_complete(&mut batch, $shuffle) { 0 } else { complete_slow(batch) }
            }

            $(#[$features])?
            #[inline(never)]
            extern "C" fn complete_slow(batch: OpenBatch) -> c_int {
                batch::complete(batch, $shuffle)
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
