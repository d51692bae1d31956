//! A caller is not an OS thread: a runtime may move it to another in the middle of a batch or a poll,
//! and run a second caller where it was.

use std::thread;

use qedr_tests::ScriptedNic;

use crate::support::*;

struct Moved<'a>(Batch<'a>);

// SAFETY: the verbs tie a batch to no thread, and only one has it at a time.
#[allow(unsafe_code)]
unsafe impl Send for Moved<'_> {}

impl Moved<'_> {
    fn complete_later(mut self, last: &SendWr) {
        thread::sleep(A_MOMENT);
        self.0.push(last);
        self.0.complete().unwrap();
    }
}

#[test]
fn a_post_waits_for_a_batch_that_was_started_on_its_thread() {
    uncounted(ours()).test(|| {
        for as_batch in [true, false] {
            let pair = Pair::with(Setup::modern());
            let qp = &pair.a.qp;
            let mut first = Moved(qp.start_batch().unwrap());
            first.0.push(&pair.write(1));
            thread::scope(|scope| {
                scope.spawn(|| first.complete_later(&pair.write(2)));
                match as_batch {
                    true => qp.post_batch(&[pair.write(3)]).unwrap(),
                    false => qp.post_send(&[pair.write(3)]).unwrap(),
                }
            });
            assert_eq!(ids(&take(&pair.a.send_cq, 3)), [1, 2, 3]);
        }
    });
}

#[test]
fn a_poll_waits_for_an_extended_poll_that_was_started_on_its_thread() {
    uncounted(ours()).test(|| {
        for second_poll in [Cq::poll_ex, Cq::poll] {
            let pair = Pair::with(Setup::modern());
            let cq = &pair.a.send_cq;
            pair.a.qp.post_send(&pair.writes(1..=2)).unwrap();
            CqRing::of(cq).await_sends(2);
            let first = OpenPoll::start(cq);
            thread::scope(|scope| {
                scope.spawn(move || {
                    thread::sleep(A_MOMENT);
                    assert_eq!(first.id(), 1);
                });
                assert_eq!(ids(&second_poll(cq, 4).unwrap()), [2]);
            });
        }
    });
}

#[test]
fn a_caller_that_moves_between_threads_keeps_its_bursts() {
    uncounted(inert()).test(|| {
        let pair = Pair::for_many();
        let cq = pair.a.host.single_threaded_cq(64);
        let qp = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        let mut nic = ScriptedNic::new(&cq, std::slice::from_ref(&qp));
        let mut send = |number| {
            qp.post_send(&[pair.inline_send(number)]).unwrap();
            nic.see_post(0);
            nic.finish(0, number);
        };
        send(1);
        assert_eq!(ids(&poll(&cq, 4)), [1]);
        thread::scope(|scope| _ = scope.spawn(|| (2..=5).for_each(send)));
        assert_eq!(nic.tally.edpm, 5);
    });
}
