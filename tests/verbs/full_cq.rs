//! A full CQ has no room for the CQEs of a flush that the program never asked to see.

use crate::support::*;

#[test]
fn a_reset_does_not_overflow_a_full_cq() {
    ours().test(|| {
        for signalling_qps in [0, 48] {
            let pair = Pair::for_many();
            let cq = pair.a.host.context.create_cq(127).unwrap();
            let connect =
                |send_depth| pair.add_connection(&QpConfig { send_depth, ..QpConfig::rc(&cq) });
            let (filler, reset) = (connect(cq.depth()), connect(4));
            let others = Vec::from_iter((0..signalling_qps).map(|_| connect(4)));
            let complete = |qp: &Qp, writes: &[SendWr]| {
                let cqes = counters().cqes + writes.len() as u64;
                qp.post_send(writes).unwrap();
                wait_until(|| counters().cqes >= cqes);
            };
            reset.near.post_recv(&pair.a.receives([0])).unwrap();
            // Polled CQEs that the NIC has not heard of, and added signals, take the spare slots.
            for _ in 0..32 {
                complete(&filler.near, &pair.inline_writes([0]));
                take(&cq, 1);
            }
            for other in others.iter().chain(&others) {
                complete(&other.near, &[pair.inline_writes([0]).remove(0).unsignalled()]);
            }
            let all = 0..u64::from(cq.depth());
            complete(&filler.near, &pair.inline_writes(all.clone()));
            reset.near.move_to(IBV_QPS_RESET).unwrap();
            assert_eq!(ids(&poll_all(&cq, 16)), Vec::from_iter(all));
            filler.near.post_send(&pair.inline_writes([7])).unwrap();
            assert_eq!(ids(&take(&cq, 1)), [7]);
        }
    });
}
