//! SRQs and XRC.

use libc::{EINVAL, ENOMEM};

use crate::support::*;

#[test]
fn random_traffic_arrives_through_an_srq_and_through_xrc() {
    for transport in [Transport::Srq, Transport::Xrc] {
        let run = |modern| {
            Traffic::new(&Pair::with(Setup { modern, ..Setup::of(transport) }), 9).run(500)
        };
        on_both(&[], || run(false));
        ours().test(|| run(true));
    }
}

#[test]
fn an_srq_holds_what_was_asked_and_refuses_bad_receives() {
    for transport in [Transport::Srq, Transport::Xrc] {
        ours().test(|| {
            let pair = Pair::with(Setup { depth: 5, ..Setup::of(transport) });
            let Pair { a, b, .. } = &pair;
            let granted = b.srq.as_ref().unwrap().granted();
            assert_eq!((granted.max_wr, granted.max_sge), (5, 4));
            assert_eq!(b.qp.post_recv(&b.receives([0])), refused(EINVAL, 0));
            let wide = RecvWr::new(0, [b.memory.sge(0, 8); 5]);
            assert_eq!(b.post_recv(&[wide]), refused(EINVAL, 0));
            assert_eq!(b.post_recv(&b.receives(0..6)), refused(ENOMEM, 5));

            a.qp.post_send(&[a.send(0).to_srq(pair.remote_srq())]).unwrap();
            assert_eq!(ids(&take(&b.recv_cq, 1)), [0]);
            assert_eq!(b.post_recv(&b.receives(5..7)), refused(ENOMEM, 1));
        });
    }
}

#[test]
fn the_limit_event_comes_when_an_srq_runs_low() {
    on_both(&[], || {
        let Pair { a, b, .. } = Pair::with(Setup { depth: 8, ..Setup::of(Transport::Srq) });
        let srq = b.srq.as_ref().unwrap();
        let limit =
            |srq_limit| srq.modify(ibv_srq_attr { srq_limit, ..srq.granted() }, IBV_SRQ_LIMIT);
        assert_eq!(code(srq.modify(srq.granted(), IBV_SRQ_MAX_WR)), EINVAL);
        srq.post(&b.receives(0..8)).unwrap();
        limit(4).unwrap();
        assert_eq!(srq.query().unwrap().srq_limit, 4);

        let event = AsyncEvent { kind: IBV_EVENT_SRQ_LIMIT_REACHED, object: srq.raw().addr() };
        for (wait, expected) in [(A_MOMENT, None), (PATIENCE, Some(event))] {
            a.qp.post_send(&a.sends(0..3)).unwrap();
            take(&b.recv_cq, 3);
            assert_eq!(b.host.context.async_event(wait).unwrap(), expected);
        }
    });
}

#[test]
fn an_srq_gets_its_room_back_from_a_qp_that_is_reset_or_destroyed() {
    for destroy in [false, true] {
        ours().test(|| {
            let Pair { a, b, .. } = Pair::with(Setup { depth: 4, ..Setup::of(Transport::Srq) });
            b.post_recv(&b.receives(0..4)).unwrap();
            a.qp.post_send(&a.sends(0..4)).unwrap();
            take(&a.send_cq, 4);
            let End { qp, srq, recv_cq, memory, .. } = b;
            if destroy {
                drop(qp)
            } else {
                qp.move_to(IBV_QPS_RESET).unwrap()
            }
            assert_eq!(poll_all(&recv_cq, 8).len(), if destroy { 0 } else { 4 });
            let receives = vec![RecvWr::new(0, [memory.sge(0, 8)]); 5];
            assert_eq!(srq.unwrap().post(&receives), refused(ENOMEM, 4));
        });
    }
}

/// An XRC sender, connected to a receiving QP in `xrcd`.
fn xrc_connection(host: &Host, xrcd: &Xrcd) -> (End, Qp) {
    let (sender, receiver) =
        (host.end(&Setup::of(Transport::Xrc), false), xrcd.create_qp().unwrap());
    connect_pair(&sender.qp, &receiver, &Link::default()).unwrap();
    (sender, receiver)
}

/// Sends one message to a new SRQ of `xrcd`, which it gives back.
fn send_to_new_srq(sender: &End, host: &Host, xrcd: &Xrcd, id: u64) -> Srq {
    let (cq, memory) = (host.context.create_cq(4).unwrap(), host.pd.register(8).unwrap());
    let srq = xrcd.create_srq(&host.pd, &cq, 4, 1).unwrap();
    let number = srq.number().unwrap();
    srq.post(&[RecvWr::new(id, [memory.sge(0, 8)])]).unwrap();
    sender.memory.write(0, &id.to_ne_bytes());
    sender.qp.post_send(&[sender.send(id).to_srq(number)]).unwrap();
    let received = take(&cq, 1)[0];
    assert_eq!((received.id, received.status, received.src_qp), (id, IBV_WC_SUCCESS, number));
    assert_eq!(memory.read_u64(0), id);
    assert_eq!(statuses(&take(&sender.send_cq, 1)), [(id, IBV_WC_SUCCESS)]);
    srq
}

#[test]
fn one_xrc_connection_reaches_each_srq_of_a_domain_shared_by_file() {
    on_both(&[], || {
        let [a, b] = Host::both();
        let file = tempfile::tempfile().unwrap();
        let domains = [(); 2].map(|()| b.context.open_xrcd(Some(&file)).unwrap());
        let (sender, _receiver) = xrc_connection(&a, &domains[0]);
        let srqs =
            [0, 1, 2].map(|id| send_to_new_srq(&sender, &b, &domains[id % 2], id as u64 + 1));
        let [first, second, third] = srqs.map(|srq| srq.number().unwrap());
        assert!(first != second && second != third && third != first);
    });
}

#[test]
fn an_opened_qp_outlives_the_handle_that_created_it() {
    ours().test(|| {
        let [a, b] = Host::both();
        let xrcd = b.context.open_xrcd(None).unwrap();
        let (sender, receiver) = xrc_connection(&a, &xrcd);
        let number = receiver.number();
        let opened = xrcd.open_qp(number).unwrap();
        drop(receiver);
        assert_eq!((opened.number(), opened.state().unwrap()), (number, IBV_QPS_RTR));
        assert_eq!(opened.post_send(&[sender.send(1)]), refused(EINVAL, 0));
        assert_eq!(sender.qp.post_recv(&sender.receives([1])), refused(EINVAL, 0));
        send_to_new_srq(&sender, &b, &xrcd, 1);
        drop(opened);
        assert_eq!(code(xrcd.open_qp(number)), EINVAL);
    });
}
