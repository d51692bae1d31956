//! A CQ grows on the real driver, which cannot resize one.

use std::process::Command;
use std::time::Duration;

use qedr_client::sys::*;
use qedr_client::{Link, Op, QpConfig, SendWr, connect_pair};
use qedr_tests::compile::{compile, output_of};
use qedr_tests::{Provider, wait_until};

use crate::guest::{self, Guest};
use crate::nic::{Nic, PATIENCE};

const QP_DEPTH: u32 = 4096;
const FINAL_DEPTH: u32 = 4 * QP_DEPTH;

/// How many CQs the kernel has for this port.
fn kernel_cqs() -> usize {
    let listed = output_of(Command::new("rdma").args(["resource", "show", "cq", "dev", "qedr0"]));
    listed.lines().count()
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_cq_grows_from_4096_to_16384_and_holds_as_many_unpolled_completions() {
    if !guest::is_inside() {
        let counters = Guest::new(Provider::Ours, "--strict").repeat_test("").stats.counters;
        return assert_eq!(counters.cqes, u64::from(FINAL_DEPTH));
    }
    let [near, far] = &Nic::both();
    let cqs_before = kernel_cqs();
    let cq = near.pd.context().create_cq_on(QP_DEPTH, Some(&near.channel)).unwrap();
    let target = far.pd.register(4096).unwrap();
    let write = |id| SendWr::new(id, Op::Write(target.remote(0)), []);
    let writes = Vec::from_iter((0..QP_DEPTH.into()).map(write));

    let mut connections = Vec::new();
    for depth in [4096, 8192, FINAL_DEPTH, FINAL_DEPTH] {
        cq.resize(depth).unwrap();
        assert!(cq.depth() >= depth);
        let config =
            QpConfig { send_cq: cq.clone(), send_depth: QP_DEPTH, ..QpConfig::rc(&near.cq) };
        let (qp, peer) = (near.pd.create_qp(&config).unwrap(), far.qp(IBV_QPT_RC));
        connect_pair(&qp, &peer, &Link::default()).unwrap();
        cq.arm(false).unwrap();
        qp.post_send(&writes).unwrap();
        assert_eq!(near.channel.event(PATIENCE).unwrap(), Some(cq.raw()));
        connections.push((qp, peer));
        // A CQ cannot be made smaller than what waits in it, which tells that without a poll.
        let waiting = connections.len() as u32 * QP_DEPTH;
        wait_until(|| cq.resize(waiting - 1).is_err());
        // Each ring may raise an event of its own.
        while near.channel.event(Duration::from_millis(100)).unwrap().is_some() {}
    }
    assert!(kernel_cqs() > cqs_before + 1, "the CQ has only one ring");

    let completions = cq.poll(FINAL_DEPTH as usize + 1).unwrap();
    assert_eq!(completions.len(), FINAL_DEPTH as usize);
    assert!(completions.iter().all(|completion| completion.status == IBV_WC_SUCCESS));
    for (qp, _) in &connections {
        let own = completions.iter().filter(|completion| completion.qp_num == qp.number());
        assert!(own.map(|completion| completion.id).eq(0..QP_DEPTH.into()));
    }
    // Destruction waits until every event that was read has been acknowledged.
    drop((connections, cq));
    assert_eq!(kernel_cqs(), cqs_before);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_storage_target_grows_its_cq_twice() {
    let program = compile("storage.c", &["-libverbs"]);
    let outcome = Guest::new(Provider::Ours, "--strict").run([&program.path]).passed();
    assert!(outcome.stdout.contains("32 queues, a CQ of 16384"), "{outcome}");
}
