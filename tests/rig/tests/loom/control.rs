//! Control verbs and arming, while another thread posts or polls.

use rdma_core_sys::verbs::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_WC_WR_FLUSH_ERR};

use crate::*;

/// Whatever `control` does to the CQ and to another QP with a CQE in it, each of the first QP's
/// requests completes once.
fn poll_during(cq: Arc<Cq>, poll: fn(&Cq) -> Vec<u64>, control: fn(&Cq, Qp)) {
    let [qp, other] = polled_once(&cq, |cq| [1, 2].map(|n| new_qp(n, 2, cq, Receiver::None)));
    assert!(send(&qp, 1) && send(&qp, 2) && send(&other, 9));
    cq.write(1, cqe(CqeType::Requester, &qp, 1));
    cq.write(2, cqe(CqeType::Requester, &qp, 2));
    cq.write(3, cqe(CqeType::Requester, &other, 1));
    let theirs = cq.clone();
    let first = poll_beside(&cq, poll, move || control(&theirs, other));
    assert_eq!([first, poll(&cq), poll(&cq)].concat(), [1, 2]);
}

#[test]
fn a_refused_qp_changes_nothing() {
    with_each_kind_of_cq(|cq| {
        let qp = polled_once(&cq, |cq| new_qp(1, 2, cq, Receiver::None));
        assert!(send(&qp, 1));
        cq.write(1, cqe(CqeType::Requester, &qp, 1));
        let theirs = cq.clone();
        assert_eq!(poll_beside(&cq, ids, move || theirs.fail_to_create_qp(&theirs)), [1]);
        assert_eq!(ids(&cq), []);
    });
}

#[test]
fn a_qp_is_destroyed_or_reset_during_a_poll() {
    with_each_kind_of_cq(|cq| poll_during(cq, ids, |_, other| drop(other)));
    with_each_kind_of_cq(|cq| poll_during(cq, ids_by_extended_poll, |_, other| drop(other)));
    with_each_kind_of_cq(|cq| poll_during(cq, ids, |_, other| other.enter(IBV_QPS_RESET)));
}

#[test]
fn a_poll_finds_a_waiting_completion_during_a_resize() {
    with_each_kind_of_cq(|cq| {
        let qp = new_qp(1, 1, &cq, Receiver::None);
        assert!(send(&qp, 1));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = cq.clone();
        assert_eq!(poll_beside(&cq, ids, move || theirs.queue().resize(100).unwrap()), [1]);
    });
}

#[test]
fn every_arming_arms() {
    with_each_kind_of_cq(|cq| {
        cq.arm(false);
        cq.bell.register.take();
        let theirs = cq.clone();
        let taker = spawn(move || theirs.event());
        cq.arm(false);
        taker.join().unwrap();
        assert_eq!(cq.bell.register.take().unwrap()[2], 0x10);
    });
}

#[test]
fn an_armed_cq_has_heard_of_every_poll() {
    with_each_kind_of_cq(|cq| {
        let qp = new_qp(1, 1, &cq, Receiver::None);
        assert!(send(&qp, 1));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        cq.arm(false);
        let theirs = cq.clone();
        let poller = spawn(move || ids(&theirs));
        cq.arm(false);
        assert_eq!(poller.join().unwrap(), [1]);
        assert_eq!(cq.bell.register.take().unwrap()[2..], [0x10, 1, 1, 0, 0, 0]);
    });
}

#[test]
fn a_batch_is_posted_whole_or_refused_when_its_qp_is_reset() {
    model(|| {
        let cq = new_cq();
        let qp = Arc::new(new_qp(1, 2, &cq, Receiver::None));
        let theirs = qp.clone();
        let resetter = spawn(move || theirs.enter(IBV_QPS_RESET));
        qp.start_batch();
        (1..=2).for_each(|id| qp.add_to_batch(&Send { id, ..Send::default() }));
        let outcome = qp.end_batch(false);
        resetter.join().unwrap();
        match qp.send_bell.register.take() {
            Some(doorbell) => assert_eq!((outcome, doorbell), (Ok(()), vec![1, 0, 2, 0])),
            None => assert_eq!(outcome, Err(libc::EINVAL)),
        }
        assert!(!send(&qp, 3));
        assert_eq!(qp.send_bell.record.all(), [1, 0, 0, 0]);
    });
}

#[test]
fn a_receive_is_flushed_once_whether_it_comes_before_the_error_state_or_after() {
    with_each_kind_of_cq(|cq| {
        let qp = Arc::new(new_qp(1, 2, &cq, Receiver::Own(&cq)));
        [IBV_QPS_RESET, IBV_QPS_INIT].into_iter().for_each(|state| qp.enter(state));
        let theirs = qp.clone();
        let drainer = spawn(move || theirs.enter(IBV_QPS_ERR));
        assert!(receive(&qp, 1));
        let early = cq.poll(2);
        drainer.join().unwrap();
        let all = [early, cq.poll(2), cq.poll(2)].concat();
        let all: Vec<_> = all.iter().map(|flush| (flush.id, flush.status)).collect();
        assert_eq!(all, [(1, IBV_WC_WR_FLUSH_ERR)]);
    });
}
