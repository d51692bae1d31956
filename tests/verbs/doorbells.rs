//! How many doorbells are rung, and the settings that change it.

use qedr_emu_api::{Counters, RecordKind};
use qedr_hsi::{DbAggCmdSel, RdmaPwmVal32Data};
use zerocopy::FromBytes;

use crate::support::*;

/// What the NIC counted for ours, for ours told to ring like stock, and for stock.
fn counts<T>(body: impl FnOnce() -> T) -> [Counters; 3] {
    // Destroying a QP may ring the CQ doorbell, so the objects outlive the count.
    let body = Body::new(|()| (body(), counters()).1);
    let runs = [ours(), like_stock(), on(Provider::Stock)];
    let counts = runs.map(|run| run.call(&body, ()).value());
    let [default, like_stock, stock] = &counts;
    let all =
        |of: &Counters| of.edpm + of.ldpm + of.sq_doorbells + of.rq_doorbells + of.cq_doorbells;
    assert!(all(default) <= all(stock), "{counts:#?}");
    assert_eq!(like_stock.doorbell_stores, stock.doorbell_stores);
    counts
}

#[test]
fn a_list_of_receives_rings_once() {
    let counts = counts(|| {
        let pair = Pair::new();
        (0..4).for_each(|_| pair.b.post_recv(&pair.b.receives(0..16)).unwrap());
        pair
    });
    let at_rtr = 2;
    assert_eq!(counts.map(|counts| counts.rq_doorbells - at_rtr), [4, 64, 64]);
}

#[test]
fn a_list_of_sends_bursts_its_head_and_rings_once() {
    let counts = counts(|| {
        let pair = Pair::new();
        pair.a.qp.post_send(&vec![pair.write(0).inline(); 16]).unwrap();
        pair
    });
    assert_eq!(counts.map(|counts| (counts.edpm, counts.sq_doorbells)), [(1, 1); 3]);
}

#[test]
fn an_unarmed_cq_rings_eight_times_less_and_still_holds_its_depth() {
    let [default, _, stock] = counts(|| {
        let hosts = Host::both();
        // Each is at an edge of a ring's last page, with the most spare slots or the fewest.
        [1, 63, 111, 112, 127, 128].map(|cq_depth| {
            let pair = Pair::between(&hosts, Setup { cq_depth, depth: 128, ..Setup::default() });
            let mut ring = CqRing::of(&pair.a.send_cq);
            let mut post = |id| {
                pair.a.qp.post_send(&[pair.write(id)]).unwrap();
                ring.await_next();
            };
            (0..cq_depth.into()).for_each(&mut post);
            // The CQ is full again after every poll.
            for id in 0..150 {
                assert_eq!(ids(&poll(&pair.a.send_cq, 1)), [id]);
                post(id + u64::from(cq_depth));
            }
            pair
        })
    });
    assert_eq!(stock.cq_doorbells, 6 * 150);
    assert!(default.cq_doorbells * 8 <= stock.cq_doorbells, "{default:?}");
}

#[test]
fn a_cq_holds_all_the_depth_that_it_reports() {
    for modern in [false, true] {
        ours().test(|| {
            let pair = Pair::with(Setup { modern, depth: 512, ..Setup::default() });
            let cq = &pair.a.send_cq;
            let mut ring = CqRing::of(cq);
            pair.a.qp.post_send(&pair.writes(0..cq.depth().into())).unwrap();
            (0..cq.depth()).for_each(|_| _ = ring.await_next());
            for step in (1..40).chain([1; 70]) {
                assert_eq!(poll(cq, step).len(), step);
                pair.a.qp.post_send(&pair.writes(0..step as u64)).unwrap();
                (0..step).for_each(|_| _ = ring.await_next());
            }
        });
    }
}

#[test]
fn arming_after_deferred_doorbells_loses_no_event_and_invents_none() {
    ours().test(|| {
        let pair = Pair::new();
        let a = &pair.a;
        for polled_unarmed in 0..40 {
            a.qp.post_send(&pair.writes(0..polled_unarmed)).unwrap();
            (0..polled_unarmed).for_each(|_| _ = take(&a.send_cq, 1));
            a.send_cq.arm(false).unwrap();
            assert_eq!(a.channel.event(A_MOMENT / 25).unwrap(), None);
            a.qp.post_send(&[pair.write(99)]).unwrap();
            assert_eq!(a.channel.event(PATIENCE).unwrap(), Some(a.send_cq.raw()));
            assert_eq!(ids(&poll(&a.send_cq, 2)), [99]);
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_cq_is_rung_with_max_under_the_shortcuts_and_with_set_without_them() {
    let body = Body::new(|()| {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 25);
        traffic.run(1000);
        pair.a.send_cq.arm(false).unwrap();
        traffic.run(10);
        let record = CqRing::of(&pair.a.send_cq).info.record.unwrap();
        // SAFETY: the record is mapped while the CQ lives.
        unsafe { (record as *const [u8; 8]).read_volatile() }
    });
    let without_a_pass = ours().env("QEDR_RS_DOORBELLS", "default");
    for (emulated, command) in [
        (ours().env("QEDR_RS_DOORBELLS", "fast"), DbAggCmdSel::MAX),
        (without_a_pass, DbAggCmdSel::SET),
        (like_stock(), DbAggCmdSel::SET),
        (on(Provider::Stock), DbAggCmdSel::SET),
    ] {
        let outcome = emulated.recorded().call(&body, ()).passed();
        let rung = outcome.records.iter().filter(|record| record.kind == RecordKind::CqDoorbell);
        let mut words = Vec::from_iter(rung.map(|doorbell| &doorbell.bytes[..]));
        assert!(words.len() > 2, "{outcome}");
        // What the kernel would replay.
        words.push(outcome.returned.as_ref().unwrap());
        for word in words {
            let doorbell = RdmaPwmVal32Data::read_from_bytes(word).unwrap();
            assert_eq!(doorbell.params.agg_cmd(), command, "{outcome}");
        }
    }
}

#[test]
fn dpm_can_be_turned_off() {
    for emulated in [ours(), like_stock()] {
        emulated.env("QEDR_RS_DPM", "off").test(|| {
            for modern in [false, true] {
                Traffic::new(&Pair::with(Setup { modern, ..Setup::default() }), 17).run(300);
            }
            assert_eq!((counters().edpm, counters().ldpm), (0, 0));
        });
    }
}

#[test]
fn a_misspelt_setting_is_named_and_fails_the_open() {
    let body = Body::new(|()| code(Context::open_index(0)));
    for name in ["QEDR_RS_DOORBELLS", "QEDR_RS_DPM", "QEDR_RS_INLINE"] {
        let outcome = ours().env(name, "stok").call(&body, ());
        assert_eq!(outcome.returned, Some(libc::EINVAL), "{outcome}");
        assert!(outcome.stderr.contains(name), "{outcome}");
    }
}
