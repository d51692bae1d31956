//! Makes requests complete: by writing the CQEs on an inert NIC, or with a peer on a live one.

use std::io::Result;

use qedr_client::*;
use qedr_tests::{CqRing, Cqe, PATIENCE, nowhere};

/// The other end, on a second NIC.
struct Peer {
    cq: Cq,
    qps: Vec<Qp>,
    memory: Region,
}

pub struct Nic {
    cq: CqRing,
    /// Each QP's CQE, and its count of completed sends.
    sends: Vec<(Cqe, u16)>,
    /// The first QP's, from its RQ and from an SRQ.
    receives: [Cqe; 2],
    peer: Option<Peer>,
}

impl Nic {
    /// Connects `qps`, which complete in `cq`.
    pub fn connect(cq: &Cq, qps: &[Qp], live: bool) -> Result<Self> {
        let link = Link::default();
        let mut peer = None;
        if live {
            let context = Context::open_index(1)?;
            let (pd, cq) = (context.alloc_pd()?, context.create_cq(1024)?);
            let config = QpConfig { send_depth: 512, recv_depth: 512, ..QpConfig::rc(&cq) };
            let connected = |ours| {
                pd.create_qp(&config).and_then(|qp| connect_pair(ours, &qp, &link).map(|()| qp))
            };
            let qps = qps.iter().map(connected).collect::<Result<_>>()?;
            peer = Some(Peer { cq, qps, memory: pd.register(1 << 16)? });
        } else {
            qps.iter().try_for_each(|qp| qp.connect(&nowhere(), &link))?;
        }
        let sends = qps.iter().map(|qp| (Cqe::sends(qp, 0), 0)).collect();
        let receives = [Cqe::receive(&qps[0], 64), Cqe::shared_receive(&qps[0], 0)];
        Ok(Self { cq: CqRing::of(cq), sends, receives, peer })
    }

    pub fn write_target(&self) -> Remote {
        self.peer
            .as_ref()
            .map_or(Remote { addr: 1 << 32, rkey: 0x100 }, |peer| peer.memory.remote(0))
    }

    /// Completes the next `count` requests of a QP, of which only the last is signalled.
    pub fn finish_sends(&mut self, qp: usize, count: usize, need_receives: bool) -> Result<()> {
        if let Some(peer) = self.peer.as_ref().filter(|_| need_receives) {
            peer.qps[qp].post_recv(&vec![RecvWr::new(0, [peer.memory.sge(0, 256)]); count])?;
            peer.cq.wait(count, PATIENCE)?;
        }
        let (cqe, completed) = &mut self.sends[qp];
        *completed = completed.wrapping_add(count as u16);
        let cqe = cqe.until(*completed);
        self.produce(cqe);
        Ok(())
    }

    /// Completes the next receive of the first QP.
    pub fn finish_receive(&mut self, shared: bool) -> Result<()> {
        if let Some(peer) = &self.peer {
            peer.qps[0].post_send(&[SendWr::new(0, Op::Send, [peer.memory.sge(0, 64)])])?;
            peer.cq.wait(1, PATIENCE)?;
        }
        self.produce(self.receives[usize::from(shared)]);
        Ok(())
    }

    /// Writes the next CQE, or waits until the live NIC has.
    fn produce(&mut self, cqe: Cqe) {
        match self.peer {
            None => self.cq.push(cqe),
            Some(_) => _ = self.cq.await_next(),
        }
    }
}
