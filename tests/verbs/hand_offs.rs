//! What a control verb leaves for other threads, and other handles, to see.

use std::time::{Duration, Instant};

use qedr_hsi::RdmaCqeRequesterStatusEnum;

use crate::support::*;

#[test]
fn a_poll_during_a_reset_sees_no_flush() {
    ours().test(|| {
        let pair = Pair::for_many();
        let cq = pair.a.host.context.create_cq(64).unwrap();
        for_each_hold(23, |hold| {
            let (near, silent) =
                (pair.a.host.pd.create_qp(&QpConfig::rc(&cq)).unwrap(), pair.far_qp());
            near.connect(&silent.endpoint(&pair.link).unwrap(), &pair.link).unwrap();
            near.post_recv(&pair.a.receives([1])).unwrap();
            near.post_send(&[pair.inline_send(2)]).unwrap();
            let poll_for_a_while = || {
                let (start, mut seen) = (Instant::now(), vec![]);
                while start.elapsed() < Duration::from_millis(1) {
                    seen.extend(poll(&cq, 4));
                }
                seen
            };
            let ((), seen) = hold.race(|| near.move_to(IBV_QPS_RESET).unwrap(), poll_for_a_while);
            assert_eq!(statuses(&seen), [], "{hold}");
        });
    });
}

/// The QP fails by itself, before the RESET or during it, and one CQE flushes five requests.
#[test]
fn every_flush_arrives_if_the_kernel_refuses_a_reset_during_a_poll() {
    on_both(&["--inert"], || {
        let pair = Pair::for_many();
        for (are_sends, fails_first) in [(false, false), (false, true), (true, false), (true, true)]
        {
            // To give a flush back we allocate a backlog, which takes thousands of instructions.
            let stride = if fails_first && !pair.a.host.is_stock() { 499 } else { 13 };
            for_each_hold(stride, |hold| {
                let cq = pair.a.host.context.create_cq(64).unwrap();
                let (qp, mut ring) = (pair.connect_to_nowhere(&QpConfig::rc(&cq)), CqRing::of(&cq));
                let flush = if are_sends {
                    qp.post_send(&pair.a.sends(0..5)).unwrap();
                    Cqe::sends(&qp, 5)
                        .status(RdmaCqeRequesterStatusEnum::WORK_REQUEST_FLUSHED_ERR.0)
                } else {
                    qp.post_recv(&pair.a.receives(0..5)).unwrap();
                    Cqe::receives_flushed(&qp, 5)
                };
                if fails_first {
                    ring.push(flush);
                }
                let fail_and_poll = || {
                    if !fails_first {
                        ring.push(flush);
                    }
                    poll(&cq, 1)
                };
                qedr_emu_api::fail_command(1).unwrap();
                let (reset, mut seen) = hold.race(|| qp.move_to(IBV_QPS_RESET), fail_and_poll);
                assert_eq!(code(reset), libc::ENOMEM);
                seen.extend(poll_all(&cq, 8));
                let expected = Vec::from_iter((0..5).map(|id| (id, IBV_WC_WR_FLUSH_ERR)));
                assert_eq!(statuses(&seen), expected, "{are_sends} {fails_first}, {hold}");
            });
        }
    });
}

#[test]
fn a_qp_that_was_reset_reports_its_next_flush() {
    ours().test(|| {
        let pair = Pair::new();
        let Pair { a, b, .. } = &pair;
        a.post_recv(&a.receives([1])).unwrap();
        [a, b].iter().for_each(|end| end.qp.move_to(IBV_QPS_RESET).unwrap());
        pair.connect();
        a.post_recv(&a.receives([2])).unwrap();
        a.qp.move_to(IBV_QPS_ERR).unwrap();
        assert_eq!(statuses(&take(&a.recv_cq, 1)), [(2, IBV_WC_WR_FLUSH_ERR)]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_cq_is_destroyed_after_an_event_that_the_program_read_from_the_channel_itself() {
    on_both(&[], || {
        let pair = Pair::new();
        let End { send_cq, channel, qp, .. } = &pair.a;
        send_cq.arm(false).unwrap();
        qp.post_send(&pair.writes([1])).unwrap();
        let mut event = [0_u8; 8];
        // SAFETY: the channel and the CQ are live, and the buffer has room for what is read.
        unsafe {
            wait_until(|| libc::read((*channel.raw()).fd, event.as_mut_ptr().cast(), 8) == 8);
            (library().unwrap().ibv_ack_cq_events)(send_cq.raw(), 1);
        }
        let destroyer = std::thread::spawn(|| drop(pair));
        wait_until(|| destroyer.is_finished());
    });
}

#[test]
fn another_handle_connects_an_xrc_target_whatever_its_access() {
    ours().test(|| {
        let [a, b] = Host::both();
        let sender = a.end(&Setup::of(Transport::Xrc), false);
        let xrcd = b.context.open_xrcd(None).unwrap();
        for access in (0..8).map(|remote| remote * IBV_ACCESS_REMOTE_WRITE) {
            let link = Link { access, ..Link::default() };
            let (target, peer) = (xrcd.create_qp().unwrap(), sender.qp.endpoint(&link).unwrap());
            let opened = xrcd.open_qp(target.number()).unwrap();
            assert_eq!(code(target.to_rtr(&peer, &link)), libc::EINVAL);
            target.to_init(&link).unwrap();
            opened.to_rtr(&peer, &link).unwrap();
            assert_eq!(target.state().unwrap(), IBV_QPS_RTR, "access {access}");
        }
    });
}

#[test]
fn a_destroyed_qps_added_signal_does_not_use_up_an_arming() {
    ours().test_wake_ups(|| {
        let pair = Pair::for_many();
        let channel = pair.a.host.context.create_channel().unwrap();
        let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
        let [leaving, staying] = [(); 2].map(|()| pair.add_connection(&QpConfig::rc(&cq)));
        // A CQ with a channel gets no added signal until a QP's 64th send.
        leaving.near.post_send(&pair.inline_writes(0..64)).unwrap();
        take(&cq, 64);
        let cqes = counters().cqes;
        leaving.near.post_send(&[pair.inline_send(1).unsignalled()]).unwrap();
        cq.arm(false).unwrap();
        pair.expect(&leaving.far, 1);
        // The peer's receive, and the added signal.
        wait_until(|| counters().cqes == cqes + 2);
        drop(leaving);
        channel.event(A_MOMENT).unwrap();
        assert_eq!(poll(&cq, 4), []);

        staying.near.post_send(&pair.inline_writes([2])).unwrap();
        assert!(channel.event(PATIENCE).unwrap().is_some());
        assert_eq!(ids(&take(&cq, 1)), [2]);
    });
}
