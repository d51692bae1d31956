//! `ibv_resize_cq` grows a CQ by giving it more rings, and the program still sees one CQ.

mod capacity;
mod events;
mod lifetime;
mod refusals;

use crate::support::*;

/// Of a small CQ, and of each of its QPs.
const STEP: u32 = 256;

/// A CQ with a channel, and QPs whose sends complete in it.
struct Grower {
    pair: Pair,
    channel: Channel,
    cq: Cq,
    /// For the queues that are not to count.
    other_cq: Cq,
    connections: Vec<Connection>,
}

impl Grower {
    fn new(depth: u32, is_extended: bool) -> Self {
        let pair = Pair::for_many();
        let context = &pair.a.host.context;
        let channel = context.create_channel().unwrap();
        let create_cq = if is_extended { Context::create_cq_ex } else { Context::create_cq_on };
        let cq = create_cq(context, depth, Some(&channel)).unwrap();
        let other_cq = context.create_cq(64).unwrap();
        Self { pair, channel, cq, other_cq, connections: vec![] }
    }

    /// It has grown twice, and has a QP from before, between and after. Each growth is too large for
    /// the spare slots.
    fn with_three_rings(is_extended: bool) -> Self {
        let mut grower = Self::new(STEP, is_extended);
        grower.add_qp(STEP);
        for depth in [4 * STEP, 16 * STEP] {
            grower.grow(depth);
            grower.add_qp(STEP);
        }
        grower
    }

    #[track_caller]
    fn grow(&self, depth: u32) {
        self.cq.resize(depth).unwrap();
        assert!(self.cq.depth() >= depth);
    }

    fn sender(&self, send_depth: u32) -> QpConfig {
        QpConfig { send_depth, recv_cq: self.other_cq.clone(), ..QpConfig::rc(&self.cq) }
    }

    /// With no SRQ its RQ has a depth of 64.
    fn receiver(&self, srq: Option<&Srq>) -> QpConfig {
        QpConfig { srq: srq.cloned(), recv_cq: self.cq.clone(), ..QpConfig::rc(&self.other_cq) }
    }

    fn add_qp(&mut self, send_depth: u32) {
        self.connections.push(self.pair.add_connection(&self.sender(send_depth)));
    }

    /// Has a QP complete writes with these ids, and waits for their CQEs without polling.
    fn complete(&self, qp: usize, ids: impl IntoIterator<Item = u64>) {
        let writes = self.pair.inline_writes(ids);
        let cqes = counters().cqes + writes.len() as u64;
        self.connections[qp].near.post_send(&writes).unwrap();
        wait_until(|| counters().cqes >= cqes);
    }

    /// Polls until the CQ is empty, and gives the ids of each QP.
    fn drain(&self, step: usize) -> Vec<Vec<u64>> {
        let all = poll_all(&self.cq, step);
        assert!(all.iter().all(|completion| completion.status == IBV_WC_SUCCESS));
        let of = |connection: &Connection| {
            let own = all.iter().filter(|it| it.qp_num == connection.near.number());
            Vec::from_iter(own.map(|completion| completion.id))
        };
        let by_qp = Vec::from_iter(self.connections.iter().map(of));
        assert_eq!(by_qp.concat().len(), all.len(), "a completion is of no live QP");
        by_qp
    }

    #[track_caller]
    fn assert_every_qp_works(&self) {
        (0..self.connections.len()).for_each(|qp| self.complete(qp, [7, 8]));
        assert_eq!(self.drain(16), vec![[7, 8]; self.connections.len()]);
    }
}
