//! Statuses, cumulative CQEs and flushes, through both polling interfaces.

use crate::support::*;

const SENDS_FLUSHED: u8 = 11;

/// Runs on an inert NIC: on both providers with `ibv_poll_cq`, and on ours with an extended CQ.
fn with_each_poller(body: impl Fn(Setup)) {
    on_both(&["--inert"], || body(Setup::default()));
    inert().test(|| body(Setup::modern()));
}

#[test]
fn every_requester_status_belongs_to_the_last_request_of_its_cqe() {
    let known = [
        IBV_WC_BAD_RESP_ERR,
        IBV_WC_LOC_LEN_ERR,
        IBV_WC_LOC_QP_OP_ERR,
        IBV_WC_LOC_PROT_ERR,
        IBV_WC_MW_BIND_ERR,
        IBV_WC_REM_INV_REQ_ERR,
        IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_OP_ERR,
        IBV_WC_RNR_RETRY_EXC_ERR,
        IBV_WC_RETRY_EXC_ERR,
    ];
    let unknown = [12, 13, 128, 255].map(|code| (code, IBV_WC_GENERAL_ERR));
    with_each_poller(|setup| {
        let hosts = Host::both();
        for (code, status) in (1..).zip(known).chain(unknown) {
            for step in 1..=3 {
                let Pair { a, .. } = Pair::between(&hosts, setup);
                let list = [a.send(1), a.send(2).unsignalled(), a.send(3), a.send(4).unsignalled()];
                a.qp.post_send(&list).unwrap();
                CqRing::of(&a.send_cq).push(Cqe::sends(&a.qp, 4).status(code));
                let expected = [(1, IBV_WC_SUCCESS), (3, IBV_WC_SUCCESS), (4, status)];
                assert_eq!(statuses(&poll_all(&a.send_cq, step)), expected, "status {code}");
            }
        }
    });
}

#[test]
fn every_responder_status_is_reported_for_an_rq_and_an_srq() {
    let known = [
        IBV_WC_SUCCESS,
        IBV_WC_LOC_ACCESS_ERR,
        IBV_WC_LOC_LEN_ERR,
        IBV_WC_LOC_QP_OP_ERR,
        IBV_WC_LOC_PROT_ERR,
        IBV_WC_MW_BIND_ERR,
        IBV_WC_REM_INV_RD_REQ_ERR,
        IBV_WC_WR_FLUSH_ERR,
    ];
    with_each_poller(|setup| {
        for transport in [Transport::Rc, Transport::Srq] {
            let Pair { b, .. } = Pair::with(Setup { transport, ..setup });
            let mut ring = CqRing::of(&b.recv_cq);
            b.post_recv(&b.receives(0..8)).unwrap();
            for code in 0..8 {
                ring.push(match transport {
                    Transport::Rc if code == 7 => Cqe::receives_flushed(&b.qp, 8),
                    Transport::Rc => Cqe::receive(&b.qp, 8).status(code),
                    _ => Cqe::shared_receive(&b.qp, code.into()).status(code),
                });
            }
            let polled = poll_all(&b.recv_cq, 3);
            assert_eq!(statuses(&polled), (0..).zip(known).collect::<Vec<_>>());
            assert!(polled.iter().all(|completion| completion.qp_num == b.qp.number()));
        }
    });
}

#[test]
fn cumulative_cqes_resume_across_polls_of_any_size() {
    let is_signalled = |id: u64| id % 3 == 1;
    with_each_poller(|setup| {
        let hosts = Host::both();
        for step in (1..=20).chain([64]) {
            let Pair { a, .. } = Pair::between(&hosts, setup);
            let request = |id| if is_signalled(id) { a.send(id) } else { a.send(id).unsignalled() };
            a.qp.post_send(&(0..50).map(request).collect::<Vec<_>>()).unwrap();
            let mut ring = CqRing::of(&a.send_cq);
            // The first covers no signalled request, and the second ends in two unsignalled ones.
            for count in [1, 19, 32] {
                ring.push(Cqe::sends(&a.qp, count));
            }
            ring.push(Cqe::sends(&a.qp, 50).status(SENDS_FLUSHED));
            let succeeded = (0..32).filter(|id| is_signalled(*id)).map(|id| (id, IBV_WC_SUCCESS));
            let expected: Vec<_> =
                succeeded.chain((32..50).map(|id| (id, IBV_WC_WR_FLUSH_ERR))).collect();
            assert_eq!(statuses(&poll_all(&a.send_cq, step)), expected, "{step} at a time");

            a.post_recv(&a.receives(0..30)).unwrap();
            let mut ring = CqRing::of(&a.recv_cq);
            ring.push(Cqe::receive(&a.qp, 8));
            ring.push(Cqe::receives_flushed(&a.qp, 17));
            ring.push(Cqe::receives_flushed(&a.qp, 30));
            let status = |id| (id, if id == 0 { IBV_WC_SUCCESS } else { IBV_WC_WR_FLUSH_ERR });
            let expected: Vec<_> = (0..30).map(status).collect();
            assert_eq!(statuses(&poll_all(&a.recv_cq, step)), expected, "{step} at a time");
        }
    });
}

#[test]
fn a_nic_that_coalesces_its_cqes_gives_the_same_completions() {
    on_both(&["--coalesce-cqes"], || {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 5);
        let mut completions = 0;
        while traffic.requests < 2000 {
            traffic.post_random(64);
            completions += traffic.due().0 + traffic.due().1;
            traffic.finish();
        }
        assert!(counters().cqes < completions as u64, "nothing was coalesced");
    });
}

#[test]
fn a_failed_request_ends_with_its_status_and_flushes_the_rest() {
    on_both(&[], || {
        let hosts = Host::both();
        for failure in Failure::ALL {
            let pair = failure.pair(&hosts);
            let (status, at_receiver) = failure.statuses();
            let list = [failure.request(&pair, 1), pair.write(2).unsignalled(), pair.write(3)];
            pair.a.qp.post_send(&list).unwrap();
            let expected = [(1, status), (2, IBV_WC_WR_FLUSH_ERR), (3, IBV_WC_WR_FLUSH_ERR)];
            assert_eq!(statuses(&take(&pair.a.send_cq, 3)), expected, "{failure:?}");
            if let Some(status) = at_receiver {
                assert_eq!(statuses(&take(&pair.b.recv_cq, 1)), [(1, status)], "{failure:?}");
            }
            assert_eq!(pair.a.qp.state().unwrap(), IBV_QPS_ERR);
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn every_field_of_a_completion_is_written() {
    inert().test(|| {
        let Pair { a, .. } = Pair::new();
        a.qp.post_send(&[a.send(1)]).unwrap();
        a.post_recv(&a.receives(2..4)).unwrap();
        CqRing::of(&a.send_cq).push(Cqe::sends(&a.qp, 1));
        let mut ring = CqRing::of(&a.recv_cq);
        ring.push(Cqe::receive(&a.qp, 5));
        ring.push(Cqe::receives_flushed(&a.qp, 2));

        // SAFETY: any bytes are an `ibv_wc`.
        let dirty: ibv_wc = unsafe { std::mem::transmute([0xa5_u8; size_of::<ibv_wc>()]) };
        let mut out = [dirty; 4];
        assert_eq!(a.send_cq.poll_into(&mut out).unwrap(), 1);
        assert_eq!(a.recv_cq.poll_into(&mut out[1..]).unwrap(), 2);
        let blank = Completion { qp_num: a.qp.number(), opcode: IBV_WC_RECV, ..Default::default() };
        let expected = [
            Completion { id: 1, opcode: IBV_WC_SEND, byte_len: 8, ..blank },
            Completion { id: 2, byte_len: 5, ..blank },
            Completion { id: 3, status: IBV_WC_WR_FLUSH_ERR, ..blank },
            Completion::from(&dirty),
        ];
        assert_eq!(out.each_ref().map(Completion::from), expected);
    });
}

#[test]
fn an_extended_cq_takes_both_interfaces_in_turn() {
    inert().test(|| {
        let Pair { a, .. } = Pair::with(Setup::modern());
        assert_eq!(a.send_cq.poll_ex(1).unwrap(), []);
        a.qp.post_send(&a.sends(0..7)).unwrap();
        CqRing::of(&a.send_cq).push(Cqe::sends(&a.qp, 7));
        assert_eq!(a.send_cq.poll(0).unwrap(), []);
        assert_eq!(ids(&a.send_cq.poll_ex(2).unwrap()), [0, 1]);
        assert_eq!(ids(&a.send_cq.poll(2).unwrap()), [2, 3]);
        assert_eq!(ids(&a.send_cq.poll_ex(9).unwrap()), [4, 5, 6]);
        assert_eq!(a.send_cq.poll(1).unwrap(), []);
    });
}

#[test]
fn a_program_may_post_and_arm_in_the_middle_of_an_extended_poll() {
    ours().test(|| {
        let pair = Pair::with(Setup { depth: 1, ..Setup::modern() });
        let a = &pair.a;
        a.qp.post_send(&[pair.write(0)]).unwrap();
        let mut seen = Vec::new();
        wait_until(|| {
            let post_next = |completion: Completion| {
                seen.push(completion.id);
                a.send_cq.arm(false).unwrap();
                a.qp.post_batch(&[pair.write(completion.id + 1)]).unwrap();
            };
            a.send_cq.poll_each(1, post_next).unwrap();
            seen.len() == 10
        });
        assert_eq!(seen, Vec::from_iter(0..10));
    });
}
