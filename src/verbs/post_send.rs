//! `ibv_post_send`. It takes the lock, reads the program's request, and calls [`SendQueue::post`].
//!
//! That function is compiled many times over: for each opcode, and for each common size. In each
//! copy those are constants, so its tests of them fold away and its loops unroll. The copies differ
//! in nothing else.
//!
//! Each step here ends by handing the lock to the next, which the compiler turns into a jump. So
//! only the last step has to save any registers.

#![allow(improper_ctypes_definitions)]

use std::ffi::c_int;

use qedr_hsi::MAX_SGES;
use rdma_core_sys::verbs::*;

use super::inline_data::{Buffer, Data, InlineAll};
use super::object::Object;
use super::queues::Qp;
use super::send_list::{post_staged, stage_list};
use super::work_request::{BadWr, SendWr};
use crate::os::error::Refusal;
use crate::os::lock::{Guard, Patience};
use crate::queue::inline::{InlineData, WORD_BYTES};
use crate::queue::request::Payload;
use crate::queue::send::SendQueue;

type Locked<'a> = Guard<'a, SendQueue>;

pub extern "C" fn post_send(qp: Object<Qp>, wr: Option<&SendWr>, bad: BadWr<SendWr>) -> c_int {
    let Some(wr) = wr else { return bad.accept() };
    match qp.body().pair().ok().and_then(|pair| pair.send.try_lock()) {
        Some(queue) => post(queue, wr, bad, &qp.body().inline_all),
        None => wait_and_post(qp, wr, bad),
    }
}

#[cold]
#[inline(never)]
extern "C" fn wait_and_post(qp: Object<Qp>, wr: &SendWr, bad: BadWr<SendWr>) -> c_int {
    match qp.pair().and_then(|pair| Ok(pair.send.lock(Patience::Endless)?)) {
        Ok(queue) => post(queue, wr, bad, &qp.inline_all),
        Err(refusal) => bad.answer(wr, Err(refusal)),
    }
}

/// Posts a request, or a list of them.
#[inline(always)]
pub fn post(queue: Locked, wr: &SendWr, bad: BadWr<SendWr>, all: &Option<InlineAll>) -> c_int {
    if wr.next().is_some() {
        return post_list(queue, wr, bad, all);
    }
    // Only inline data in several SGEs must be joined, which needs a buffer on the stack. The first
    // two arms are alike on purpose: in each, the compiler knows which kind of data it has.
    match (all, wr.has_flag(IBV_SEND_INLINE)) {
        (None, false) => post_one(queue, wr, bad, wr.data(&None, None)),
        (None, true) if wr.has_one_sge() => post_one(queue, wr, bad, wr.data(&None, None)),
        _ => join_and_post_one(queue, wr, bad, all),
    }
}

#[inline(never)]
extern "C" fn join_and_post_one(
    queue: Locked,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    all: &Option<InlineAll>,
) -> c_int {
    post_one(queue, wr, bad, wr.data(all, Some(&mut Buffer::uninit())))
}

/// Gives a lone request to the copy of [`SendQueue::post`] that was compiled for it.
#[inline(always)]
fn post_one(queue: Locked, wr: &SendWr, bad: BadWr<SendWr>, data: Result<Data, Refusal>) -> c_int {
    let copies = || COPIES.get(wr.opcode() as usize);
    match data {
        Ok(Data::Sges(sges)) => match copies() {
            Some(Copies { by_sges: copies @ [any, ..], .. }) => {
                copies.get(sges.len()).unwrap_or(any)(queue, wr, bad, sges)
            }
            None => unlock_and_refuse(queue, wr, bad, Refusal::UnknownOpcode),
        },
        Ok(Data::Inline(data)) => match copies() {
            Some(Copies { by_words: copies @ [any, ..], .. }) => {
                let words = data.len().div_ceil(WORD_BYTES);
                copies.get(words).unwrap_or(any)(queue, wr, bad, data)
            }
            None => unlock_and_refuse(queue, wr, bad, Refusal::UnknownOpcode),
        },
        Err(refusal) => unlock_and_refuse(queue, wr, bad, refusal),
    }
}

#[cold]
#[inline(never)]
extern "C" fn unlock_and_refuse(
    queue: Locked,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    refusal: Refusal,
) -> c_int {
    drop(queue);
    bad.answer(wr, Err(refusal))
}

type Post<Item> = extern "C" fn(Locked, &SendWr, BadWr<SendWr>, &[Item]) -> c_int;

/// The size parameter of the copy that takes any size.
const ANY: usize = 0;

/// The copies for one opcode.
#[repr(align(128))]
struct Copies {
    by_sges: [Post<ibv_sge>; MAX_SGES + 1],
    /// By the 8-byte words of inline data.
    by_words: [Post<u8>; 9],
}

/// By the number of the opcode. The copies for an opcode that the NIC lacks only refuse.
static COPIES: [Copies; 10] = [
    copies::<IBV_WR_RDMA_WRITE>(),
    copies::<IBV_WR_RDMA_WRITE_WITH_IMM>(),
    copies::<IBV_WR_SEND>(),
    copies::<IBV_WR_SEND_WITH_IMM>(),
    copies::<IBV_WR_RDMA_READ>(),
    copies::<IBV_WR_ATOMIC_CMP_AND_SWP>(),
    copies::<IBV_WR_ATOMIC_FETCH_AND_ADD>(),
    copies::<IBV_WR_LOCAL_INV>(),
    copies::<IBV_WR_BIND_MW>(),
    copies::<IBV_WR_SEND_WITH_INV>(),
];

const fn copies<const OPCODE: ibv_wr_opcode>() -> Copies {
    Copies {
        by_sges: [
            post_sges::<OPCODE, ANY>,
            post_sges::<OPCODE, 1>,
            post_sges::<OPCODE, 2>,
            post_sges::<OPCODE, 3>,
            post_sges::<OPCODE, 4>,
        ],
        by_words: [
            post_inline::<OPCODE, ANY>,
            post_inline::<OPCODE, 1>,
            post_inline::<OPCODE, 2>,
            post_inline::<OPCODE, 3>,
            post_inline::<OPCODE, 4>,
            post_inline::<OPCODE, 5>,
            post_inline::<OPCODE, 6>,
            post_inline::<OPCODE, 7>,
            post_inline::<OPCODE, 8>,
        ],
    }
}

/// `is_for_it` is always true. Testing it lets the compiler treat the opcode and the size as constants.
extern "C" fn post_sges<const OPCODE: ibv_wr_opcode, const SGES: usize>(
    queue: Locked,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    sges: &[ibv_sge],
) -> c_int {
    let is_for_it = wr.opcode() == OPCODE && (SGES == ANY || sges.len() == SGES);
    post_and_unlock(queue, wr, bad, is_for_it.then_some(Payload::Sges(sges)))
}

/// As [`post_sges`].
extern "C" fn post_inline<const OPCODE: ibv_wr_opcode, const WORDS: usize>(
    queue: Locked,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    data: &[u8],
) -> c_int {
    let data =
        if WORDS == ANY { Some(InlineData::new(data)) } else { InlineData::of_words(data, WORDS) };
    post_and_unlock(queue, wr, bad, data.filter(|_| wr.opcode() == OPCODE).map(Payload::Inline))
}

#[inline(always)]
fn post_and_unlock(
    mut queue: Locked,
    wr: &SendWr,
    bad: BadWr<SendWr>,
    payload: Option<Payload>,
) -> c_int {
    let request = payload.map_or(Err(Refusal::UnknownOpcode), |payload| wr.request(payload));
    queue.prefetch();
    if let Err(refusal) = request.and_then(
        #[inline(always)]
        |request| queue.post(request),
    ) {
        return unlock_and_refuse(queue, wr, bad, refusal);
    }
    drop(queue);
    bad.accept()
}

/// The requests before one that is refused are posted.
#[inline(never)]
extern "C" fn post_list(
    mut queue: Locked,
    head: &SendWr,
    bad: BadWr<SendWr>,
    all: &Option<InlineAll>,
) -> c_int {
    let start = queue.start_list();
    let (last, outcome) = stage_list(&mut queue, head, all);
    post_staged(&mut queue, start, head, all);
    drop(queue);
    bad.answer(last, outcome)
}
