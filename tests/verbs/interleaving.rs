//! Verbs in the middle of a batch, of an extended poll, or of another thread's verb.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use libc::{EINVAL, ENOMEM};

use crate::support::*;

/// Polls one completion at a time inside one extended poll, and calls `meanwhile` after each.
fn during_poll(cq: &Cq, count: usize, mut meanwhile: impl FnMut()) -> Vec<u64> {
    let mut ids = Vec::new();
    let visit = |completion: Completion| {
        ids.push(completion.id);
        meanwhile();
    };
    cq.poll_each(count, visit).unwrap();
    ids
}

#[test]
fn a_full_cq_takes_a_replacement_for_each_completion_of_an_open_poll() {
    for emulated in [ours(), like_stock()] {
        emulated.test(|| {
            let hosts = Host::both();
            for cq_depth in [1, 100, 111, 127] {
                let setup = Setup { cq_depth, ..Setup::modern() };
                let depth = hosts[0].context.create_cq(cq_depth).unwrap().depth();
                let pair = Pair::between(&hosts, Setup { depth, ..setup });
                let Pair { a, b, .. } = &pair;
                let [mut sent, mut received] = [&a.send_cq, &b.recv_cq].map(CqRing::of);
                let mut next = 0..;
                let mut send = || {
                    a.qp.post_send(&[pair.write(next.next().unwrap())]).unwrap();
                    sent.await_next();
                };
                (0..depth).for_each(|_| send());
                assert_eq!(during_poll(&a.send_cq, 300, send), Vec::from_iter(0..300));

                poll_all(&a.send_cq, 16);
                let mut next = 0..;
                let mut receive = || {
                    b.post_recv(&b.receives(next.next())).unwrap();
                    a.qp.post_send(&[a.send(0)]).unwrap();
                    take(&a.send_cq, 1);
                    received.await_next();
                };
                (0..depth).for_each(|_| receive());
                assert_eq!(during_poll(&b.recv_cq, 300, receive), Vec::from_iter(0..300));
            }
        });
    }
}

#[test]
fn control_verbs_do_not_disturb_another_threads_single_threaded_cq() {
    inert().test(|| {
        let Pair { a, b, link } = Pair::new();
        let config = QpConfig::rc(&a.host.single_threaded_cq(64));
        let (cq, qp) = (&config.send_cq, a.host.pd.create_qp(&config).unwrap());
        qp.connect(&b.qp.endpoint(&link).unwrap(), &link).unwrap();
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..300 {
                    qedr_emu_api::fail_command(1).unwrap();
                    assert_eq!(code(a.host.pd.create_qp(&config)), ENOMEM);
                    let other = a.host.pd.create_qp(&config).unwrap();
                    other.to_init(&link).and_then(|()| other.move_to(IBV_QPS_RESET)).unwrap();
                }
                is_done.store(true, Ordering::Relaxed);
            });
            let (mut ring, cqe) = (CqRing::of(cq), Cqe::sends(&qp, 0));
            for id in (1..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                qp.post_send(&[a.send(id)]).unwrap();
                ring.push(cqe.until(id as u16));
                assert_eq!(ids(&poll(cq, 2)), [id]);
            }
        });
    });
}

#[test]
fn control_verbs_do_not_wait_for_an_open_poll() {
    let run = |is_elsewhere: bool| {
        let pair = Pair::with(Setup::modern());
        let (a, config) = (&pair.a, QpConfig::rc(&pair.a.send_cq));
        let control = || {
            qedr_emu_api::fail_command(1).unwrap();
            assert_eq!(code(a.host.pd.create_qp(&config)), ENOMEM);
            let other = a.host.pd.create_qp(&config).unwrap();
            other.to_init(&pair.link).and_then(|()| other.move_to(IBV_QPS_RESET)).unwrap();
            a.send_cq.resize(64).unwrap();
        };
        a.qp.post_send(&a.sends(0..3)).unwrap();
        CqRing::of(&a.send_cq).push(Cqe::sends(&a.qp, 3));
        let meanwhile = || match is_elsewhere {
            true => thread::scope(|scope| _ = scope.spawn(control)),
            false => control(),
        };
        assert_eq!(during_poll(&a.send_cq, 9, meanwhile), [0, 1, 2]);
    };
    inert().test(|| [false, true].into_iter().for_each(run));
}

#[test]
fn a_qp_that_is_reset_in_an_open_poll_completes_no_more() {
    inert().test(|| {
        let Pair { a, .. } = Pair::with(Setup::modern());
        a.qp.post_send(&a.sends(0..3)).unwrap();
        let mut ring = CqRing::of(&a.send_cq);
        (1..=3).for_each(|count| ring.push(Cqe::sends(&a.qp, count)));
        assert_eq!(during_poll(&a.send_cq, 9, || a.qp.move_to(IBV_QPS_RESET).unwrap()), [0]);
    });
}

#[test]
fn every_arming_arms_while_another_thread_takes_events() {
    ours().test(|| {
        let pair = Pair::new();
        let a = &pair.a;
        thread::scope(|scope| {
            let (events, taken) = std::sync::mpsc::channel();
            scope.spawn(
                move || {
                    while events.send(a.channel.event(PATIENCE).unwrap().is_some()).is_ok() {}
                },
            );
            let mut ring = CqRing::of(&a.send_cq);
            for id in 0..1000 {
                // The other thread may still be taking the last event.
                a.send_cq.arm(false).unwrap();
                a.qp.post_send(&[pair.write(id)]).unwrap();
                ring.await_next();
                assert_eq!(ids(&poll(&a.send_cq, 2)), [id]);
                assert!(id == 0 || taken.recv().unwrap(), "event {id} never came");
            }
            assert!(taken.recv().unwrap());
            drop(taken);
            a.send_cq.arm(false).unwrap();
            a.qp.post_send(&[pair.write(0)]).unwrap();
        });
    });
}

#[test]
fn a_batch_uses_the_room_that_a_poll_makes_meanwhile() {
    ours().test(|| {
        let pair = Pair::with(Setup { depth: 4, ..Setup::modern() });
        let a = &pair.a;
        a.qp.post_batch(&pair.writes(0..3)).unwrap();
        let mut batch = a.qp.start_batch().unwrap();
        batch.push(&pair.write(3));
        assert_eq!(ids(&take(&a.send_cq, 3)), [0, 1, 2]);
        pair.writes(4..7).iter().for_each(|write| batch.push(write));
        batch.complete().unwrap();
        assert_eq!(ids(&take(&a.send_cq, 4)), [3, 4, 5, 6]);
    });
}

#[test]
fn a_batch_is_flushed_if_its_qp_is_moved_to_the_error_state() {
    ours().test(|| {
        for length in 1..=3 {
            let pair = Pair::with(Setup::modern());
            let mut batch = pair.a.qp.start_batch().unwrap();
            pair.writes(0..length).iter().for_each(|write| batch.push(write));
            pair.a.qp.move_to(IBV_QPS_ERR).unwrap();
            batch.complete().unwrap();
            let flushed = (0..length).map(|id| (id, IBV_WC_WR_FLUSH_ERR));
            assert_eq!(statuses(&take(&pair.a.send_cq, length as usize)), Vec::from_iter(flushed));
        }
    });
}

#[test]
fn a_batch_is_refused_if_its_qp_is_reset() {
    ours().test(|| {
        for length in 1..=3 {
            let pair = Pair::with(Setup::modern());
            Traffic::new(&pair, 21).run(5);
            let mut batch = pair.a.qp.start_batch().unwrap();
            pair.writes(0..length).iter().for_each(|write| batch.push(write));
            [&pair.a, &pair.b].iter().for_each(|end| end.qp.move_to(IBV_QPS_RESET).unwrap());
            pair.connect();
            assert_eq!(recovery_record(&pair.a.qp), 0);
            assert_eq!(code(batch.complete()), EINVAL);
            Traffic::new(&pair, 21).run(50);
        }
    });
}

#[test]
fn a_plain_poll_may_come_inside_an_extended_one() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        let a = &pair.a;
        a.qp.post_batch(&pair.writes(0..3)).unwrap();
        CqRing::of(&a.send_cq).await_sends(3);
        let poll_again = || assert_eq!(ids(&a.send_cq.poll(1).unwrap()), [1]);
        assert_eq!(during_poll(&a.send_cq, 1, poll_again), [0]);
        assert_eq!(ids(&poll(&a.send_cq, 2)), [2]);
    });
}
