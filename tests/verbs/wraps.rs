//! Nothing changes when a queue's 16-bit counts wrap. A CQ's laps start just before their wrap, so
//! every test crosses that. The 32-bit counts are too far off for a program to reach here.

use qedr_tests::ScriptedNic;

use crate::support::*;

/// It does not divide the wrap, so one list lies across that.
const LIST: u64 = 60;
const PAST_THE_WRAP: u64 = (1 << 16) + 4 * LIST;

fn lists() -> impl Iterator<Item = std::ops::Range<u64>> {
    (0..PAST_THE_WRAP).step_by(LIST as usize).map(|first| first..first + LIST)
}

fn messages_cross_the_wrap(transport: Transport) {
    on_both(&[], || {
        let Pair { a, b, .. } = &Pair::with(Setup::of(transport));
        for list in lists() {
            let numbered = |id| SendWr { op: Op::SendWithImm(id as u32), ..a.send(id) };
            b.post_recv(&b.receives(list.clone())).unwrap();
            a.qp.post_send(&Vec::from_iter(list.clone().map(numbered))).unwrap();
            let [sent, received] = [&a.send_cq, &b.recv_cq].map(|cq| take(cq, LIST as usize));
            let expected = Vec::from_iter(list.map(|id| (id, IBV_WC_SUCCESS)));
            assert_eq!([statuses(&sent), statuses(&received)], [&expected[..]; 2]);
            assert!(received.iter().all(|message| u64::from(message.imm_or_key) == message.id));
        }
    });
}

#[test]
fn messages_cross_the_wrap_of_an_sq_and_an_rq() {
    messages_cross_the_wrap(Transport::Rc);
}

#[test]
fn messages_cross_the_wrap_of_an_srq() {
    messages_cross_the_wrap(Transport::Srq);
}

#[test]
fn a_flush_crosses_the_wrap_of_an_sq_and_an_rq() {
    on_both(&[], || {
        let Pair { a, .. } = &Pair::new();
        a.qp.move_to(IBV_QPS_ERR).unwrap();
        for list in lists() {
            a.post_recv(&a.receives(list.clone())).unwrap();
            a.qp.post_send(&a.sends(list.clone())).unwrap();
            let expected = Vec::from_iter(list.map(|id| (id, IBV_WC_WR_FLUSH_ERR)));
            for cq in [&a.send_cq, &a.recv_cq] {
                assert_eq!(statuses(&take(cq, LIST as usize)), expected);
            }
        }
    });
}

#[test]
fn every_send_still_bursts_past_the_wrap_of_the_added_signals() {
    const SIGNAL_EVERY: u64 = 32;
    let body = Body::new(|()| {
        let pair = Pair::for_many();
        let cq = pair.a.host.context.create_cq(64).unwrap();
        let qp = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        let mut nic = ScriptedNic::new(&cq, std::slice::from_ref(&qp));
        for id in 1..=PAST_THE_WRAP * SIGNAL_EVERY / (SIGNAL_EVERY - 1) {
            let (send, is_signalled) = (pair.inline_send(id), id % SIGNAL_EVERY == 0);
            qp.post_send(&[if is_signalled { send } else { send.unsignalled() }]).unwrap();
            nic.see_post(0);
            nic.finish(0, id);
            assert_eq!(ids(&poll(&cq, 2)), Vec::from_iter(is_signalled.then_some(id)));
        }
        nic.tally
    });
    on(Provider::Stock).flags(["--inert"]).call(&body, ()).value();
    let tally = uncounted(inert()).call(&body, ()).value();
    assert!(tally.cqes - tally.sends / SIGNAL_EVERY > 1 << 16, "{tally:?}");
    assert_eq!(tally.edpm, tally.sends);
}
