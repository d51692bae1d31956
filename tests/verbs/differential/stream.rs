//! The programs that both providers run. They poll only when the NIC has written every CQE, so
//! that what each poll consumes, and so each doorbell, follows from the seed alone.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stream {
    pub transport: Transport,
    pub modern: bool,
    pub requests: u64,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// A digest of them.
    pub completions: u64,
    pub receive_calls: usize,
    pub sq_ring_bytes: usize,
    pub is_xrc: bool,
}

impl Stream {
    pub fn run(self) -> Summary {
        let setup = Setup { modern: self.modern, depth: 24, ..Setup::of(self.transport) };
        let pair = Pair::with(setup);
        let Pair { a, b, .. } = &pair;
        let mut traffic = Traffic::new(&pair, 0x9ed2);
        let [mut sent, mut received] = [&a.send_cq, &b.recv_cq].map(CqRing::of);
        let mut finish = |traffic: &mut Traffic| {
            sent.await_sends(traffic.requests);
            (0..traffic.due().1).for_each(|_| _ = received.await_next());
            let step = traffic.rng.usize(1..=16);
            traffic.check(poll_all(&a.send_cq, step), poll_all(&b.recv_cq, step));
        };

        if self.transport != Transport::Xrc && !a.host.context.is_iwarp() {
            for length in 0..=256 {
                traffic.post(&[Plan::new(Kind::ALL[length % 5], length).inline()]);
                finish(&mut traffic);
            }
        }
        while traffic.requests < self.requests {
            // An armed CQ gets no added signals, so the start goes without.
            let arming = traffic.rng.u8(if traffic.requests < 1000 { 8..32 } else { 0..32 });
            // No send is solicited for its own CQ, so that stays armed through later polls.
            if arming < 8 {
                a.send_cq.arm(arming == 0).unwrap();
            }
            traffic.post_random(setup.depth as usize);
            if (1..8).contains(&arming) {
                assert!(a.channel.event(PATIENCE).unwrap().is_some());
            }
            finish(&mut traffic);
        }
        Summary {
            completions: traffic.digest(),
            receive_calls: traffic.receive_calls,
            sq_ring_bytes: qp_info(&a.qp).sq.unwrap().ring.bytes as usize,
            is_xrc: pair.is_xrc(),
        }
    }
}

/// Each failure with the flushes that follow it, and then the same QPs used again.
pub fn failures() -> Summary {
    let hosts = Host::both();
    let mut digest = DefaultHasher::new();
    let pairs = Failure::ALL.map(|failure| failure.pair(&hosts));
    for (failure, pair) in Failure::ALL.into_iter().zip(&pairs) {
        let Pair { a, b, .. } = pair;
        let [mut sent, mut flushed, mut received] =
            [&a.send_cq, &a.recv_cq, &b.recv_cq].map(CqRing::of);
        a.post_recv(&a.receives(10..13)).unwrap();
        a.qp.post_send(&[failure.request(pair, 1)]).unwrap();
        sent.await_next();
        flushed.await_next();
        if failure.statuses().1.is_some() {
            received.await_next();
        }
        a.qp.post_send(&[pair.write(2).unsignalled(), pair.write(3), pair.write(4)]).unwrap();
        sent.await_next();

        let mut all = [&a.send_cq, &b.recv_cq].map(|cq| poll_all(cq, 1)).concat();
        assert_eq!(statuses(&all)[..2], [(1, failure.statuses().0), (2, IBV_WC_WR_FLUSH_ERR)]);
        // Stock does not write the opcode of a flushed receive.
        let as_receive = |flush| Completion { opcode: IBV_WC_RECV, ..flush };
        all.extend(poll_all(&a.recv_cq, 2).into_iter().map(as_receive));
        all.hash(&mut digest);

        for state in [IBV_QPS_ERR, IBV_QPS_RESET] {
            [a, b].iter().for_each(|end| end.qp.move_to(state).unwrap());
        }
        connect_pair(&a.qp, &b.qp, &Link::default()).unwrap();
        a.qp.post_send(&[pair.write(5).inline()]).unwrap();
        take(&a.send_cq, 1).hash(&mut digest);
    }
    Summary { completions: digest.finish(), ..Summary::default() }
}
