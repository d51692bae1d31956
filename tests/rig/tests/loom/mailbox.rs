//! Events that take no lock, while another thread arms, polls or resets.

use qedr_rig::device::SPARE_SLOTS;
use rdma_core_sys::verbs::IBV_QPS_RESET;

use crate::arming::{ANY, told};
use crate::*;

/// Posts a QP's send number `count`, and writes its CQE.
fn complete(cq: &Cq, qp: &Qp, count: u16) {
    assert!(send(qp, count.into()));
    cq.write(u32::from(count) - 1, cqe(CqeType::Requester, qp, count));
}

/// Runs `work` while another thread reads the event for a QP's second send, and then `check`. The
/// event for the first send has opened the CQ's mailbox.
fn race_second_event(spare: u32, work: fn(&Cq, &Qp), check: fn(&Cq, &Qp)) {
    let read: fn(&Cq, &Qp) = |cq, _| cq.event();
    // Each gets to start: loom would not move the reader's store ahead of an earlier load.
    for (first, second) in [(work, read), (read, work)] {
        with_each_lock_mode(move |settings| {
            let cq = Arc::new(Cq::with_spare(settings, spare));
            let qp = Arc::new(new_qp(1, 4, &cq, Receiver::Own(&cq)));
            cq.arm(false);
            complete(&cq, &qp, 1);
            cq.event();
            assert_eq!(ids(&cq), [1]);
            cq.arm(false);
            complete(&cq, &qp, 2);
            let theirs = (cq.clone(), qp.clone());
            let other = spawn(move || second(&theirs.0, &theirs.1));
            first(&cq, &qp);
            other.join().unwrap();
            check(&cq, &qp);
        });
    }
}

fn poll_second_send(cq: &Cq, _: &Qp) {
    assert_eq!(ids(cq), [2]);
}

#[test]
fn the_next_poll_takes_a_spent_arming_out_of_the_record() {
    race_second_event(SPARE_SLOTS, poll_second_send, |cq, qp| {
        complete(cq, qp, 3);
        assert_eq!((ids(cq), cq.bell.record.all()[2]), (vec![3], 0));
    });
}

#[test]
fn an_event_never_ends_an_arming_that_races_it() {
    let arm = |cq: &Cq, _: &Qp| cq.arm(false);
    race_second_event(SPARE_SLOTS, arm, |cq, _| assert_eq!((ids(cq), told(cq).2), (vec![2], ANY)));
}

/// The CQ has no slack, so each poll rings.
#[test]
fn doorbells_repeat_an_arming_that_follows_an_event() {
    race_second_event(0, poll_second_send, |cq, qp| {
        cq.arm(false);
        complete(cq, qp, 3);
        assert_eq!((ids(cq), told(cq)), (vec![3], (ANY, 3, ANY)));
    });
}

/// The program sleeps on after each of these events, as it finds nothing to poll.
#[test]
fn each_event_for_the_flush_of_a_reset_arms_the_cq_again() {
    let reset = |cq: &Cq, qp: &Qp| {
        // So the RESET finds the mailbox empty in some runs, and full in others.
        poll_second_send(cq, qp);
        assert!(send(qp, 3) && receive(qp, 4));
        qp.enter(IBV_QPS_RESET);
    };
    race_second_event(SPARE_SLOTS, reset, |cq, qp| {
        let flushes = [
            Cqe::default().aimed(CqeType::Requester, qp.handle, 3).with_status(Cqe::SEND_FLUSH),
            Cqe::default().aimed(CqeType::Rq, qp.handle, 1).with_status(Cqe::RECEIVE_FLUSH),
        ];
        for (produced, flush) in (2..).zip(flushes) {
            cq.arm(false);
            cq.bell.register.take();
            cq.write(produced, flush.0);
            cq.event();
            assert_eq!(told(cq), (ANY, produced as u8 + 1, ANY));
        }
    });
}
