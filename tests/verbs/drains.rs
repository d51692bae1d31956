//! Every request completes once its QP is in ERR, however far the QP had come.

use crate::support::*;

fn flushed(ids: impl IntoIterator<Item = u64>) -> Vec<(u64, ibv_wc_status)> {
    ids.into_iter().map(|id| (id, IBV_WC_WR_FLUSH_ERR)).collect()
}

#[test]
fn a_qp_that_never_reached_rts_flushes_each_request_once_and_in_order() {
    ours().test(|| {
        let hosts = Host::both();
        for (has_responder, modern) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let Pair { a, b, link } = Pair::in_reset(&hosts, Setup { modern, ..Setup::default() });
            a.qp.to_init(&link).unwrap();
            a.post_recv(&a.receives(0..3)).unwrap();
            if has_responder {
                a.qp.to_rtr(&b.qp.endpoint(&link).unwrap(), &link).unwrap();
            }
            (0..2).for_each(|_| a.qp.move_to(IBV_QPS_ERR).unwrap());
            assert_eq!(statuses(&take(&a.recv_cq, 3)), flushed(0..3));
            // Enough to use each queue's slots again.
            for first in (0..200).step_by(4) {
                a.qp.post_send(&[a.send(first).inline().unsignalled()]).unwrap();
                let others = a.sends(first + 1..first + 4);
                if modern {
                    a.qp.post_batch(&others).unwrap()
                } else {
                    a.qp.post_send(&others).unwrap()
                }
                a.post_recv(&a.receives(first..first + 4)).unwrap();
                for cq in [&a.send_cq, &a.recv_cq] {
                    assert_eq!(statuses(&take(cq, 4)), flushed(first..first + 4));
                }
            }
            assert_eq!([poll_all(&a.send_cq, 4), poll_all(&a.recv_cq, 4)], [[], []]);
        }
        assert_eq!(counters().packets_sent, 0);
    });
}

#[test]
fn qps_that_were_flushed_and_destroyed_with_no_poll_use_none_of_their_cqs_room() {
    inert().test(|| {
        for receives in [0, 1] {
            let Pair { a, link, .. } =
                &Pair::with(Setup { cq_depth: 16, depth: 128, ..Setup::default() });
            let (cq, mut ring) = (&a.send_cq, CqRing::of(&a.send_cq));
            let flushed = |_| {
                let qp = a.host.pd.create_qp(&QpConfig::rc(cq)).unwrap();
                qp.to_init(link).unwrap();
                qp.post_recv(&a.receives(0..receives)).unwrap();
                qp
            };
            let qps = Vec::from_iter((0..300).map(flushed));
            qps.iter().for_each(|qp| qp.move_to(IBV_QPS_ERR).unwrap());
            if receives == 0 {
                cq.resize(cq.depth()).unwrap();
            }
            drop(qps);
            a.qp.post_send(&a.sends(0..cq.depth().into())).unwrap();
            (1..=cq.depth()).for_each(|count| ring.push(Cqe::sends(&a.qp, count as u16)));
            a.qp.move_to(IBV_QPS_RESET).unwrap();
            assert!(ring.known_room() >= cq.depth(), "{}", ring.known_room());
            assert_eq!(poll_all(cq, 4), []);
        }
    });
}

#[test]
fn an_srq_keeps_its_depth_when_a_qp_ends_in_the_middle_of_a_message() {
    let transports = [Transport::Srq, Transport::Xrc];
    for (transport, is_destroyed) in transports.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        ours().flags(["--die-after", "10"]).test(|| {
            let hosts = Host::both();
            let link = Link { mtu: IBV_MTU_256, timeout: 31, ..Link::default() };
            let setup = Setup { depth: 1, link, ..Setup::of(transport) };
            let pair = Pair::between(&hosts, setup);
            let remote_srq = pair.remote_srq();
            let Pair { a, b: End { memory, recv_cq, srq, qp, .. }, .. } = pair;
            let (srq, receive) = (srq.unwrap(), [RecvWr::new(7, [memory.sge(0, End::MEMORY)])]);
            srq.post(&receive).unwrap();
            a.memory.write(0, &vec![1; End::MEMORY]);
            a.qp.post_send(&[
                SendWr::new(0, Op::Send, [a.memory.sge(0, End::MEMORY)]).to_srq(remote_srq)
            ])
            .unwrap();
            // The receiver hears no more after ten packets.
            wait_until(|| !counters().faults.is_empty());
            assert_eq!([memory.read(0, 1), memory.read(End::MEMORY - 1, 1)], [[1], [0]]);
            if is_destroyed {
                drop(qp);
            } else {
                qp.move_to(IBV_QPS_RESET).unwrap();
            }
            // An XRC SRQ's completions are its own, and outlive the QP.
            if !is_destroyed || transport == Transport::Xrc {
                assert_eq!(statuses(&take(&recv_cq, 1)), flushed([7]));
            }
            assert_eq!(srq.post(&receive), Ok(()));
        });
    }
}
