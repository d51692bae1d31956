//! Events that take no lock, while another thread arms, polls or resets.

use rdma_core_sys::verbs::IBV_QPS_RESET;

use crate::arming::{ANY, told};
use crate::*;

/// Posts a QP's send number `count`, and writes its CQE.
fn complete(cq: &Cq, qp: &Qp, count: u16) {
    assert!(send(qp, count.into()));
    cq.write(u32::from(count) - 1, cqe(CqeType::Requester, qp, count));
}

/// Runs `work` while another thread reads the event for a QP's second send. The event for its first
/// has opened the CQ's mailbox.
fn beside_second_event(cq: &Arc<Cq>, work: impl FnOnce(&Qp)) -> Qp {
    let qp = new_qp(1, 4, cq, Receiver::Own(cq));
    cq.arm(false);
    complete(cq, &qp, 1);
    cq.event();
    assert_eq!(ids(cq), [1]);
    cq.arm(false);
    complete(cq, &qp, 2);
    let theirs = cq.clone();
    let reader = spawn(move || theirs.event());
    work(&qp);
    reader.join().unwrap();
    qp
}

#[test]
fn the_next_poll_takes_a_spent_arming_out_of_the_record() {
    with_each_kind_of_cq(|cq| {
        let qp = beside_second_event(&cq, |_| assert_eq!(ids(&cq), [2]));
        complete(&cq, &qp, 3);
        assert_eq!((ids(&cq), cq.bell.record.all()[2]), (vec![3], 0));
    });
}

#[test]
fn an_event_never_ends_an_arming_that_races_it() {
    with_each_kind_of_cq(|cq| {
        let _qp = beside_second_event(&cq, |_| cq.arm(false));
        assert_eq!((ids(&cq), told(&cq).2), (vec![2], ANY));
    });
}

/// The CQ has no slack, so each poll rings.
#[test]
fn doorbells_repeat_an_arming_that_follows_an_event() {
    with_each_lock_mode(|settings| {
        let cq = Arc::new(Cq::with_spare(settings, 0));
        let qp = beside_second_event(&cq, |_| assert_eq!(ids(&cq), [2]));
        cq.arm(false);
        complete(&cq, &qp, 3);
        assert_eq!((ids(&cq), told(&cq)), (vec![3], (ANY, 3, ANY)));
    });
}

/// The program sleeps on after each of these events, as it finds nothing to poll.
#[test]
fn each_event_for_the_flush_of_a_reset_arms_the_cq_again() {
    with_each_kind_of_cq(|cq| {
        let qp = beside_second_event(&cq, |qp| {
            assert!(send(qp, 3) && receive(qp, 4));
            qp.enter(IBV_QPS_RESET);
        });
        let flushes = [
            Cqe::default().aimed(CqeType::Requester, qp.handle, 3).with_status(Cqe::SEND_FLUSH),
            Cqe::default().aimed(CqeType::Rq, qp.handle, 1).with_status(Cqe::RECEIVE_FLUSH),
        ];
        for (produced, flush) in (2..).zip(flushes) {
            cq.arm(false);
            cq.bell.register.take();
            cq.write(produced, flush.0);
            cq.event();
            assert_eq!(told(&cq), (ANY, produced as u8 + 1, ANY));
        }
    });
}
