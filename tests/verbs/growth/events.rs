//! The events of every ring are the program's CQ's.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use qedr_emu_api::Violation;

use super::*;

impl Grower {
    #[track_caller]
    fn assert_woken(&self) {
        assert_eq!(self.channel.event(PATIENCE).unwrap(), Some(self.cq.raw()));
    }

    /// A NIC's ring cannot be disarmed, so an arming may give an event for each.
    fn read_spare_events(&self) {
        while let Some(cq) = self.channel.event(Duration::ZERO).unwrap() {
            assert_eq!(cq, self.cq.raw());
        }
    }
}

#[test]
fn an_arming_gives_an_event_for_a_completion_in_any_ring() {
    for flags in [&[][..], &["--drop-doorbells", "0.2"]] {
        ours().flags(flags).test_wake_ups(|| {
            let grower = Grower::with_three_rings(false);
            for qp in [0, 1, 2, 2, 1, 1, 0, 0, 2].repeat(3) {
                grower.read_spare_events();
                grower.cq.arm(false).unwrap();
                grower.complete(qp, [1]);
                grower.assert_woken();
                assert_eq!(grower.drain(4).concat(), [1]);
            }
        });
    }
}

#[test]
fn a_cq_that_is_not_armed_gives_no_event_and_one_completion_gives_one() {
    ours().test_wake_ups(|| {
        let grower = Grower::with_three_rings(false);
        grower.assert_every_qp_works();
        grower.cq.arm(false).unwrap();
        assert_eq!(grower.channel.event(A_MOMENT).unwrap(), None);
        grower.complete(1, [1]);
        grower.assert_woken();
        grower.drain(4);
        grower.complete(1, [2]);
        assert_eq!(grower.channel.event(A_MOMENT).unwrap(), None);
    });
}

#[test]
fn an_arming_covers_a_ring_that_is_added_later() {
    ours().test_wake_ups(|| {
        for solicited_only in [false, true] {
            let mut grower = Grower::new(STEP, false);
            grower.add_qp(STEP);
            grower.cq.arm(solicited_only).unwrap();
            grower.grow(8 * STEP);
            let pair = &grower.pair;
            let config = QpConfig { recv_depth: 4 * STEP, ..grower.receiver(None) };
            let Connection { near, far } = pair.add_connection(&config);
            near.post_recv(&pair.a.receives(0..2)).unwrap();
            pair.send_back(&far, 0);
            if solicited_only {
                assert_eq!(grower.channel.event(A_MOMENT).unwrap(), None);
                pair.send_back(&far, IBV_SEND_SOLICITED);
            }
            grower.assert_woken();
        }
    });
}

#[test]
fn an_arming_for_solicited_messages_outlasts_a_lap_and_covers_a_ring_that_is_added_later() {
    wake_ups_on_both(|| {
        for reads_an_earlier_event in [false, true] {
            let mut grower = Grower::new(STEP, false);
            grower.add_qp(STEP);
            if reads_an_earlier_event {
                grower.cq.arm(false).unwrap();
                grower.complete(0, [0]);
            }
            grower.cq.arm(true).unwrap();
            if reads_an_earlier_event {
                grower.assert_woken();
                grower.drain(4);
            }
            for _ in 0..CqRing::of(&grower.cq).info.slots / 64 + 2 {
                grower.complete(0, 0..64);
                assert_eq!(grower.drain(16).concat().len(), 64);
            }
            // Stock cannot resize, so there the new QP shares the one ring.
            let Grower { pair, cq, channel, .. } = &grower;
            assert_eq!(cq.resize(16 * STEP).is_err(), pair.a.host.is_stock());

            let Connection { near, far } = pair.add_connection(&grower.receiver(None));
            near.post_recv(&pair.a.receives([1, 2])).unwrap();
            pair.send_back(&far, 0);
            assert_eq!(ids(&take(cq, 1)), [1]);
            assert_eq!(channel.event(Duration::ZERO).unwrap(), None);
            pair.send_back(&far, IBV_SEND_SOLICITED);
            grower.assert_woken();
            assert_eq!(ids(&take(cq, 1)), [2]);
        }
    });
}

#[test]
fn an_arming_that_races_the_growth_covers_the_new_ring() {
    uncounted(ours()).test_wake_ups(|| {
        let pair = Pair::for_many();
        let context = &pair.a.host.context;
        for_each_hold(3, |hold| {
            let channel = context.create_channel().unwrap();
            let cq = context.create_cq_on(STEP, Some(&channel)).unwrap();
            hold.race(|| cq.arm(false).unwrap(), || cq.resize(4 * STEP).unwrap());
            let connection = pair.add_connection(&QpConfig::rc(&cq));
            connection.near.post_send(&pair.inline_writes([1])).unwrap();
            assert_eq!(channel.event(PATIENCE).unwrap(), Some(cq.raw()), "{hold}");
        });
    });
}

#[test]
fn a_sleeper_gets_no_added_signal_in_any_ring() {
    ours().test_wake_ups(|| {
        let mut grower = Grower::new(STEP, false);
        grower.add_qp(STEP);
        grower.cq.arm(false).unwrap();
        grower.complete(0, [1]);
        grower.assert_woken();
        grower.grow(8 * STEP);
        grower.add_qp(4 * STEP);
        let (write, before) =
            ([grower.pair.inline_writes([0]).remove(0).unsignalled()], counters().cqes);
        (0..300).for_each(|_| grower.connections[1].near.post_send(&write).unwrap());
        grower.connections[1].near.post_send(&grower.pair.inline_writes([2])).unwrap();
        take(&grower.cq, 2);
        assert_eq!(counters().cqes, before + 1);
    });
}

#[test]
fn destruction_waits_for_the_acknowledgement_of_any_rings_event() {
    ours().test_wake_ups(|| {
        let verbs = library().unwrap();
        for unacknowledged in 0..3 {
            let grower = Grower::with_three_rings(false);
            let (mut named, mut cq_context, mut ours) = (null_mut(), null_mut(), 0);
            // SAFETY: the CQ is alive, and the field is the program's.
            unsafe { (*grower.cq.raw()).cq_context = (&raw mut ours).cast() };
            for qp in 0..3 {
                grower.cq.arm(false).unwrap();
                grower.complete(qp, [1]);
                if qp == unacknowledged {
                    // SAFETY: the channel is open.
                    let status = unsafe {
                        (verbs.ibv_get_cq_event)(grower.channel.raw(), &mut named, &mut cq_context)
                    };
                    assert_eq!(
                        (status, named, cq_context),
                        (0, grower.cq.raw(), (&raw mut ours).cast())
                    );
                } else {
                    grower.assert_woken();
                }
                grower.drain(4);
            }
            // Events that were never read need no acknowledgement.
            grower.cq.arm(false).unwrap();
            (0..3).for_each(|qp| grower.complete(qp, [1]));
            let Grower { cq, connections, channel, .. } = grower;
            drop(connections);
            thread::scope(|scope| {
                let destroyer = Watched::start(scope, || drop(cq));
                thread::sleep(A_MOMENT);
                assert_ne!(destroyer.activity(), Activity::Returned);
                // SAFETY: the CQ lives until this call.
                unsafe { (verbs.ibv_ack_cq_events)(named, 1) };
            });
            // SAFETY: the channel is open.
            assert_eq!(unsafe { (*channel.raw()).refcnt }, 0);
        }
    });
}

#[test]
fn an_overrun_of_a_later_ring_names_the_programs_cq() {
    let body = Body::new(|()| {
        let mut grower = Grower::new(STEP, false);
        grower.add_qp(STEP);
        grower.grow(4 * STEP);
        grower.add_qp(16 * STEP);
        let writes = grower.pair.inline_writes(0..u64::from(16 * STEP));
        grower.connections[1].near.post_send(&writes).unwrap();
        let overrun = AsyncEvent { kind: IBV_EVENT_CQ_ERR, object: grower.cq.raw().addr() };
        assert_eq!(grower.pair.a.host.context.async_event(PATIENCE).unwrap(), Some(overrun));
    });
    // The body returns only if the CQ can be destroyed after that acknowledgement.
    let outcome = ours().call(&body, ());
    assert!(outcome.returned.is_some(), "{outcome}");
    assert_eq!(outcome.served_by(), Some(Provider::Ours));
    assert_eq!(
        Vec::from_iter(outcome.stats.counters.violations.into_keys()),
        [Violation::CqOverrun]
    );
}
