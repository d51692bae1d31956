//! A control verb finishes its own work, whatever the CQ's poller is doing.

use std::sync::{Mutex, mpsc};
use std::thread;

use crate::leaks::{assert_no_leak, measurable};
use crate::support::*;

/// Makes a CQ, and polls one completion on a thread that then sleeps while `meanwhile` runs.
fn while_the_poller_sleeps(
    create_cq: fn(&Host) -> Cq,
    leaves_poll_open: bool,
    meanwhile: impl FnOnce(&Pair, &Cq, &mut CqRing),
) {
    let pair = &Pair::for_many();
    // Waiting on a channel would allocate, at a time when the heap is being measured.
    let ((hand_over, handed), asleep) = (mpsc::channel(), &Mutex::new(()));
    thread::scope(|scope| {
        let _until_the_end = asleep.lock();
        scope.spawn(move || {
            let cq = create_cq(&pair.a.host);
            let (qp, mut ring) = (pair.connect_to_nowhere(&QpConfig::rc(&cq)), CqRing::of(&cq));
            qp.post_send(&[pair.inline_send(1)]).unwrap();
            ring.push(Cqe::sends(&qp, 1));
            let mut open = Some(OpenPoll::start(&cq));
            open.take_if(|_| !leaves_poll_open);
            hand_over.send((cq, ring)).unwrap();
            drop(asleep.lock());
        });
        let (cq, mut ring) = handed.recv().unwrap();
        meanwhile(pair, &cq, &mut ring);
    });
}

fn beside_each_sleeping_poller(meanwhile: fn(&Pair, &Cq, &mut CqRing)) {
    let single_threaded: fn(&Host) -> Cq = |host| host.single_threaded_cq(64);
    let shared: fn(&Host) -> Cq = |host| host.context.create_cq_ex(64, None).unwrap();
    for (create_cq, is_open) in [(single_threaded, false), (single_threaded, true), (shared, true)]
    {
        measurable(inert()).test(|| while_the_poller_sleeps(create_cq, is_open, meanwhile));
    }
}

#[test]
fn qps_that_come_and_go_leave_nothing() {
    beside_each_sleeping_poller(|pair, cq, _| {
        assert_no_leak(2000, || drop(pair.a.host.pd.create_qp(&QpConfig::rc(cq)).unwrap()));
    });
}

#[test]
fn resets_and_xrc_srqs_leave_nothing() {
    beside_each_sleeping_poller(|pair, cq, _| {
        let Host { context, pd } = &pair.a.host;
        let (qp, xrcd) =
            (pd.create_qp(&QpConfig::rc(cq)).unwrap(), context.open_xrcd(None).unwrap());
        assert_no_leak(200, || {
            qp.to_init(&pair.link).and_then(|()| qp.move_to(IBV_QPS_RESET)).unwrap();
            xrcd.create_srq(pd, cq, 4, 1).unwrap();
        });
    });
}

#[test]
fn a_destroyed_qps_cqes_give_their_slots_back_at_once() {
    beside_each_sleeping_poller(|pair, cq, ring| {
        for _ in 0..50 {
            assert!(ring.known_room() >= 60, "{}", ring.known_room());
            let qp = pair.connect_to_nowhere(&QpConfig::rc(cq));
            qp.post_send(&pair.inline_writes(0..60)).unwrap();
            (1..=60).for_each(|count| ring.push(Cqe::sends(&qp, count)));
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn destroying_an_idle_qp_copies_no_other_qps_cqes() {
    const WAITING: u16 = 30_000;
    inert().test(|| {
        let pair = Pair::for_many();
        let cq = pair.a.host.context.create_cq(WAITING.into()).unwrap();
        let idle = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        let config = QpConfig { send_depth: WAITING.into(), ..QpConfig::rc(&cq) };
        let (busy, mut ring) = (pair.connect_to_nowhere(&config), CqRing::of(&cq));
        busy.post_send(&pair.inline_writes(0..WAITING.into())).unwrap();
        let cqe = Cqe::sends(&busy, 0);
        (1..=WAITING).for_each(|count| ring.push(cqe.until(count)));
        // SAFETY: it only reads the allocator's counts.
        let heap = || unsafe { libc::mallinfo2() };
        let bytes = |heap: libc::mallinfo2| heap.uordblks + heap.hblkhd;
        let before = bytes(heap());
        drop(idle);
        let growth = bytes(heap()).saturating_sub(before);
        assert!(growth < WAITING.into(), "the heap grew by {growth} bytes");
        assert_eq!(ids(&poll_all(&cq, 1024)), Vec::from_iter(0..WAITING.into()));
    });
}
