//! The other ends of a case's QPs on a second emulated NIC, for counting doorbell stores.

use std::io::Result;

use qedr_client::*;
use qedr_tests::{CqRing, PATIENCE};

pub struct Peer {
    cq: Cq,
    qps: Vec<Qp>,
    pub memory: Region,
    /// The ring of the CQ under test, which is watched without being polled.
    watched: CqRing,
}

impl Peer {
    /// Connects `qps`, which complete in `watched`.
    pub fn connect(watched: &Cq, qps: &[Qp]) -> Result<Self> {
        let context = Context::open_index(1)?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(1024)?);
        let config = QpConfig { send_depth: 512, recv_depth: 512, ..QpConfig::rc(&cq) };
        let connected = |ours| {
            let qp = pd.create_qp(&config)?;
            connect_pair(ours, &qp, &Link::default()).map(|()| qp)
        };
        let qps = qps.iter().map(connected).collect::<Result<_>>()?;
        Ok(Self { cq, qps, memory: pd.register(1 << 16)?, watched: CqRing::of(watched) })
    }

    /// Takes `sends` messages from a QP, and waits for its next CQE.
    pub fn receive(&mut self, qp: usize, sends: usize) -> Result<()> {
        if sends > 0 {
            self.qps[qp].post_recv(&vec![RecvWr::new(0, [self.memory.sge(0, 256)]); sends])?;
            self.cq.wait(sends, PATIENCE)?;
        }
        self.watched.await_next();
        Ok(())
    }

    /// Sends to the first QP, and waits for its CQE.
    pub fn send(&mut self) -> Result<()> {
        self.qps[0].post_send(&[SendWr::new(0, Op::Send, [self.memory.sge(0, 64)])])?;
        self.cq.wait(1, PATIENCE)?;
        self.watched.await_next();
        Ok(())
    }
}
