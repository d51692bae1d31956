//! A CQ that grew holds what it says, and polls reach all of it.

use super::*;

#[test]
fn a_cq_grows_from_4096_to_16384_and_holds_as_many_unpolled_completions() {
    for is_extended in [false, true] {
        ours().flags(["--strict"]).test(|| {
            let mut grower = Grower::new(4096, is_extended);
            for (qp, depth) in [4096, 8192, 16384, 16384].into_iter().enumerate() {
                grower.grow(depth);
                grower.add_qp(4096);
                // These wait through the growths that follow.
                grower.complete(qp, 0..4096);
            }
            assert_eq!(grower.drain(100), vec![Vec::from_iter(0..4096); 4]);
            grower.assert_every_qp_works();
        });
    }
}

#[test]
fn a_later_qp_can_use_the_whole_depth() {
    for qps_before in [0, 1] {
        ours().test(|| {
            let mut grower = Grower::new(STEP, false);
            (0..qps_before).for_each(|_| grower.add_qp(STEP));
            grower.grow(8 * STEP);
            let depth = grower.cq.depth();
            grower.add_qp(depth);
            grower.complete(qps_before, 0..depth.into());
            assert_eq!(grower.drain(64)[qps_before], Vec::from_iter(0..depth.into()));
        });
    }
}

#[test]
fn a_cq_grows_by_one_qp_at_a_time() {
    ours().test(|| {
        let mut grower = Grower::new(STEP, false);
        for qps in 1..=40 {
            grower.grow(qps * STEP);
            grower.add_qp(STEP);
        }
        grower.assert_every_qp_works();
    });
}

#[test]
fn one_poll_of_either_kind_takes_from_every_ring_and_no_more_than_it_asks() {
    ours().test(|| {
        let grower = Grower::with_three_rings(true);
        for poll in [Cq::poll, Cq::poll_ex] {
            (0..3).for_each(|qp| grower.complete(qp, [1, 2]));
            let counts = [5, 5, 5].map(|most| poll(&grower.cq, most).unwrap().len());
            assert_eq!(counts, [5, 1, 0]);
        }
    });
}

#[test]
fn a_ring_that_is_never_empty_starves_no_other() {
    const MOST: usize = 2 * STEP as usize;
    ours().test(|| {
        let grower = Grower::with_three_rings(true);
        for busy in 0..3 {
            for way in ["ibv_poll_cq", "many extended polls", "one extended poll"] {
                grower.complete(busy, [0; 4]);
                assert_eq!(ids(&poll(&grower.cq, 1)), [0]);
                (0..3).filter(|qp| *qp != busy).for_each(|qp| grower.complete(qp, [1]));
                let mut others = 0;
                let mut replace = |completion: Completion| {
                    others += completion.id;
                    if completion.id == 0 && others < 2 {
                        grower.complete(busy, [0]);
                    }
                };
                let poll = if way == "ibv_poll_cq" { Cq::poll } else { Cq::poll_ex };
                if way == "one extended poll" {
                    grower.cq.poll_each(MOST, replace).unwrap();
                } else {
                    (0..MOST).flat_map(|_| poll(&grower.cq, 1).unwrap()).for_each(&mut replace);
                }
                assert_eq!(others, 2, "{way}, with ring {busy} busy");
                grower.drain(16);
            }
        }
    });
}

#[test]
fn qps_of_every_ring_get_bursts_without_polls() {
    ours().test(|| {
        let grower = Grower::with_three_rings(false);
        for qp in 0..3 {
            let paths = Paths::taken_by(|| (0..20).for_each(|id| grower.complete(qp, [id])));
            assert_eq!(paths, Paths { edpm: 20, ..Paths::NONE });
        }
    });
}

#[test]
fn a_cq_grows_during_an_open_poll() {
    ours().test(|| {
        let mut grower = Grower::new(STEP, true);
        grower.add_qp(STEP);
        grower.complete(0, [1, 2]);
        let open = OpenPoll::start(&grower.cq);
        grower.grow(8 * STEP);
        grower.add_qp(STEP);
        grower.complete(1, [3]);
        assert_eq!(open.id(), 1);
        drop(open);
        assert_eq!(grower.drain(4), [[2], [3]]);
    });
}

#[test]
fn a_cq_grows_wherever_a_poll_is_preempted() {
    uncounted(ours()).test(|| {
        let _keeps_the_nics = Pair::for_many();
        for is_extended in [false, true] {
            for_each_hold(23, |hold| {
                let mut grower = Grower::new(STEP, is_extended);
                grower.add_qp(STEP);
                grower.complete(0, [1, 2]);
                let cq = grower.cq.clone();
                let grow = || {
                    grower.grow(8 * STEP);
                    grower.add_qp(STEP);
                    grower.complete(1, [3]);
                };
                let first = || match is_extended {
                    true => vec![OpenPoll::start(&cq).id()],
                    false => ids(&cq.poll(1).unwrap()),
                };
                let mut polled = hold.race(first, grow).0;
                polled.extend(grower.drain(4).concat());
                polled.sort();
                assert_eq!(polled, [1, 2, 3], "{hold}");
            });
        }
    });
}

#[test]
fn a_cq_shrinks_and_grows_again_and_loses_nothing() {
    ours().test(|| {
        let mut grower = Grower::with_three_rings(false);
        (0..3).for_each(|qp| grower.complete(qp, 0..200));
        // No ring has more than that waiting, but the CQ has. It may refuse, or stay larger.
        match grower.cq.resize(STEP) {
            Ok(()) => assert!(grower.cq.depth() >= 600),
            refusal => assert_eq!(code(refusal), libc::EINVAL),
        }
        grower.grow(600);
        assert_eq!(grower.drain(16), vec![Vec::from_iter(0..200); 3]);
        grower.grow(8);
        grower.assert_every_qp_works();
        grower.grow(32 * STEP);
        grower.add_qp(STEP);
        grower.assert_every_qp_works();
    });
}

#[test]
fn an_srq_serves_qps_of_every_ring_and_counts_once_for_each() {
    ours().test(|| {
        let grower = Grower::new(STEP, false);
        let (pair, depth) = (&grower.pair, u64::from(STEP));
        let srq = pair.a.host.pd.create_srq(STEP, 1).unwrap();
        let connect = |_| pair.add_connection(&grower.receiver(Some(&srq)));
        let mut connections = Vec::from_iter((0..8).map(connect));
        grower.grow(8 * STEP);
        connections.extend((0..8).map(connect));
        srq.post(&pair.a.receives(0..depth)).unwrap();
        (0..depth).for_each(|id| pair.send_back(&connections[id as usize % 16].far, 0));
        let mut filled = ids(&take(&grower.cq, STEP as usize));
        filled.sort();
        assert_eq!(filled, Vec::from_iter(0..depth));
        assert_eq!(srq.post(&pair.a.receives(0..=depth)), refused(libc::ENOMEM, STEP as usize));
    });
}

#[test]
fn xrc_srqs_from_before_and_after_a_growth_complete() {
    ours().test(|| {
        let Grower { pair, cq, .. } = &Grower::new(STEP, false);
        let xrcd = pair.a.host.context.open_xrcd(None).unwrap();
        let before = xrcd.create_srq(&pair.a.host.pd, cq, STEP, 1).unwrap();
        cq.resize(8 * STEP).unwrap();
        let after = xrcd.create_srq(&pair.a.host.pd, cq, 7 * STEP, 1).unwrap();
        let config = QpConfig { kind: IBV_QPT_XRC_SEND, ..QpConfig::rc(&pair.b.recv_cq) };
        let (sender, target) =
            (pair.b.host.pd.create_qp(&config).unwrap(), xrcd.create_qp().unwrap());
        connect_pair(&sender, &target, &pair.link).unwrap();
        for (srq, count) in [(&before, STEP), (&after, 7 * STEP)] {
            srq.post(&pair.a.receives(0..count.into())).unwrap();
            let sends = vec![SendWr::new(0, Op::Send, []).to_srq(srq.number().unwrap()); 64];
            for _ in 0..count / 64 {
                sender.post_send(&sends).unwrap();
                take(&pair.b.recv_cq, 64);
            }
        }
        assert!(take(cq, 8 * STEP as usize).iter().all(|it| it.status == IBV_WC_SUCCESS));
    });
}

#[test]
fn a_storage_target_grows_its_cq_for_32_queues() {
    let outcome =
        ours().flags(["--strict"]).run([&compile("storage.c", &["-libverbs"]).path]).passed();
    assert!(outcome.stdout.contains("32 queues, a CQ of 16384"), "{outcome}");
}
