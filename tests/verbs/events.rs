//! Completion events and asynchronous events.

use crate::support::*;

#[test]
fn arming_gives_one_event() {
    wake_ups_on_both(|| {
        let pair = Pair::new();
        let a = &pair.a;
        for id in 0..3 {
            a.send_cq.arm(false).unwrap();
            a.qp.post_send(&[pair.write(id)]).unwrap();
            assert_eq!(a.channel.event(PATIENCE).unwrap(), Some(a.send_cq.raw()));
            assert_eq!(ids(&poll(&a.send_cq, 2)), [id]);
        }
        a.qp.post_send(&[pair.write(3)]).unwrap();
        take(&a.send_cq, 1);
        assert_eq!(a.channel.event(A_MOMENT).unwrap(), None);
    });
}

#[test]
fn solicited_arming_wakes_for_solicited_messages_and_errors_only() {
    wake_ups_on_both(|| {
        let Pair { a, b, .. } = Pair::new();
        let woken = Some(b.recv_cq.raw());
        b.post_recv(&b.receives(0..5)).unwrap();
        for request in [a.send(0).inline(), a.send(0)] {
            b.recv_cq.arm(true).unwrap();
            for (flags, wait, event) in [(0, A_MOMENT, None), (IBV_SEND_SOLICITED, PATIENCE, woken)]
            {
                a.qp.post_send(&[request.clone().with(flags)]).unwrap();
                take(&a.send_cq, 1);
                assert_eq!(b.channel.event(wait).unwrap(), event);
                // The doorbell of this poll must not disarm the CQ.
                take(&b.recv_cq, 1);
            }
        }
        b.recv_cq.arm(true).unwrap();
        b.qp.move_to(IBV_QPS_ERR).unwrap();
        assert_eq!(b.channel.event(PATIENCE).unwrap(), woken);
    });
}

#[test]
fn asynchronous_events_arrive_and_nothing_is_printed() {
    let body = Body::new(|()| {
        let hosts = Host::both();
        let expect = |end: &End, kind| {
            let event = end.host.context.async_event(PATIENCE).unwrap();
            assert_eq!(event, Some(AsyncEvent { kind, object: end.qp.raw().addr() }));
        };
        for (failure, kind) in [
            (Failure::RemoteKey, IBV_EVENT_QP_ACCESS_ERR),
            (Failure::MisalignedAtomic, IBV_EVENT_QP_REQ_ERR),
        ] {
            let pair = failure.pair(&hosts);
            pair.a.qp.post_send(&[failure.request(&pair, 1), pair.write(2)]).unwrap();
            take(&pair.a.send_cq, 2);
            expect(&pair.b, kind);
        }

        let Pair { a, .. } = Pair::new();
        let drain =
            ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
        a.qp.modify(drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY).unwrap();
        expect(&a, IBV_EVENT_SQ_DRAINED);
    });
    assert_eq!(ours().call(&body, ()).passed().stderr, "");
}

#[test]
fn an_overrun_cq_raises_an_event() {
    let body = Body::new(|()| {
        let pair = Pair::with(Setup { depth: 1024, cq_depth: 1, ..Setup::default() });
        let a = &pair.a;
        a.qp.post_send(&pair.writes(0..1024)).unwrap();
        let overrun = AsyncEvent { kind: IBV_EVENT_CQ_ERR, object: a.send_cq.raw().addr() };
        assert_eq!(a.host.context.async_event(PATIENCE).unwrap(), Some(overrun));
    });
    let outcome = ours().call(&body, ());
    assert!(outcome.returned.is_some(), "{outcome}");
    let violations: Vec<_> = outcome.stats.counters.violations.into_keys().collect();
    assert_eq!(violations, [qedr_emu_api::Violation::CqOverrun]);
}
