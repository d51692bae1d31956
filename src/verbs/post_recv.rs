//! `ibv_post_recv` and `ibv_post_srq_recv`.

use std::ffi::c_int;
use std::{ptr, slice};

use super::object::Object;
use super::queues::{Qp, Srq};
use super::work_request::{BadWr, RecvWr};
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::lock::{Guard, Lock};
use crate::queue::pair::QueuePair;
use crate::queue::receive::{Receives, StageReceive};

/// A single receive with one SGE needs no loop and no call, and so no registers saved. A refusal
/// changes nothing, so the general path can meet it again and report it.
#[inline(always)]
fn try_post_single(queue: &Lock<impl Receives>, wr: &RecvWr) -> bool {
    if wr.next().is_some() {
        return false;
    }
    let Some(sge) = wr.only_sge().copied() else { return false };
    let Some(mut receiver) = queue.try_lock() else { return false };
    if receiver.staging().stage(wr.wr_id(), &[sge]).is_err() {
        return false;
    }
    receiver.post_staged();
    true
}

pub extern "C" fn post_recv(qp: Object<Qp>, wr: Option<&RecvWr>, bad: BadWr<RecvWr>) -> c_int {
    let Some(wr) = wr else { return bad.accept() };
    if let Ok(QueuePair { receive: Some(receiver), .. }) = qp.pair()
        && try_post_single(receiver, wr)
    {
        return bad.accept();
    }
    post_to_qp(qp, wr, bad)
}

#[inline(never)]
extern "C" fn post_to_qp(qp: Object<Qp>, wr: &RecvWr, bad: BadWr<RecvWr>) -> c_int {
    const VERB: &str = "ibv_post_recv";
    match qp.pair().ok().and_then(|pair| pair.receive.as_ref()).map(Lock::lock) {
        None => bad.refuse_at(VERB, wr, Refusal::NoQueue),
        Some(receiver) if receiver.rings_for_each() => post_list(VERB, receiver, true, wr, bad),
        Some(receiver) => post_list(VERB, receiver, false, wr, bad),
    }
}

pub extern "C" fn post_srq_recv(
    srq: Object<Srq>,
    wr: Option<&RecvWr>,
    bad: BadWr<RecvWr>,
) -> c_int {
    match wr {
        Some(wr) if !try_post_single(&srq.queue.receiver, wr) => post_to_srq(srq, wr, bad),
        _ => bad.accept(),
    }
}

#[inline(never)]
extern "C" fn post_to_srq(srq: Object<Srq>, wr: &RecvWr, bad: BadWr<RecvWr>) -> c_int {
    post_list("ibv_post_srq_recv", srq.queue.receiver.lock(), false, wr, bad)
}

#[inline(always)]
fn post_list(
    verb: &str,
    mut receiver: Guard<impl Receives>,
    one_by_one: bool,
    head: &RecvWr,
    bad: BadWr<RecvWr>,
) -> c_int {
    let (mut next, mut refused) = (Some(head), None);
    while let Some(first) = next {
        let mut staging = receiver.staging();
        while let Some(wr) = next.take() {
            match stage(&mut staging, wr) {
                Ok(()) => next = wr.next(),
                Err(refusal) => refused = Some((wr, refusal)),
            }
            if one_by_one {
                break;
            }
        }
        drop(staging);
        if !refused.is_some_and(|(wr, _)| ptr::eq(wr, first)) {
            receiver.post_staged();
        }
    }
    drop(receiver);
    match refused {
        None => bad.accept(),
        Some((wr, refusal)) => bad.refuse_at(verb, wr, refusal),
    }
}

#[inline(always)]
fn stage(staging: &mut impl StageReceive, wr: &RecvWr) -> Result<(), Refusal> {
    if let Some(sge) = wr.only_sge() {
        // The usual case, with the loop over the SGEs folded away.
        return staging.stage(wr.wr_id(), slice::from_ref(sge));
    }
    unlikely();
    staging.stage(wr.wr_id(), wr.sges()?)
}
