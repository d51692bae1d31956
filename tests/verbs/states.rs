//! What each QP state allows, and what leaving it does.

use libc::EINVAL;

use crate::support::*;

/// Takes `a` from RESET to `state`.
fn enter(pair: &Pair, state: ibv_qp_state) {
    let Pair { a, b, link } = pair;
    if state >= IBV_QPS_INIT {
        a.qp.to_init(link).unwrap();
    }
    if state >= IBV_QPS_RTR {
        a.qp.to_rtr(&b.qp.endpoint(link).unwrap(), link).unwrap();
    }
    if state >= IBV_QPS_RTS {
        a.qp.to_rts(link).unwrap();
    }
    if state > IBV_QPS_RTS {
        a.qp.move_to(state).unwrap();
    }
    assert_eq!(a.qp.state().unwrap(), state);
}

#[test]
fn posts_are_refused_until_their_queue_exists() {
    ours().test(|| {
        let hosts = Host::both();
        for state in [IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR] {
            let pair = Pair::in_reset(&hosts, Setup::modern());
            let a = &pair.a;
            enter(&pair, state);
            assert_eq!(a.qp.post_send(&[a.send(1)]), refused(EINVAL, 0));
            assert_eq!(code(a.qp.post_batch(&[a.send(1)])), EINVAL);
            let expected = if state == IBV_QPS_RESET { refused(EINVAL, 0) } else { Ok(()) };
            assert_eq!(a.post_recv(&a.receives([1])), expected);
        }
        assert_eq!(counters().send_wqes, 0);
    });
}

#[test]
fn receives_posted_in_init_are_used() {
    on_both(&[], || {
        let pair = Pair::in_reset(&Host::both(), Setup::default());
        let Pair { a, b, link } = &pair;
        b.qp.to_init(link).unwrap();
        b.post_recv(&b.receives(0..2)).unwrap();
        b.post_recv(&b.receives([2])).unwrap();
        pair.connect();
        a.qp.post_send(&a.sends(0..3)).unwrap();
        assert_eq!(statuses(&take(&b.recv_cq, 3)), [0, 1, 2].map(|id| (id, IBV_WC_SUCCESS)));
    });
}

#[test]
fn the_error_state_flushes_what_was_posted_and_what_is_posted_later() {
    on_both(&[], || {
        let Pair { a, b: _without_receives, .. } = Pair::new();
        let flushed = |ids: [u64; 2]| ids.map(|id| (id, IBV_WC_WR_FLUSH_ERR));
        a.qp.post_send(&[a.send(1).unsignalled(), a.send(2)]).unwrap();
        a.post_recv(&a.receives([1, 2])).unwrap();
        a.qp.move_to(IBV_QPS_ERR).unwrap();
        for cq in [&a.send_cq, &a.recv_cq] {
            assert_eq!(statuses(&take(cq, 2)), flushed([1, 2]));
        }
        for request in [a.send(3).inline(), a.send(3)] {
            a.qp.post_send(&[request]).unwrap();
            a.qp.post_send(&[a.send(4).unsignalled()]).unwrap();
            a.post_recv(&a.receives([3, 4])).unwrap();
            for cq in [&a.send_cq, &a.recv_cq] {
                assert_eq!(statuses(&take(cq, 2)), flushed([3, 4]));
            }
        }
    });
}

#[test]
fn sends_posted_in_sqd_wait_for_rts() {
    on_both(&[], || {
        let pair = Pair::new();
        pair.a.qp.move_to(IBV_QPS_SQD).unwrap();
        pair.a.qp.post_send(&[pair.write(1)]).unwrap();
        assert!(pair.a.send_cq.wait(1, A_MOMENT).is_err());
        pair.a.qp.move_to(IBV_QPS_RTS).unwrap();
        assert_eq!(statuses(&take(&pair.a.send_cq, 1)), [(1, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn any_state_goes_to_reset_and_the_qp_works_again() {
    ours().test(|| {
        let pair = Pair::in_reset(&Host::both(), Setup::default());
        let Pair { a, b, .. } = &pair;
        let mut traffic = Traffic::new(&pair, 6);
        for state in
            [IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR]
        {
            enter(&pair, state);
            // Whatever the state takes must leave no trace.
            let _ = a.qp.post_send(&a.sends(0..3));
            let _ = a.post_recv(&a.receives(0..3));
            a.qp.move_to(IBV_QPS_RESET).unwrap();

            pair.connect();
            traffic.run(150);
            assert_eq!(poll_all(&a.recv_cq, 4), []);
            b.post_recv(&b.receives(0..3)).unwrap();
            [a, b].iter().for_each(|end| end.qp.move_to(IBV_QPS_RESET).unwrap());
        }
    });
}

#[test]
fn cqes_from_before_a_reset_are_dropped() {
    inert().test(|| {
        let pair = Pair::new();
        let Pair { a, b, .. } = &pair;
        let [mut sent, mut received] = [&a.send_cq, &a.recv_cq].map(CqRing::of);
        a.qp.post_send(&a.sends(0..3)).unwrap();
        a.post_recv(&a.receives(0..3)).unwrap();
        sent.push(Cqe::sends(&a.qp, 3));
        received.push(Cqe::receive(&a.qp, 8));
        assert_eq!(ids(&poll(&a.send_cq, 1)), [0]);

        [a, b].iter().for_each(|end| end.qp.move_to(IBV_QPS_RESET).unwrap());
        pair.connect();
        assert_eq!(recovery_record(&a.qp), 0);
        a.qp.post_send(&a.sends(10..14)).unwrap();
        a.post_recv(&a.receives(10..14)).unwrap();
        assert_eq!([poll_all(&a.send_cq, 8), poll_all(&a.recv_cq, 8)], [[], []]);
        sent.push(Cqe::sends(&a.qp, 1));
        received.push(Cqe::receive(&a.qp, 8));
        assert_eq!([&a.send_cq, &a.recv_cq].map(|cq| ids(&poll_all(cq, 8))), [[10], [10]]);
    });
}

#[test]
fn a_refused_transition_changes_nothing() {
    on_both(&[], || {
        let pair = Pair::new();
        assert_eq!(code(pair.a.qp.to_init(&pair.link)), EINVAL);
        assert_eq!(Traffic::new(&pair, 7).exchange(Plan::new(Kind::Send, 8).inline()), Paths::EDPM);
    });
}

#[test]
fn edpm_follows_the_peer_from_one_connection_to_the_next() {
    ours().test(|| {
        let hosts = Host::both();
        let mut pair = Pair::in_reset(&hosts, Setup::default());
        for (peer, paths) in [(0, Paths::PLAIN), (1, Paths::EDPM), (0, Paths::PLAIN)] {
            pair.b = hosts[peer].end(&Setup::default(), true);
            pair.connect();
            assert_eq!(Traffic::new(&pair, 8).exchange(Plan::new(Kind::Send, 8).inline()), paths);
            pair.a.qp.move_to(IBV_QPS_RESET).unwrap();
        }
    });
}
