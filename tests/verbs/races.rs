//! A control verb against a data verb, with one of them held at each place in turn.

use libc::{EINVAL, ENOMEM};

use crate::support::*;

const NEW: u64 = 99;

/// Posts `old` sends to a peer that never answers, while another thread resets the QP and gives it a
/// new peer. Checks that the new peer gets just the sends that then complete, and gives their ids.
fn sends_across_a_reset(pair: &Pair, hold: &mut Hold, old: u64, as_batch: bool) -> Vec<u64> {
    let cq = pair.a.host.context.create_cq(64).unwrap();
    let config = QpConfig { send_ops: ALL_SEND_OPS, ..QpConfig::rc(&cq) };
    let (qp, link) = (pair.a.host.pd.create_qp(&config).unwrap(), &pair.link);
    let [silent, peer] = [(); 2].map(|()| pair.far_qp());
    qp.connect(&silent.endpoint(link).unwrap(), link).unwrap();
    peer.to_init(link).unwrap();
    pair.expect(&peer, 8);
    let reconnect = || {
        qp.move_to(IBV_QPS_RESET).unwrap();
        connect_pair(&qp, &peer, link).unwrap();
    };
    let sends = Vec::from_iter((1..=old).map(|id| pair.inline_send(id)));
    let refusal = if as_batch {
        let mut batch = qp.start_batch().unwrap();
        sends.iter().for_each(|send| batch.push(send));
        hold.race(|| batch.complete(), reconnect).0.err().and_then(|error| error.raw_os_error())
    } else {
        let mut list = SendList::new(&sends);
        hold.race(|| qp.post_send_list(&mut list), reconnect).0.err().map(|error| error.code)
    };
    assert!(matches!(refusal, None | Some(EINVAL)), "{hold}: {refusal:?}");

    qp.post_send(&[pair.inline_send(NEW)]).unwrap();
    let mut arrived = Vec::new();
    wait_until(|| {
        arrived.extend(poll(&pair.b.recv_cq, 8).iter().map(|it| u64::from(it.imm_or_key)));
        // After a violation the new send may never come.
        assert!(counters().violations.is_empty(), "{hold}: the new peer got {arrived:?}");
        arrived.contains(&NEW)
    });
    assert_eq!(ids(&take(&cq, arrived.len())), arrived, "{hold}");
    arrived
}

#[test]
fn a_batch_from_before_a_reset_never_reaches_the_new_peer() {
    uncounted(ours()).test(|| {
        let pair = Pair::for_many();
        for old in [3, 1] {
            for_each_hold(5, |hold| {
                assert_eq!(sends_across_a_reset(&pair, hold, old, true), [NEW], "{hold}");
            });
        }
    });
}

#[test]
fn a_list_comes_wholly_before_a_reset_or_wholly_after_it() {
    uncounted(ours()).test(|| {
        let pair = Pair::for_many();
        for old in [3, 1] {
            for_each_hold(7, |hold| {
                let arrived = sends_across_a_reset(&pair, hold, old, false);
                assert!([1, old as usize + 1].contains(&arrived.len()), "{hold}: {arrived:?}");
            });
        }
    });
}

#[test]
fn receives_come_wholly_before_a_reset_or_wholly_after_it() {
    uncounted(ours()).test(|| {
        let pair = Pair::for_many();
        let (cq, old) = (pair.a.host.context.create_cq(64).unwrap(), pair.a.receives(1..=2));
        for_each_hold(5, |hold| {
            let Connection { near, far } = pair.add_connection(&QpConfig::rc(&cq));
            let reconnect = || {
                [&near, &far].iter().for_each(|qp| qp.move_to(IBV_QPS_RESET).unwrap());
                connect_pair(&near, &far, &pair.link).unwrap();
            };
            let mut list = RecvList::new(&old);
            _ = hold.race(|| near.post_recv_list(&mut list), reconnect);
            near.post_recv(&pair.a.receives([NEW; 3])).unwrap();
            (0..3).for_each(|_| pair.send_back(&far, 0));
            let filled = ids(&take(&cq, 3));
            assert!(filled == [NEW; 3] || filled == [1, 2, NEW], "{hold}: {filled:?}");
        });
    });
}

#[test]
fn a_post_that_races_the_error_state_is_flushed_once() {
    uncounted(ours()).test(|| {
        let pair = Pair::for_many();
        let (cq, link) = (pair.a.host.context.create_cq(64).unwrap(), &pair.link);
        let silent = pair.far_qp();
        let (sends, receives) = ([pair.inline_send(1).unsignalled()], pair.a.receives([1]));
        for (is_connected, is_send) in [(true, true), (true, false), (false, false)] {
            for_each_hold(7, |hold| {
                let qp = pair.a.host.pd.create_qp(&QpConfig::rc(&cq)).unwrap();
                match is_connected {
                    true => qp.connect(&silent.endpoint(link).unwrap(), link).unwrap(),
                    false => qp.to_init(link).unwrap(),
                }
                let (mut sends, mut receives) = (SendList::new(&sends), RecvList::new(&receives));
                let post = || match is_send {
                    true => qp.post_send_list(&mut sends).unwrap(),
                    false => qp.post_recv_list(&mut receives).unwrap(),
                };
                hold.race(post, || qp.move_to(IBV_QPS_ERR).unwrap());
                assert_eq!(statuses(&take(&cq, 1)), [(1, IBV_WC_WR_FLUSH_ERR)], "{hold}");
                assert_eq!(poll(&cq, 1), [], "{hold}");
            });
        }
    });
}

#[test]
fn a_new_xrc_srq_gets_no_completion_of_the_one_whose_number_it_takes() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        let Host { context, pd } = &pair.a.host;
        let (xrcd, cq) = (context.open_xrcd(None).unwrap(), context.create_cq(64).unwrap());
        let mut ring = CqRing::of(&cq);
        let mut filled_srq = |ids: [u64; 3]| {
            let srq = xrcd.create_srq(pd, &cq, 4, 1).unwrap();
            srq.post(&pair.a.receives(ids)).unwrap();
            ids.iter().for_each(|id| ring.push(Cqe::xrc_receive(srq.number().unwrap(), *id)));
            srq
        };
        let mut reuses = 0;
        for_each_hold(CONTROL_STRIDE, |hold| {
            let old = filled_srq([1, 2, 3]);
            let number = old.number().unwrap();
            let ((), new) = hold.race(|| drop(old), || filled_srq([11, 12, 13]));
            reuses += usize::from(new.number().unwrap() == number);
            assert_eq!(ids(&poll_all(&cq, 8)), [11, 12, 13], "{hold}");
            assert_eq!(new.post(&pair.a.receives(0..5)), refused(ENOMEM, 4), "{hold}");
        });
        assert!(reuses > 0);
    });
}

/// Stepping through the emulated kernel is slow, so a control verb is held in fewer places.
const CONTROL_STRIDE: usize = 59;

/// Races a poll of `cq` for two completions against `control`, with one or the other held.
fn poll_against(
    hold: &mut Hold,
    holds_poll: bool,
    cq: &Cq,
    control: impl FnOnce() + Send,
) -> Vec<u64> {
    let mut ids = Vec::with_capacity(2);
    let poll = || match cq.raw_ex() {
        Some(_) => ids.push(OpenPoll::start(cq).id()),
        None => {
            let mut completions = [ibv_wc::default(); 2];
            let count = cq.poll_into(&mut completions).unwrap();
            ids.extend(completions[..count].iter().map(|completion| completion.wr_id));
        }
    };
    if holds_poll {
        hold.race(poll, control)
    } else {
        hold.race(control, poll)
    };
    ids
}

type CreateCq = fn(&Host) -> Cq;
const EACH_KIND_OF_CQ: [CreateCq; 3] = [
    |host| host.context.create_cq(64).unwrap(),
    |host| host.context.create_cq_ex(64, None).unwrap(),
    |host| host.single_threaded_cq(64),
];

/// An SRQ of 8 has six completions waiting, of which a QP that is destroyed has every other one.
/// With `has_backlog`, a third QP's CQE came after them and that QP is gone.
fn assert_an_srq_keeps_its_depth(
    pair: &Pair,
    hold: &mut Hold,
    holds_poll: bool,
    has_backlog: bool,
    cq: Cq,
) {
    let srq = pair.a.host.pd.create_srq(8, 1).unwrap();
    // A destruction that must first remove an SQ from the CQ would wait there for the poll.
    let send_cq = pair.a.host.context.create_cq(64).unwrap();
    let config = QpConfig { srq: Some(srq.clone()), send_cq, ..QpConfig::rc(&cq) };
    let qps = [(); 2].map(|()| pair.connect_to_nowhere(&config));
    srq.post(&pair.a.receives(0..8)).unwrap();
    let mut ring = CqRing::of(&cq);
    (0..6).for_each(|id| ring.push(Cqe::shared_receive(&qps[id % 2], id as u64)));
    if has_backlog {
        let gone = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        gone.post_send(&[pair.inline_send(NEW)]).unwrap();
        ring.push(Cqe::sends(&gone, 1));
    }
    let [doomed, _staying] = qps;
    let mut polled = poll_against(hold, holds_poll, &cq, || drop(doomed));
    polled.retain(|id| id % 2 == 1);
    polled.extend(ids(&poll_all(&cq, 8)));
    assert_eq!(polled, [1, 3, 5], "{hold}");
    assert_eq!(srq.post(&pair.a.receives(0..7)), refused(ENOMEM, 6), "{hold}");
}

#[test]
fn an_srq_keeps_its_depth_when_a_qp_is_destroyed_during_a_poll() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for create_cq in EACH_KIND_OF_CQ {
            for_each_hold(7, |hold| {
                assert_an_srq_keeps_its_depth(&pair, hold, true, false, create_cq(&pair.a.host));
            });
        }
        for_each_hold(3, |hold| {
            assert_an_srq_keeps_its_depth(
                &pair,
                hold,
                true,
                true,
                EACH_KIND_OF_CQ[0](&pair.a.host),
            );
        });
    });
}

#[test]
fn an_srq_keeps_its_depth_when_a_poll_comes_during_a_qps_destruction() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for_each_hold(CONTROL_STRIDE, |hold| {
            assert_an_srq_keeps_its_depth(
                &pair,
                hold,
                false,
                false,
                EACH_KIND_OF_CQ[0](&pair.a.host),
            );
        });
    });
}

#[test]
fn a_reset_during_a_poll_drops_only_that_qps_completions() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for create_cq in EACH_KIND_OF_CQ {
            for_each_hold(7, |hold| {
                let cq = create_cq(&pair.a.host);
                let qps = [(); 2].map(|()| pair.connect_to_nowhere(&QpConfig::rc(&cq)));
                let mut ring = CqRing::of(&cq);
                for id in 0..6 {
                    let qp = &qps[id as usize % 2];
                    qp.post_send(&[pair.inline_send(id)]).unwrap();
                    ring.push(Cqe::sends(qp, id as u16 / 2 + 1));
                }
                let start_again = || {
                    qps[0].move_to(IBV_QPS_RESET).unwrap();
                    qps[0].connect(&nowhere(), &pair.link).unwrap();
                    qps[0].post_send(&pair.inline_writes([NEW; 3])).unwrap();
                    ring.push(Cqe::sends(&qps[0], 1));
                };
                let mut polled = poll_against(hold, true, &cq, start_again);
                polled.retain(|id| id % 2 == 1);
                polled.extend(ids(&poll_all(&cq, 8)));
                assert_eq!(polled, [1, 3, 5, NEW], "{hold}");
            });
        }
    });
}
