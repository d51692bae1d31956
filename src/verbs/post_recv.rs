//! `ibv_post_recv` and `ibv_post_srq_recv`.

use std::ffi::c_int;

use rdma_core_sys::verbs::ibv_sge;

use super::object::Object;
use super::queues::{Qp, Srq};
use super::work_request::{BadWr, RecvWr};
use crate::os::error::Refusal;
use crate::os::lock::{Guard, Lock, Patience};
use crate::queue::receive::Receives;

pub extern "C" fn post_recv(qp: Object<Qp>, wr: Option<&RecvWr>, bad: BadWr<RecvWr>) -> c_int {
    let Some(wr) = wr else { return bad.accept() };
    match qp.pair().ok().and_then(|pair| pair.receive.as_ref()) {
        Some(queue) => lock_and_post(queue, wr, bad),
        None => bad.answer_as("ibv_post_recv", wr, Err(Refusal::NoQueue)),
    }
}

pub extern "C" fn post_srq_recv(
    srq: Object<Srq>,
    wr: Option<&RecvWr>,
    bad: BadWr<RecvWr>,
) -> c_int {
    let Some(wr) = wr else { return bad.accept() };
    lock_and_post(&srq.queue.poster, wr, bad)
}

/// The usual call has one receive with one SGE, and finds the lock free. For that one, the compiler
/// drops both loops and saves no register.
#[inline(always)]
fn lock_and_post(queue: &Lock<impl Receives>, wr: &RecvWr, bad: BadWr<RecvWr>) -> c_int {
    if let (None, Ok(sges @ [_])) = (wr.next(), wr.sges())
        && let Some(queue) = queue.try_lock()
    {
        return post_one(queue, wr, bad, sges);
    }
    lock_and_post_list(queue, wr, bad)
}

#[inline(always)]
fn post_one<Queue: Receives>(
    mut queue: Guard<Queue>,
    wr: &RecvWr,
    bad: BadWr<RecvWr>,
    sges: &[ibv_sge],
) -> c_int {
    let outcome = queue.stage(wr.wr_id(), sges);
    if outcome.is_ok() {
        queue.post_staged();
    }
    drop(queue);
    bad.answer_as(Queue::VERB, wr, outcome)
}

/// The receives before one that is refused are posted.
#[inline(never)]
extern "C" fn lock_and_post_list<Queue: Receives>(
    queue: &Lock<Queue>,
    head: &RecvWr,
    bad: BadWr<RecvWr>,
) -> c_int {
    let (last, outcome) = match queue.lock(Patience::Endless) {
        Ok(mut queue) => post_list(&mut *queue, head),
        Err(stuck) => (head, Err(stuck.into())),
    };
    bad.answer_as(Queue::VERB, last, outcome)
}

/// Returns the last receive that it tried.
#[inline(always)]
fn post_list<'a>(queue: &mut impl Receives, head: &'a RecvWr) -> (&'a RecvWr, Result<(), Refusal>) {
    let (mut wr, one_by_one) = (head, queue.posts_one_by_one());
    let outcome = loop {
        // The arms are alike on purpose: in the first, the compiler knows the number of SGEs.
        let staged = match wr.sges() {
            Ok(sges @ [_]) => queue.stage(wr.wr_id(), sges),
            Ok(sges) => queue.stage(wr.wr_id(), sges),
            Err(refusal) => Err(refusal),
        };
        if staged.is_ok() && one_by_one {
            queue.post_staged();
        }
        match wr.next() {
            Some(next) if staged.is_ok() => wr = next,
            _ => break staged,
        }
    };
    if !one_by_one && (outcome.is_ok() || !std::ptr::eq(wr, head)) {
        queue.post_staged();
    }
    (wr, outcome)
}
