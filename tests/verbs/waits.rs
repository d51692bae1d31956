//! A thread that is preempted in a verb holds up no poll, and whoever must wait for it sleeps.
//! Otherwise a real-time thread on the same CPU would spin for ever.

use std::sync::Mutex;
use std::thread;

use qedr_tests::ScriptedNic;

use crate::support::Activity::*;
use crate::support::*;

/// Starts `rival` before each instruction of `verb`, and waits until it is past `passing`. Gives
/// what it was doing the first time that it had not returned.
fn first_wait(verb: impl FnOnce(), rival: impl Fn() + Sync, passing: &[Activity]) -> Activity {
    let mut activity = Running;
    thread::scope(|scope| {
        at_each_instruction(verb, || {
            activity = Watched::start(scope, &rival).after(passing);
            activity == Returned
        });
    });
    activity
}

/// A CQ on which a QP has sends that are finished and not polled, and which always has a
/// completion of another QP waiting.
struct BusyCq<'a> {
    pair: &'a Pair,
    cq: Cq,
    sender: Qp,
    receiver: Qp,
    nic: Mutex<ScriptedNic>,
}

impl<'a> BusyCq<'a> {
    fn new(pair: &'a Pair, is_signalled: bool) -> Self {
        let cq = pair.a.host.context.create_cq_ex(256, None).unwrap();
        let config = QpConfig { send_ops: ALL_SEND_OPS, ..QpConfig::rc(&cq) };
        let [sender, receiver] = [(); 2].map(|()| pair.connect_to_nowhere(&config));
        let mut nic = ScriptedNic::new(&cq, std::slice::from_ref(&sender));
        for number in 1..=3 {
            let send = pair.inline_send(number);
            sender.post_send(&[if is_signalled { send } else { send.unsignalled() }]).unwrap();
            nic.see_post(0);
            nic.finish(0, number);
        }
        let busy = Self { pair, cq, sender, receiver, nic: Mutex::new(nic) };
        (0..2).for_each(|_| busy.receive());
        busy
    }

    fn receive(&self) {
        self.receiver.post_recv(&self.pair.a.receives([0])).unwrap();
        self.nic.lock().unwrap().deliver(Cqe::receive(&self.receiver, 8));
    }

    /// Takes one completion, and leaves an unpolled CQE that no poster has seen.
    fn poll_and_refill(&self) {
        assert_eq!(self.cq.poll(1).unwrap().len(), 1);
        self.receive();
    }
}

#[test]
fn a_poll_or_an_arming_returns_wherever_a_poster_is_preempted() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for (is_signalled, as_batch) in [(true, false), (false, false), (true, true), (false, true)]
        {
            for arms in [false, true] {
                let busy = BusyCq::new(&pair, is_signalled);
                // The rival's polls must not make the queue idle, or the poster has no need to look.
                busy.sender.post_send(&[pair.inline_send(4)]).unwrap();
                let request = [pair.inline_send(5).unsignalled()];
                let mut list = SendList::new(&request);
                let post = || match as_batch {
                    true => busy.sender.post_batch(&request).unwrap(),
                    false => busy.sender.post_send_list(&mut list).unwrap(),
                };
                let rival =
                    || if arms { busy.cq.arm(false).unwrap() } else { busy.poll_and_refill() };
                let activity = first_wait(post, rival, &[Running, Asleep]);
                assert_eq!(activity, Returned, "{is_signalled} {as_batch} {arms}");
            }
        }
    });
}

#[test]
fn a_post_bursts_wherever_a_poll_is_preempted() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for_each_hold(13, |hold| {
            let busy = BusyCq::new(&pair, true);
            let before = busy.nic.lock().unwrap().tally.edpm;
            let post = || busy.sender.post_send(&[pair.inline_send(4)]).unwrap();
            let mut completions = [ibv_wc::default(); 4];
            hold.race(|| busy.cq.poll_into(&mut completions).unwrap(), post);
            let mut nic = busy.nic.lock().unwrap();
            nic.see_post(0);
            assert_eq!(nic.tally.edpm, before + 1, "{hold}");
        });
    });
}

#[test]
fn a_post_returns_wherever_a_poll_or_an_arming_is_preempted() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        for arms in [false, true] {
            let cq = pair.a.host.context.create_cq(4096).unwrap();
            let qp = pair.connect_to_nowhere(&QpConfig { send_depth: 4096, ..QpConfig::rc(&cq) });
            let nic = Mutex::new(ScriptedNic::new(&cq, std::slice::from_ref(&qp)));
            let post = || {
                qp.post_send(&[pair.inline_send(0).unsignalled()]).unwrap();
                let mut nic = nic.lock().unwrap();
                nic.read_wqe(0);
                let sends = nic.tally.sends;
                // The NIC stops, or the poll would find more for ever.
                nic.finish(0, sends.min(8));
            };
            post();
            let verb = || if arms { cq.arm(false).unwrap() } else { _ = cq.poll(1).unwrap() };
            assert_eq!(first_wait(verb, post, &[Running, Asleep]), Returned, "{arms}");
        }
    });
}

#[test]
fn a_verb_that_must_wait_for_a_preempted_one_sleeps() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        let (busy, srq) = (BusyCq::new(&pair, true), pair.a.host.pd.create_srq(1024, 1).unwrap());
        let deep = QpConfig { send_depth: 1024, recv_depth: 1024, ..QpConfig::rc(&busy.cq) };
        let qp = pair.connect_to_nowhere(&deep);
        let send = || qp.post_send(&[pair.inline_send(0)]).unwrap();
        let receive = || qp.post_recv(&pair.a.receives([0])).unwrap();
        let share = || srq.post(&pair.a.receives([0])).unwrap();
        let poll = || _ = busy.cq.poll(1).unwrap();
        let (refill, arm) = (|| busy.poll_and_refill(), || busy.cq.arm(false).unwrap());
        let churn = || drop(pair.a.host.pd.create_qp(&QpConfig::rc(&busy.cq)).unwrap());
        type Verb<'a> = &'a (dyn Fn() + Sync);
        let pairs: [(&str, Verb, Verb); 6] = [
            ("two sends", &send, &send),
            ("two receives", &receive, &receive),
            ("two receives of an SRQ", &share, &share),
            ("two polls", &poll, &refill),
            ("a poll and a control verb", &poll, &churn),
            ("two armings", &arm, &arm),
        ];
        let spins =
            |(_, verb, rival): &(_, Verb, Verb)| first_wait(verb, rival, &[Running]) == Spinning;
        assert_eq!(Vec::from_iter(pairs.into_iter().filter(spins).map(|pair| pair.0)), [""; 0]);
    });
}

#[test]
fn a_post_sleeps_through_an_open_batch_and_a_poll_gets_past_an_open_poll() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        let busy = BusyCq::new(&pair, true);
        let post = || busy.sender.post_send(&[pair.inline_send(4)]).unwrap();
        let activities = thread::scope(|scope| {
            let batch = busy.sender.start_batch().unwrap();
            let poster = Watched::start(scope, post).after(&[Running]);
            drop(batch);
            let _open = OpenPoll::start(&busy.cq);
            [poster, Watched::start(scope, || busy.poll_and_refill()).after(&[Running])]
        });
        assert_eq!(activities, [Asleep, Returned]);
    });
}

/// A turn lasts until the waiter is seen asleep, so a slow machine makes turns longer and not more.
/// The next begins at once, which leaves next to no gap for a waiter that is not given one.
#[test]
fn a_poll_gets_its_turn_though_another_thread_opens_one_extended_poll_after_another() {
    const MOST_TURNS: usize = 100;
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        let busy = BusyCq::new(&pair, true);
        for poll in [Cq::poll, Cq::poll_ex].repeat(20) {
            thread::scope(|scope| {
                let mut open = OpenPoll::start(&busy.cq);
                (0..2).for_each(|_| busy.receive());
                let waiter = Watched::start(scope, || poll(&busy.cq, 1).unwrap());
                let mut turns = 0;
                while waiter.after(&[Running]) != Returned {
                    turns += 1;
                    assert!(turns < MOST_TURNS, "the waiter starves");
                    busy.receive();
                    drop(open);
                    open = OpenPoll::start(&busy.cq);
                }
                assert_eq!(waiter.join().len(), 1);
            });
        }
    });
}
