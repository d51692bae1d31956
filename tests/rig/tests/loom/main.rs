//! Every interleaving of a few verbs in two threads. `cargo xtask test` builds this with loom.
#![cfg(loom)]

mod arming;
mod control;
mod hand_offs;
mod look_ahead;
mod mailbox;

use std::sync::Arc;

use loom::thread::{Builder, JoinHandle, yield_now};
use qedr_rig::device::{Cq, Qp, QpSpec, Receiver, Settings, Srq};
use qedr_rig::request::{Receive, Send};
use qedr_rig::wire::{Cqe, CqeType};

fn spawn<T: std::marker::Send + 'static>(
    work: impl FnOnce() -> T + std::marker::Send + 'static,
) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// loom's first thread has too small a stack for the data path.
fn explore(preemptions: usize, scenario: impl Fn() + Copy + std::marker::Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 100_000);
    model.check(move || spawn(scenario).join().unwrap());
}

fn model(scenario: impl Fn() + Copy + std::marker::Send + Sync + 'static) {
    explore(3, scenario);
}

fn settings() -> Settings {
    Settings::default()
}

fn new_cq() -> Arc<Cq> {
    Arc::new(Cq::new(settings()))
}

/// A program's promise that its polls take turns says nothing of its other verbs.
fn with_each_kind_of_cq(scenario: fn(Arc<Cq>)) {
    with_each_lock_mode(move |settings| scenario(Arc::new(Cq::new(settings))));
}

/// Atomic with fences, atomic with `membarrier`, and with plain stores.
fn with_each_lock_mode(scenario: impl Fn(Settings) + Copy + std::marker::Send + Sync + 'static) {
    for (fenced, one_thread) in [(true, false), (false, false), (false, true)] {
        explore(2, move || scenario(Settings { fenced, one_thread, ..Settings::default() }));
    }
}

/// Runs `other` in a new thread while this one polls.
fn poll_beside(
    cq: &Cq,
    poll: fn(&Cq) -> Vec<u64>,
    other: impl FnOnce() + std::marker::Send + 'static,
) -> Vec<u64> {
    let other = spawn(other);
    let polled = poll(cq);
    other.join().unwrap();
    polled
}

fn new_qp(number: u16, depth: u16, cq: &Cq, receiver: Receiver) -> Qp {
    Qp::new(settings(), QpSpec { number, depth, signal_all: true }, cq, receiver)
}

fn send(qp: &Qp, id: u64) -> bool {
    qp.post_send(&[Send { id, ..Send::default() }]).is_ok()
}

fn receive(qp: &Qp, id: u64) -> bool {
    qp.post_recv(&[Receive { id, ..Receive::default() }]).is_ok()
}

fn cqe(kind: CqeType, qp: &Qp, count: u16) -> [u8; 32] {
    Cqe::default().aimed(kind, qp.handle, count).0
}

fn ids(cq: &Cq) -> Vec<u64> {
    cq.poll(1).iter().map(|completion| completion.id).collect()
}

/// The same through an extended poll.
fn ids_by_extended_poll(cq: &Cq) -> Vec<u64> {
    cq.poll_next(false).inspect(|_| cq.end_poll()).iter().map(|completion| completion.id).collect()
}
