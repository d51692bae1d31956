//! Control verbs, while another thread posts or polls.

use rdma_core_sys::verbs::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTS};

use crate::*;

/// Whatever `control` does to the CQ and to another QP with a CQE in it, each of the first QP's
/// requests completes once.
fn poll_during(cq: Arc<Cq>, poll: fn(&Cq) -> Vec<u64>, control: fn(&Cq, Qp)) {
    let [qp, other] = [1, 2].map(|number| new_qp(number, 2, &cq, Receiver::None));
    assert!(send(&qp, 1) && send(&qp, 2) && send(&other, 9));
    cq.write(0, cqe(CqeType::Requester, &qp, 1));
    cq.write(1, cqe(CqeType::Requester, &qp, 2));
    cq.write(2, cqe(CqeType::Requester, &other, 1));
    let theirs = cq.clone();
    let first = poll_beside(&cq, poll, move || control(&theirs, other));
    assert_eq!([first, poll(&cq), poll(&cq)].concat(), [1, 2]);
}

#[test]
fn a_refused_qp_changes_nothing() {
    with_each_kind_of_cq(|cq| {
        let qp = new_qp(1, 2, &cq, Receiver::None);
        assert!(send(&qp, 1));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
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
        assert_eq!(poll_beside(&cq, ids, move || _ = theirs.resize(200, true).unwrap()), [1]);
    });
}

/// Runs `control` on a QP while this thread completes a batch of `requests` on it.
fn batch_during(settings: Settings, requests: u64, control: fn(&Qp)) -> (Arc<Qp>, Result<(), i32>) {
    let spec = QpSpec { number: 1, depth: 4, signal_all: true };
    let qp = Arc::new(Qp::new(settings, spec, &new_cq(), Receiver::None));
    // Three sends of the old connection.
    (0..3).for_each(|id| assert!(requests > 1 || send(&qp, id)));
    qp.start_batch();
    (1..=requests).for_each(|id| qp.add_to_batch(&Send { id, ..Send::default() }));
    let theirs = qp.clone();
    let controller = spawn(move || control(&theirs));
    let outcome = qp.end_batch(false);
    controller.join().unwrap();
    (qp, outcome)
}

#[test]
fn a_batch_is_posted_whole_or_refused_when_its_qp_is_reset() {
    with_each_lock_mode(|settings| {
        let (qp, outcome) = batch_during(settings, 2, |qp| {
            [IBV_QPS_RESET, IBV_QPS_INIT].into_iter().for_each(|state| qp.enter(state));
        });
        // Before any other verb could mend it.
        assert_eq!(qp.send_bell.record.all(), [1, 0, 0, 0]);
        match qp.send_bell.register.take() {
            Some(doorbell) => assert_eq!((outcome, doorbell), (Ok(()), vec![1, 0, 2, 0])),
            None => assert_eq!((outcome, qp.window.take()), (Err(libc::EINVAL), None)),
        }
        assert!(!send(&qp, 3));
    });
}

#[test]
fn a_new_peer_gets_nothing_of_a_batch_for_the_old_one() {
    for requests in [1, 2] {
        with_each_lock_mode(move |settings| {
            let (qp, _) = batch_during(settings, requests, |qp| {
                qp.enter(IBV_QPS_RESET);
                // The NIC has had these for the old connection.
                let _ = (qp.send_bell.register.take(), qp.window.take());
                qp.enter(IBV_QPS_RTS);
            });
            assert_eq!((qp.send_bell.register.take(), qp.window.take()), (None, None));
            assert_eq!(qp.send_bell.record.all(), [1, 0, 0, 0]);
        });
    }
}

#[test]
fn a_new_xrc_srq_gets_none_of_the_cqes_of_the_one_whose_id_it_has() {
    with_each_kind_of_cq(|cq| {
        let xrc_cqe = |id| Cqe::default().aimed(CqeType::Xrc, 0, 5).with_srq_wr_id(id).0;
        let old = Srq::new(settings(), 1, Some((&cq, 5)));
        old.post(&[Receive::default()]).unwrap();
        cq.write(0, xrc_cqe(1));
        let destroyer = spawn(move || drop(old));
        let new = Srq::new(settings(), 1, Some((&cq, 5)));
        new.post(&[Receive::default()]).unwrap();
        cq.write(1, xrc_cqe(2));
        let early = ids(&cq);
        destroyer.join().unwrap();
        assert_eq!([early, ids(&cq), ids(&cq)].concat(), [2]);
    });
}

#[test]
fn an_srq_keeps_its_room_when_a_qp_is_destroyed_during_a_poll() {
    for poll in [ids, ids_by_extended_poll] {
        with_each_lock_mode(move |kind| {
            let (cq, srq) = (Cq::new(kind), Srq::new(settings(), 2, None));
            let receives = [Receive::default(), Receive::default()];
            srq.post(&receives).unwrap();
            let qp = new_qp(1, 1, &cq, Receiver::Shared(&cq, &srq));
            (0..2).for_each(|slot| cq.write(slot, cqe(CqeType::Srq, &qp, 0)));
            poll_beside(&cq, poll, move || drop(qp));
            assert_eq!((ids(&cq), srq.post(&receives)), (vec![], Ok(())));
        });
    }
}

#[test]
fn the_firmware_hears_of_a_receive_that_races_the_error_state() {
    with_each_lock_mode(|settings| {
        let (cq, spec) = (new_cq(), QpSpec { number: 1, depth: 2, signal_all: true });
        let qp = Arc::new(Qp::new(settings, spec, &cq, Receiver::Own(&cq)));
        [IBV_QPS_RESET, IBV_QPS_INIT].into_iter().for_each(|state| qp.enter(state));
        let theirs = qp.clone();
        let drainer = spawn(move || theirs.enter(IBV_QPS_ERR));
        assert!(receive(&qp, 1));
        drainer.join().unwrap();
        assert_eq!(qp.receive.unwrap().1.register.all()[2], 1);
    });
}
