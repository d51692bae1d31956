//! Threads that share queues.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use crate::support::*;

/// Repeats a post for as long as its queue is full.
fn when_there_is_room(mut post: impl FnMut() -> Result<(), PostError>) {
    wait_until(|| post().inspect_err(|error| assert_eq!(error.code, libc::ENOMEM)).is_ok());
}

/// The ids of the next `count` completions, which must all be successes.
fn successes(cq: &Cq, count: u64) -> Vec<u64> {
    let mut all = Vec::new();
    while (all.len() as u64) < count {
        all.extend(take(cq, 1));
        all.extend(poll(cq, 7));
    }
    assert!(all.iter().all(|completion| completion.status == IBV_WC_SUCCESS));
    ids(&all)
}

#[test]
fn threads_post_to_one_qp_while_others_poll_it() {
    const EACH: u64 = 4000;
    for modern in [false, true] {
        ours().test(|| {
            let Pair { a, b, .. } = &Pair::with(Setup { modern, depth: 16, ..Setup::default() });
            thread::scope(|scope| {
                for poster in 0..2 {
                    scope.spawn(move || {
                        for id in poster * EACH..(poster + 1) * EACH {
                            let send =
                                [SendWr { op: Op::SendWithImm(id as u32), ..a.send(id).inline() }];
                            if modern && poster == 0 {
                                wait_until(|| a.qp.post_batch(&send).is_ok());
                            } else {
                                when_there_is_room(|| a.qp.post_send(&send));
                            }
                        }
                    });
                }
                scope.spawn(|| {
                    (0..2 * EACH)
                        .for_each(|id| when_there_is_room(|| b.post_recv(&b.receives([id]))))
                });
                let sent = scope.spawn(|| successes(&a.send_cq, 2 * EACH));

                let received: Vec<_> = (0..2 * EACH).flat_map(|_| take(&b.recv_cq, 1)).collect();
                let sent = sent.join().unwrap();
                assert_eq!(ids(&received), Vec::from_iter(0..2 * EACH));
                assert!(
                    received
                        .iter()
                        .map(|receive| u64::from(receive.imm_or_key))
                        .eq(sent.iter().copied())
                );
                let (first, second): (Vec<u64>, Vec<u64>) = sent.iter().partition(|id| **id < EACH);
                assert_eq!([first, second].concat(), Vec::from_iter(0..2 * EACH));
            });
        });
    }
}

#[test]
fn one_srq_is_fed_while_two_cqs_are_polled() {
    const EACH: u64 = 3000;
    ours().test(|| {
        let hosts = Host::both();
        let srq = hosts[1].pd.create_srq(32, 1).unwrap();
        let memory = hosts[1].pd.register(2 * EACH as usize * 8).unwrap();
        let pairs = [(); 2].map(|()| {
            let mut pair = Pair::in_reset(&hosts, Setup::default());
            let config = QpConfig { srq: Some(srq.clone()), ..QpConfig::rc(&pair.b.recv_cq) };
            pair.b.qp = hosts[1].pd.create_qp(&config).unwrap();
            pair.link.min_rnr_timer = 1;
            pair.connect();
            pair
        });
        let mut all = thread::scope(|scope| {
            let pollers = pairs.each_ref().map(|Pair { a, b, .. }| {
                scope.spawn(|| {
                    for first in (0..EACH).step_by(10) {
                        let messages: Vec<_> = (first..first + 10).map(u64::to_ne_bytes).collect();
                        let send =
                            |data| SendWr::new(0, Op::Send, [Sge::unregistered(data)]).inline();
                        let list: Vec<_> = messages.iter().map(|message| send(message)).collect();
                        a.qp.post_send(&list).unwrap();
                        successes(&a.send_cq, 10);
                    }
                });
                scope.spawn(|| successes(&b.recv_cq, EACH))
            });
            for id in 0..2 * EACH {
                when_there_is_room(|| {
                    srq.post(&[RecvWr::new(id, [memory.sge(id as usize * 8, 8)])])
                });
            }
            let received = pollers.map(|poller| poller.join().unwrap());
            for ids in &received {
                assert!(ids.iter().map(|id| memory.read_u64(*id as usize * 8)).eq(0..EACH));
            }
            received.concat()
        });
        all.sort();
        assert_eq!(all, Vec::from_iter(0..2 * EACH));
    });
}

#[test]
fn qps_are_destroyed_while_their_cq_is_polled() {
    const QPS: u64 = 500;
    const EACH: u64 = 8;
    for modern in [false, true] {
        ours().test(|| {
            let pair = Pair::with(Setup { modern, cq_depth: 16_000, ..Setup::default() });
            let Pair { a, b, link } = &pair;
            let (is_done, newest) = (AtomicBool::new(false), AtomicU64::new(0));
            let mut numbers = Vec::new();
            let seen = thread::scope(|scope| {
                let poller = scope.spawn(|| {
                    let mut seen = Vec::new();
                    while !is_done.load(SeqCst) {
                        seen.extend(poll(&a.send_cq, 1));
                        newest.store(seen.last().map_or(0, |last: &Completion| last.id), SeqCst);
                    }
                    seen
                });
                for nth in 0..QPS {
                    let doomed = a.host.pd.create_qp(&QpConfig::rc(&a.send_cq)).unwrap();
                    let peer = b.host.pd.create_qp(&QpConfig::rc(&b.send_cq)).unwrap();
                    connect_pair(&doomed, &peer, link).unwrap();
                    numbers.push(doomed.number());
                    doomed.post_send(&pair.writes(nth * EACH..(nth + 1) * EACH)).unwrap();
                    if nth % 4 == 0 {
                        wait_until(|| newest.load(SeqCst) > nth * EACH);
                    }
                }
                is_done.store(true, SeqCst);
                poller.join().unwrap()
            });
            // Each QP's completions are its first few, once each.
            assert!(seen.len() as u64 >= QPS / 2);
            assert!(seen.is_sorted_by(|x, y| y.id == x.id + 1 || y.id > x.id && y.id % EACH == 0));
            assert!(seen.iter().all(|one| one.qp_num == numbers[(one.id / EACH) as usize]));
            assert_eq!(poll_all(&a.send_cq, 8), []);
            Traffic::new(&pair, 24).run(100);
        });
    }
}

/// Four threads send inline on idle QPs of one context, at least until `is_enough`.
fn send_at_once(is_enough: impl Fn() -> bool + Sync) {
    let (hosts, is_enough) = (Host::both(), &is_enough);
    thread::scope(|scope| {
        for seed in 0..4 {
            let pair = Pair::between(&hosts, Setup::default());
            scope.spawn(move || {
                let mut traffic = Traffic::new(&pair, seed);
                for nth in (0..).take_while(|nth| *nth < 300 || !is_enough()) {
                    traffic.post(&[Plan::new(Kind::ALL[nth % 5], 256 - nth % 100).inline()]);
                    traffic.finish();
                }
            });
        }
    });
}

// The emulator reports a burst that another one interrupts.
#[test]
fn several_qps_send_by_edpm_at_once() {
    ours().flags(["--dpm-windows", "4"]).test(|| {
        send_at_once(|| true);
        assert_eq!((counters().edpm, counters().sq_doorbells), (1200, 0));
    });
}

#[test]
fn a_thread_that_finds_no_free_window_rings_the_plain_doorbell() {
    for (emulated, windows) in [(ours(), "1"), (like_stock(), "4")] {
        emulated.flags(["--dpm-windows", windows]).test(|| {
            send_at_once(|| counters().sq_doorbells > 0);
            let counters = counters();
            assert_eq!(counters.edpm + counters.sq_doorbells, counters.send_wqes);
        });
    }
}
