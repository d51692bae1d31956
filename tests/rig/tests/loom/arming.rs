//! Arming, while another thread polls, posts or reads an event.

use crate::*;

const SOLICITED: u8 = 0x08;
pub const ANY: u8 = 0x10;

/// The flags and the count in the last doorbell, and the flags that the kernel would ring again.
pub fn told(cq: &Cq) -> (u8, u8, u8) {
    let doorbell = cq.bell.register.all();
    (doorbell[2], doorbell[4], cq.bell.record.all()[2])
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
        assert_eq!(told(&cq), (ANY, 0, ANY));
    });
}

/// The CQ has no slack, so the poll rings too.
#[test]
fn a_polls_doorbell_never_undoes_the_first_arming_or_is_undone_by_it() {
    for (solicited_only, flags) in [(false, ANY), (true, SOLICITED)] {
        with_each_lock_mode(move |settings| {
            let cq = Arc::new(Cq::with_spare(settings, 0));
            let qp = new_qp(1, 1, &cq, Receiver::None);
            assert!(send(&qp, 1));
            cq.write(0, cqe(CqeType::Requester, &qp, 1));
            let theirs = cq.clone();
            assert_eq!(poll_beside(&cq, ids, move || theirs.arm(solicited_only)), [1]);
            assert_eq!(told(&cq), (flags, 1, flags));
        });
    }
}

/// A thread may lock with plain stores only from its second poll on.
#[test]
fn an_arming_and_a_threads_second_poll_take_turns() {
    with_each_lock_mode(|settings| {
        let cq = Arc::new(Cq::with_spare(settings, 0));
        let qp = new_qp(1, 2, &cq, Receiver::None);
        assert!(send(&qp, 1) && send(&qp, 2));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        cq.write(1, cqe(CqeType::Requester, &qp, 2));
        assert_eq!(ids(&cq), [1]);
        let theirs = cq.clone();
        assert_eq!(poll_beside(&cq, ids, move || theirs.arm(false)), [2]);
        assert_eq!(told(&cq), (ANY, 2, ANY));
    });
}

/// Another thread arms while two sends are posted and polled. Only the second can be evidence, and
/// only if the arming's doorbell came before it was posted.
#[test]
fn an_arming_is_spent_only_by_a_request_that_was_posted_after_it() {
    for (solicited_only, flags) in [(false, ANY), (true, SOLICITED)] {
        explore(2, move || {
            let cq = Arc::new(Cq::with_spare(settings(), 0));
            let qp = new_qp(1, 2, &cq, Receiver::None);
            let theirs = cq.clone();
            let armer = spawn(move || theirs.arm(solicited_only));
            let mut was_armed = false;
            for count in 1..=2 {
                assert!(send(&qp, count.into()));
                was_armed = cq.bell.record.all()[2] != 0;
                cq.write(u32::from(count) - 1, cqe(CqeType::Requester, &qp, count));
                assert_eq!(ids(&cq), [count.into()]);
            }
            armer.join().unwrap();
            let (rung, count, recorded) = told(&cq);
            assert!(rung == flags || was_armed && !solicited_only);
            // If doorbells were dropped, only the record can still raise the event.
            assert_eq!((count, recorded), (2, flags));
        });
    }
}

/// The poll of the first send notes how many are older than the arming, and must count the second.
#[test]
fn a_poll_that_sees_an_arming_sees_the_requests_before_it() {
    explore(2, || {
        let cq = Arc::new(Cq::with_spare(settings(), 0));
        let qp = Arc::new(new_qp(1, 2, &cq, Receiver::None));
        assert!(send(&qp, 1));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = (cq.clone(), qp.clone());
        let post_and_arm = move || {
            assert!(send(&theirs.1, 2));
            theirs.0.arm(false);
        };
        assert_eq!(poll_beside(&cq, ids, post_and_arm), [1]);
        cq.write(1, cqe(CqeType::Requester, &qp, 2));
        assert_eq!((ids(&cq), told(&cq)), (vec![2], (ANY, 2, ANY)));
    });
}

/// The second send is evidence of the first arming, and is polled during the second.
#[test]
fn evidence_of_an_earlier_arming_does_not_spend_a_later_one() {
    explore(2, || {
        let cq = Arc::new(Cq::with_spare(settings(), 0));
        let qp = new_qp(1, 1, &cq, Receiver::None);
        let complete = |count: u16| {
            assert!(send(&qp, count.into()));
            cq.write(u32::from(count) - 1, cqe(CqeType::Requester, &qp, count));
        };
        cq.arm(false);
        complete(1);
        assert_eq!(ids(&cq), [1]);
        complete(2);
        let theirs = cq.clone();
        assert_eq!(poll_beside(&cq, ids, move || theirs.arm(false)), [2]);
        assert_eq!(told(&cq), (ANY, 2, ANY));
    });
}
