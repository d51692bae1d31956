//! A growth that cannot be made changes nothing.

use libc::{EINVAL, ENOMEM, EOPNOTSUPP};

use super::*;

/// More than any of these CQs' first rings holds, spare slots included.
const TOO_DEEP: u32 = 8 * STEP;

impl Grower {
    #[track_caller]
    fn assert_refused(&self, depth: u32, errno: i32) {
        let state = || (self.cq.depth(), qedr_emu_api::objects().unwrap());
        let before = state();
        assert_eq!(code(self.cq.resize(depth)), errno);
        assert_eq!(state(), before);
    }
}

#[test]
fn a_cq_does_not_grow_while_its_queues_could_overflow_their_ring() {
    type Crowd = fn(&Grower) -> Box<dyn Send>;
    fn qp(grower: &Grower, config: QpConfig) -> Qp {
        grower.pair.a.host.pd.create_qp(&config).unwrap()
    }
    fn srq_user(grower: &Grower, depth: u32) -> Qp {
        qp(grower, grower.receiver(Some(&grower.pair.a.host.pd.create_srq(depth, 1).unwrap())))
    }
    let crowds: [Crowd; 7] = [
        |it| Box::new(qp(it, it.sender(TOO_DEEP))),
        |it| Box::new([(); 32].map(|()| qp(it, it.sender(TOO_DEEP / 32)))),
        |it| Box::new(qp(it, QpConfig { kind: IBV_QPT_XRC_SEND, ..it.sender(TOO_DEEP) })),
        |it| Box::new(qp(it, QpConfig { recv_depth: TOO_DEEP, ..it.receiver(None) })),
        |it| Box::new(srq_user(it, TOO_DEEP)),
        |it| Box::new([(); 32].map(|()| srq_user(it, TOO_DEEP / 32))),
        |it| {
            let Host { context, pd } = &it.pair.a.host;
            Box::new(context.open_xrcd(None).unwrap().create_srq(pd, &it.cq, TOO_DEEP, 1).unwrap())
        },
    ];
    ours().test(|| {
        for crowd in crowds {
            let mut grower = Grower::new(STEP, false);
            grower.add_qp(8);
            grower.complete(0, [1]);
            let crowd = crowd(&grower);
            grower.assert_refused(2 * TOO_DEEP, EOPNOTSUPP);
            assert_eq!(grower.drain(4), [[1]]);
            drop(crowd);
            grower.grow(2 * TOO_DEEP);
            grower.assert_every_qp_works();
        }
    });
}

#[test]
fn a_later_ring_that_could_overflow_stops_the_next_growth() {
    ours().test(|| {
        let mut grower = Grower::with_three_rings(false);
        grower.add_qp(64 * STEP);
        grower.assert_refused(128 * STEP, EOPNOTSUPP);
        grower.assert_every_qp_works();
    });
}

#[test]
fn a_depth_that_no_cq_can_have_is_refused() {
    ours().test(|| {
        let grower = Grower::with_three_rings(false);
        let most = grower.pair.a.host.context.query_device().unwrap().max_cqe as u32;
        [0, most + 1, u32::MAX].iter().for_each(|depth| grower.assert_refused(*depth, EINVAL));
        grower.assert_every_qp_works();
    });
}

#[test]
fn a_growth_that_runs_out_of_memory_changes_nothing() {
    let failures: [fn(u64); 3] = [
        |nth| qedr_emu_api::fail_command(nth).unwrap(),
        |nth| qedr_emu_api::fail_mmap(nth).unwrap(),
        fail_allocation,
    ];
    ours().test(|| {
        for fail in failures {
            let mut grower = Grower::new(STEP, false);
            grower.add_qp(STEP);
            let state = || (grower.cq.depth(), qedr_emu_api::objects().unwrap());
            let before = state();
            for nth in 1.. {
                fail(nth);
                let outcome = grower.cq.resize(TOO_DEEP);
                fail(0);
                if outcome.is_ok() {
                    break;
                }
                assert_eq!((code(outcome), state()), (ENOMEM, before));
                grower.assert_every_qp_works();
            }
            grower.add_qp(TOO_DEEP - STEP);
            grower.complete(1, 0..u64::from(TOO_DEEP - STEP));
            assert_eq!(grower.drain(64)[1].len() as u32, TOO_DEEP - STEP);
        }
    });
}
