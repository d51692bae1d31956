//! Requests and their slots, on their way between posters, pollers and the NIC.

use crate::*;

/// A queue of one, so that the second request reuses the first one's entry.
fn hand_over_twice(kind: CqeType, post: fn(&Qp, u64) -> bool, is_heard: fn(&Qp) -> bool) {
    let cq = new_cq();
    let qp = Arc::new(new_qp(1, 1, &cq, Receiver::Own(&cq)));
    let theirs = qp.clone();
    let poster = spawn(move || {
        for id in [1, 2] {
            while !post(&theirs, id) {
                yield_now();
            }
        }
    });
    for count in 1..=2 {
        while !is_heard(&qp) {
            yield_now();
        }
        cq.write(u32::from(count) - 1, cqe(kind, &qp, count));
        assert_eq!(ids(&cq), [count.into()]);
    }
    poster.join().unwrap();
}

#[test]
fn a_send_is_known_to_the_poller_before_the_nic() {
    let is_heard = |qp: &Qp| qp.window.take().or(qp.send_bell.register.take()).is_some();
    model(move || hand_over_twice(CqeType::Requester, send, is_heard));
}

#[test]
fn a_receive_is_known_to_the_poller_before_the_nic() {
    model(|| {
        hand_over_twice(CqeType::Rq, receive, |qp| qp.receive.unwrap().1.register.take().is_some())
    });
}

#[test]
fn an_early_cqe_gives_the_right_request_or_none() {
    model(|| {
        let cq = new_cq();
        let qp = Arc::new(new_qp(1, 1, &cq, Receiver::Own(&cq)));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        // The poster starts: loom would not move its store of a count that it has just loaded
        // ahead of another thread's earlier load.
        let theirs = cq.clone();
        let poller = spawn(move || ids(&theirs));
        assert!(send(&qp, 7));
        let polled = poller.join().unwrap();
        // If the early one was skipped, the true one completes the request.
        cq.write(1, cqe(CqeType::Requester, &qp, 1));
        assert_eq!([polled, ids(&cq)].concat(), [7]);
    });
}

#[test]
fn two_posters_and_two_pollers_see_each_request_once() {
    model(|| {
        let cq = new_cq();
        let qp = Arc::new(new_qp(1, 2, &cq, Receiver::Own(&cq)));
        let theirs = qp.clone();
        let poster = spawn(move || send(&theirs, 1));
        assert!(send(&qp, 2) && poster.join().unwrap());

        cq.write(0, cqe(CqeType::Requester, &qp, 2));
        let theirs = cq.clone();
        let poller = spawn(move || ids(&theirs));
        let mut all = [ids(&cq), poller.join().unwrap(), ids(&cq)].concat();
        all.sort();
        assert_eq!(all, [1, 2]);
    });
}

/// The thread that made the last call takes the lock by a shorter way.
#[test]
fn a_threads_second_post_keeps_another_threads_out() {
    model(|| {
        let cq = new_cq();
        let qp = Arc::new(new_qp(1, 3, &cq, Receiver::None));
        assert!(send(&qp, 1));
        let theirs = qp.clone();
        let poster = spawn(move || send(&theirs, 2));
        assert!(send(&qp, 3) && poster.join().unwrap());
        cq.write(0, cqe(CqeType::Requester, &qp, 3));
        assert_eq!(cq.poll(4).len(), 3);
    });
}

#[test]
fn a_growing_handle_table_loses_no_qp() {
    model(|| {
        let cq = new_cq();
        let qp = new_qp(1, 1, &cq, Receiver::None);
        assert!(send(&qp, 7));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = cq.clone();
        let creator = spawn(move || new_qp(2, 1, &theirs, Receiver::None));
        assert_eq!(ids(&cq), [7]);
        creator.join().unwrap();
    });
}

#[test]
fn a_destroyed_qps_cqe_never_reaches_its_successor() {
    model(|| {
        let cq = new_cq();
        let old = new_qp(1, 1, &cq, Receiver::None);
        assert!(send(&old, 1));
        let stale = cqe(CqeType::Requester, &old, 1);
        cq.write(0, stale);
        let theirs = cq.clone();
        let replacer = spawn(move || {
            drop(old);
            theirs.write(1, stale);
            let new = new_qp(2, 1, &theirs, Receiver::None);
            assert!(send(&new, 2));
            new
        });
        let early = ids(&cq);
        let new = replacer.join().unwrap();
        assert!(matches!(early[..], [] | [1]) && ids(&cq).is_empty());
        cq.write(2, cqe(CqeType::Requester, &new, 1));
        assert_eq!(ids(&cq), [2]);
    });
}

#[test]
fn each_cq_of_an_srq_frees_just_its_own_receive() {
    model(|| {
        let srq = Srq::new(settings(), 3, None);
        srq.post(&vec![Receive::default(); 3]).unwrap();
        let cqs = [new_cq(), new_cq(), new_cq()];
        let _qps = cqs.each_ref().map(|cq| {
            let qp = new_qp(1, 1, cq, Receiver::Shared(cq, &srq));
            cq.write(0, cqe(CqeType::Srq, &qp, 0));
            qp
        });
        let [first, second, third] = cqs;
        let poller = spawn(move || ids(&third).len());
        assert_eq!([ids(&first).len(), ids(&second).len(), poller.join().unwrap()], [1; 3]);
        assert_eq!(srq.post(&vec![Receive::default(); 4]), Err((libc::ENOMEM, 3)));
    });
}

/// The CQ has no spare slot, so the second CQE needs the NIC to have heard of the first poll.
fn replace_during_poll(kind: CqeType, post: fn(&Qp, u64) -> bool, poll: fn(&Cq) -> Vec<u64>) {
    for stock_doorbells in [false, true] {
        model(move || {
            let cq = Arc::new(Cq::with_spare(Settings { stock_doorbells, ..settings() }, 0));
            let qp = new_qp(1, 1, &cq, Receiver::Own(&cq));
            assert!(post(&qp, 1));
            cq.write(0, cqe(kind, &qp, 1));
            let theirs = cq.clone();
            let poster = spawn(move || {
                assert!(!post(&qp, 2) || theirs.bell.register.all()[4..] == [1, 0, 0, 0]);
                // loom cannot see the register. The poll moves the head just before it rings, so a
                // look at the head shows loom that the order matters.
                theirs.object.body().rings.is_empty();
                qp
            });
            assert_eq!(poll(&cq), [1]);
            poster.join().unwrap();
        });
    }
}

#[test]
fn a_slot_comes_back_only_when_the_nic_knows_that_the_cq_has_room() {
    for poll in [ids, ids_by_extended_poll] {
        replace_during_poll(CqeType::Requester, send, poll);
        replace_during_poll(CqeType::Rq, receive, poll);
    }
}
