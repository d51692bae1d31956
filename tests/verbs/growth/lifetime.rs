//! The QPs of a CQ that grew come and go, and so does the CQ.
#![allow(unsafe_code)]

use super::*;
use crate::leaks::{assert_no_leak, measurable};

#[test]
fn a_qp_of_any_ring_names_the_programs_cq() {
    ours().test(|| {
        let grower = Grower::with_three_rings(false);
        let both = grower.pair.add_connection(&QpConfig::rc(&grower.cq));
        let senders = grower.connections.iter().map(|it| (&it.near, &grower.other_cq));
        for (qp, recv_cq) in senders.chain([(&both.near, &grower.cq)]) {
            let (expected, queried) =
                ((grower.cq.raw(), recv_cq.raw()), qp.query(IBV_QP_CAP).unwrap().1);
            assert_eq!((queried.send_cq, queried.recv_cq), expected);
            // SAFETY: the QP is alive.
            assert_eq!(unsafe { ((*qp.raw()).send_cq, (*qp.raw()).recv_cq) }, expected);
        }
    });
}

#[test]
fn a_qp_of_any_ring_is_flushed_reset_and_destroyed() {
    ours().test(|| {
        for qp in 0..3 {
            let mut grower = Grower::with_three_rings(false);
            let Connection { near, far } = &grower.connections[qp];
            near.move_to(IBV_QPS_ERR).unwrap();
            near.post_send(&grower.pair.inline_writes([1])).unwrap();
            assert_eq!(statuses(&take(&grower.cq, 1)), [(1, IBV_WC_WR_FLUSH_ERR)]);
            grower.complete(qp, [2]);
            [near, far].iter().for_each(|end| end.move_to(IBV_QPS_RESET).unwrap());
            connect_pair(near, far, &grower.pair.link).unwrap();
            grower.assert_every_qp_works();
            (0..3).for_each(|qp| grower.complete(qp, [3]));
            grower.connections.remove(qp);
            assert_eq!(grower.drain(4), [[3], [3]]);
        }
    });
}

#[test]
fn a_cq_with_a_qp_on_any_ring_is_not_destroyed_even_in_part() {
    ours().test(|| {
        for staying in 0..3 {
            let mut grower = Grower::with_three_rings(false);
            grower.connections = vec![grower.connections.remove(staying)];
            // SAFETY: a CQ that is in use stays alive.
            let status = unsafe { (library().unwrap().ibv_destroy_cq)(grower.cq.raw()) };
            assert_eq!(status, libc::EBUSY);
            grower.add_qp(15 * STEP);
            grower.complete(1, 0..u64::from(15 * STEP));
            assert_eq!(grower.drain(64)[1].len(), 15 * STEP as usize);
            grower.assert_every_qp_works();
        }
    });
}

#[test]
fn cqs_that_grew_leak_nothing() {
    measurable(ours()).test(|| {
        let Host { context, pd } = Host::open(0);
        assert_no_leak(100, || {
            let cq = context.create_cq_on(STEP, Some(&context.create_channel().unwrap())).unwrap();
            let _qps = [STEP, 4 * STEP, 16 * STEP].map(|depth| {
                cq.resize(depth).unwrap();
                pd.create_qp(&QpConfig::rc(&cq)).unwrap()
            });
        });
    });
}

#[test]
fn growing_and_shrinking_again_and_again_uses_nothing_up() {
    measurable(ours()).test(|| {
        let mut grower = Grower::new(STEP, false);
        grower.add_qp(STEP);
        assert_no_leak(50, || {
            grower.grow(8 * STEP);
            drop(grower.pair.a.host.pd.create_qp(&grower.sender(4 * STEP)).unwrap());
            grower.grow(STEP);
        });
    });
}
