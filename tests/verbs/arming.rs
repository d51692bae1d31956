//! Armings that share an event, or that come before an earlier one's event is read.

use crate::support::*;

fn await_event(pair: &Pair) {
    assert!(pair.a.channel.event(PATIENCE).unwrap().is_some(), "no event came");
}

fn assert_no_event(pair: &Pair) {
    assert_eq!(pair.a.channel.event(A_MOMENT / 25).unwrap(), None);
}

/// Reads the event that a NIC may raise at once, when its CQ is armed again over an unpolled CQE.
fn has_spare_event(pair: &Pair) -> bool {
    pair.a.channel.event(std::time::Duration::ZERO).unwrap().is_some()
}

/// Has the peer send a message, and waits for its CQE without polling.
fn receive(pair: &Pair, ring: &mut CqRing, flags: u32) {
    pair.a.post_recv(&pair.a.receives([0])).unwrap();
    pair.b.qp.post_send(&[pair.b.send(0).with(flags)]).unwrap();
    take(&pair.b.send_cq, 1);
    ring.await_next();
}

/// One end's sends and receives complete in one CQ.
fn pair_with_one_cq() -> (Pair, CqRing) {
    let mut pair = Pair::in_reset(&Host::both(), Setup::default());
    pair.a.qp = pair.a.host.pd.create_qp(&QpConfig::rc(&pair.a.send_cq)).unwrap();
    pair.connect();
    let ring = CqRing::of(&pair.a.send_cq);
    (pair, ring)
}

#[test]
fn a_loop_that_armed_twice_for_each_event_leaves_its_cq_unarmed() {
    ours().test_wake_ups(|| {
        let pair = Pair::new();
        let a = &pair.a;
        a.send_cq.arm(false).unwrap();
        for is_last in [false, false, false, true] {
            a.qp.post_send(&[pair.write(0)]).unwrap();
            await_event(&pair);
            for _ in (0..2).filter(|_| !is_last) {
                a.send_cq.arm(false).unwrap();
                poll_all(&a.send_cq, 2);
            }
        }
        take(&a.send_cq, 1);
        while has_spare_event(&pair) {}
        for id in 1..=100 {
            a.qp.post_send(&[pair.write(id).inline()]).unwrap();
            take(&a.send_cq, 1);
        }
        assert_no_event(&pair);
    });
}

#[test]
fn a_completion_raises_its_event_though_an_added_signal_used_the_first_arming() {
    ours().test_wake_ups(|| {
        let pair = Pair::for_many();
        let channel = pair.a.host.context.create_channel().unwrap();
        let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
        let Connection { near, far } = pair.add_connection(&QpConfig::rc(&cq));
        for _ in 0..64 {
            near.post_send(&pair.inline_writes([0])).unwrap();
            take(&cq, 1);
        }
        near.post_send(&[pair.inline_send(1).unsignalled()]).unwrap();
        cq.arm(false).unwrap();
        near.post_send(&[pair.inline_send(2)]).unwrap();
        for completions in [vec![], vec![2]] {
            pair.expect(&far, 1);
            assert!(channel.event(PATIENCE).unwrap().is_some());
            assert_eq!(ids(&poll(&cq, 2)), completions);
        }
    });
}

#[test]
fn no_signal_is_added_after_an_arming_that_an_earlier_event_follows() {
    ours().test_wake_ups(|| {
        for first_is_solicited in [false, true] {
            let (pair, mut ring) = pair_with_one_cq();
            let a = &pair.a;
            a.send_cq.arm(first_is_solicited).unwrap();
            receive(&pair, &mut ring, IBV_SEND_SOLICITED);
            a.send_cq.arm(false).unwrap();
            await_event(&pair);
            take(&a.send_cq, 1);
            if has_spare_event(&pair) {
                a.send_cq.arm(false).unwrap();
            }
            a.qp.post_send(&[pair.write(1).inline().unsignalled()]).unwrap();
            assert_no_event(&pair);
            a.qp.post_send(&[pair.write(2)]).unwrap();
            await_event(&pair);
            assert_eq!(ids(&poll_all(&a.send_cq, 2)), [2]);
        }
    });
}

#[test]
fn a_dropped_arming_survives_the_late_reading_of_an_earlier_event() {
    ours().flags(["--drop-doorbells", "0.3"]).test_wake_ups(|| {
        for solicited_only in [false, true] {
            let (pair, mut ring) = pair_with_one_cq();
            let cq = &pair.a.send_cq;
            for _ in 0..40 {
                cq.arm(solicited_only).unwrap();
                receive(&pair, &mut ring, IBV_SEND_SOLICITED);
                cq.arm(solicited_only).unwrap();
                await_event(&pair);
                take(cq, 1);
                receive(&pair, &mut ring, IBV_SEND_SOLICITED);
                await_event(&pair);
                take(cq, 1);
            }
        }
    });
}

#[test]
fn a_dropped_arming_survives_a_narrower_one() {
    ours().flags(["--drop-doorbells", "0.3"]).test_wake_ups(|| {
        let (pair, mut ring) = pair_with_one_cq();
        let cq = &pair.a.send_cq;
        for _ in 0..40 {
            [false, true].iter().for_each(|solicited_only| cq.arm(*solicited_only).unwrap());
            receive(&pair, &mut ring, 0);
            await_event(&pair);
            take(cq, 1);
        }
    });
}

#[test]
fn a_dropped_arming_finds_a_solicited_cqe_that_a_control_verb_set_aside() {
    ours().flags(["--drop-doorbells", "0.3"]).test_wake_ups(|| {
        for _ in 0..30 {
            let (pair, mut ring) = pair_with_one_cq();
            let (a, b) = (&pair.a, &pair.b);
            let idle = a.host.pd.create_qp(&QpConfig::rc(&a.send_cq)).unwrap();
            a.post_recv(&a.receives(0..2)).unwrap();
            a.send_cq.arm(true).unwrap();
            b.qp.post_send(&[b.send(1).with(IBV_SEND_SOLICITED), b.send(2)]).unwrap();
            (0..2).for_each(|_| _ = ring.await_next());
            drop(idle);
            await_event(&pair);
        }
    });
}
