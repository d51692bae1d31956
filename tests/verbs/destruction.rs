//! Destroying or resetting QPs whose CQEs nobody has polled.

use crate::support::*;

const CQES_EACH: u16 = 16;

/// Connected QPs on one CQ, each with its CQEs waiting among those of the others.
fn crowd(pair: &Pair, ring: &mut CqRing, count: usize) -> Vec<Qp> {
    let Pair { a, b, link } = pair;
    let config =
        QpConfig { send_depth: CQES_EACH.into(), recv_depth: 1, ..QpConfig::rc(&a.send_cq) };
    let (peer, sends) = (b.qp.endpoint(link).unwrap(), a.sends(0..CQES_EACH.into()));
    let busy = |_| {
        let qp = a.host.pd.create_qp(&config).unwrap();
        qp.connect(&peer, link).unwrap();
        qp.post_send(&sends).unwrap();
        qp
    };
    let qps = Vec::from_iter((0..count).map(busy));
    let cqes = Vec::from_iter(qps.iter().map(|qp| Cqe::sends(qp, 0)));
    for count in 1..=CQES_EACH {
        cqes.iter().for_each(|cqe| ring.push(cqe.until(count)));
    }
    qps
}

fn with_room_for(qps: usize) -> Pair {
    Pair::with(Setup { cq_depth: qps as u32 * u32::from(CQES_EACH), ..Setup::default() })
}

#[test]
fn destroying_a_qp_costs_no_more_among_8000_than_among_100() {
    inert().test(|| {
        let [few, many] = [100, 8000].map(|count| {
            let pair = with_room_for(count);
            let mut qps = crowd(&pair, &mut CqRing::of(&pair.a.send_cq), count);
            // The first reads the ring, for them all.
            qps.drain(..count / 2);
            let cost = instructions_of(|| _ = qps.drain(..2));
            let left = poll_all(&pair.a.send_cq, 64);
            assert_eq!(left.len(), qps.len() * usize::from(CQES_EACH));
            cost
        });
        assert!(many < 2 * few, "{few} and {many} instructions");
    });
}

#[test]
fn a_cq_gets_its_room_back_with_no_poll_and_its_ring_is_not_written() {
    ours().test(|| {
        let pair = Pair::with(Setup { cq_depth: 20, ..Setup::default() });
        let Pair { a, b, link } = &pair;
        let mut ring = CqRing::of(&a.send_cq);
        // This completion heads the ring for the whole test.
        a.qp.post_send(&[pair.write(99)]).unwrap();
        ring.await_next();
        let mut kept = Vec::new();
        for round in 0..60 {
            let qps = [a, b].map(|end| end.host.pd.create_qp(&QpConfig::rc(&end.send_cq)).unwrap());
            connect_pair(&qps[0], &qps[1], link).unwrap();
            qps[0].post_send(&pair.writes(0..19)).unwrap();
            (0..19).for_each(|_| _ = ring.await_next());
            let before = ring.bytes();
            match round % 2 {
                0 => drop(qps),
                _ => {
                    qps[0].move_to(IBV_QPS_RESET).unwrap();
                    kept.push(qps);
                }
            }
            assert!(ring.bytes() == before, "the provider wrote to the ring");
        }
        assert_eq!(ids(&poll_all(&a.send_cq, 8)), [99]);
    });
}

/// Fills a CQ with CQEs of a QP that `end` then destroys, behind 50 that stay, of which it polls one.
/// With no further poll, the NIC must know that there is room for as many again.
fn assert_room_comes_back(create_cq: fn(&Host) -> Cq, end: fn(&Cq, Qp)) {
    let Pair { a, b, link } = Pair::new();
    let cq = create_cq(&a.host);
    let (mut ring, dead) = (CqRing::of(&cq), cq.depth() as u16 - 50);
    let qps = [50, dead].map(|count| {
        let qp = a.host.pd.create_qp(&QpConfig { send_depth: 1000, ..QpConfig::rc(&cq) }).unwrap();
        qp.connect(&b.qp.endpoint(&link).unwrap(), &link).unwrap();
        qp.post_send(&a.sends(0..count.into())).unwrap();
        (1..=count).for_each(|count| ring.push(Cqe::sends(&qp, count)));
        qp
    });
    let [_staying, doomed] = qps;
    end(&cq, doomed);
    assert!(ring.known_room() > dead.into(), "{}", ring.known_room());
    assert_eq!(ids(&poll_all(&cq, 16)), Vec::from_iter(1..50));
}

#[test]
fn a_cq_gets_its_room_back_when_an_open_poll_ends() {
    inert().test(|| {
        assert_room_comes_back(
            |host| host.context.create_cq_ex(600, None).unwrap(),
            |cq, qp| {
                let mut qp = Some(qp);
                cq.poll_each(1, |_| qp = None).unwrap();
            },
        );
    });
}

#[test]
fn a_single_threaded_cq_that_another_thread_polled_gets_its_room_back() {
    inert().test(|| {
        assert_room_comes_back(
            |host| host.single_threaded_cq(600),
            |cq, _doomed| std::thread::scope(|scope| _ = scope.spawn(|| poll(cq, 1))),
        );
    });
}
