//! Posters that read a CQ, while another thread polls it or posts.

use crate::*;

fn bursting_qp(number: u16, cq: &Cq) -> Qp {
    let spec = QpSpec { number, depth: 4, signal_all: false };
    Qp::new(Settings::default(), spec, cq, Receiver::Own(cq))
}

/// Gives whether it went by a burst.
fn send_inline(qp: &Qp, id: u64, signalled: bool) -> bool {
    qp.post_send(&[Send { id, signalled, inline: true, ..Send::default() }]).unwrap();
    qp.window.take().is_some()
}

/// Of a QP whose WQEs are one element each.
fn asks_for_cqe(qp: &Qp, index: usize) -> bool {
    qp.send_ring.read(16 * index + 13, 1)[0] & 1 != 0
}

#[test]
fn a_look_ahead_takes_nothing_from_a_poller() {
    with_each_kind_of_cq(|cq| {
        let qp = Arc::new(bursting_qp(1, &cq));
        assert!(send_inline(&qp, 1, true));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = qp.clone();
        let post = move || _ = send_inline(&theirs, 2, true);
        assert_eq!([poll_beside(&cq, ids_by_extended_poll, post), ids(&cq)], [vec![1], vec![]]);
    });
}

#[test]
fn no_burst_follows_an_unfinished_send() {
    with_each_kind_of_cq(|cq| {
        let qp = bursting_qp(1, &cq);
        assert!(send_inline(&qp, 1, true) && !send_inline(&qp, 2, true));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = cq.clone();
        let poller = spawn(move || ids(&theirs));
        assert!(!send_inline(&qp, 3, true));
        assert_eq!(poller.join().unwrap(), [1]);
    });
}

#[test]
fn an_added_signal_is_consumed_once_and_never_seen() {
    with_each_kind_of_cq(|cq| {
        let qp = bursting_qp(1, &cq);
        assert!(send_inline(&qp, 1, false) && asks_for_cqe(&qp, 0));
        cq.write(0, cqe(CqeType::Requester, &qp, 1));
        let theirs = cq.clone();
        let poller = spawn(move || ids(&theirs));
        send_inline(&qp, 2, true);
        assert_eq!(poller.join().unwrap(), []);
        cq.write(1, cqe(CqeType::Requester, &qp, 2));
        assert_eq!([ids(&cq), ids(&cq)], [vec![2], vec![]]);
    });
}

#[test]
fn two_posters_do_not_both_get_the_last_spare_slot() {
    model(|| {
        let cq = Cq::with_spare(settings(), 1);
        let [ours, theirs] = [1, 2].map(|number| bursting_qp(number, &cq));
        let add_signal = |qp: &Qp| (send_inline(qp, 1, false), asks_for_cqe(qp, 0)).1;
        let poster = spawn(move || (add_signal(&theirs), theirs));
        assert_ne!(add_signal(&ours), poster.join().unwrap().0);
    });
}

/// A poster never waits, so it ends though the poll never does.
#[test]
fn a_post_finds_its_cqe_behind_an_open_poll() {
    with_each_kind_of_cq(|cq| {
        let [polled, qp] = [1, 2].map(|number| bursting_qp(number, &cq));
        assert!(send_inline(&polled, 1, true) && send_inline(&qp, 2, true));
        cq.write(0, cqe(CqeType::Requester, &polled, 1));
        cq.write(1, cqe(CqeType::Requester, &qp, 1));
        let poster = spawn(move || (send_inline(&qp, 3, true), qp));
        assert_eq!(cq.poll_next(false).unwrap().id, 1);
        assert!(poster.join().unwrap().0);
        cq.end_poll();
    });
}

/// Once a slot is polled the NIC may write it again. Half written, it has the old CQE's success and
/// the new one's queue and count.
#[test]
fn a_slot_that_is_being_written_again_shows_no_send_finished() {
    model(|| {
        let cq = Cq::with_spare(settings(), 0);
        let [polled, qp] = [1, 2].map(|number| bursting_qp(number, &cq));
        assert!(send_inline(&polled, 1, true) && send_inline(&qp, 2, true));
        cq.write(0, cqe(CqeType::Requester, &polled, 1));
        let next_lap = cqe(CqeType::Requester, &qp, 1);
        let poster = spawn(move || (send_inline(&qp, 3, true), qp));
        assert_eq!(ids(&cq), [1]);
        cq.ring.write(0, &next_lap[..30]);
        assert!(!poster.join().unwrap().0);
    });
}
