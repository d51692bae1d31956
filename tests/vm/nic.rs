//! An open NIC with QPs of every kind, for tests that run on the emulator and in the guest alike.

use std::collections::BTreeSet;
use std::time::Duration;

use qedr_client::sys::*;
use qedr_client::*;

pub const KINDS: [ibv_qp_type; 3] = [IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV];
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Nic {
    pub pd: Pd,
    pub channel: Channel,
    pub cq: Cq,
    pub xrcd: Xrcd,
    /// Takes what the XRC targets receive.
    srq: Srq,
    memory: Region,
}

impl Nic {
    pub fn open(name: &str) -> Self {
        let context = Context::open(name).unwrap();
        let (pd, channel) = (context.alloc_pd().unwrap(), context.create_channel().unwrap());
        let cq = context.create_cq_on(1024, Some(&channel)).unwrap();
        let xrcd = context.open_xrcd(None).unwrap();
        let srq = xrcd.create_srq(&pd, &cq, 4, 1).unwrap();
        Self { memory: pd.register(4096).unwrap(), pd, channel, cq, xrcd, srq }
    }

    pub fn both() -> [Self; 2] {
        ["qedr0", "qedr1"].map(Self::open)
    }

    pub fn qp(&self, kind: ibv_qp_type) -> Qp {
        let config = QpConfig { kind, send_depth: 4, recv_depth: 4, ..QpConfig::rc(&self.cq) };
        if kind == IBV_QPT_XRC_RECV { self.xrcd.create_qp() } else { self.pd.create_qp(&config) }
            .unwrap()
    }

    pub fn qps(&self, kind: ibv_qp_type, count: usize) -> Vec<Qp> {
        (0..count).map(|_| self.qp(kind)).collect()
    }
}

/// Connects each of `near`'s QPs to a new peer, and only then has each carry a message of its own.
pub fn assert_all_work([near, far]: &[Nic; 2], qps: &[&Qp]) {
    let numbers = BTreeSet::from_iter(qps.iter().map(|qp| qp.number()));
    assert_eq!(numbers.len(), qps.len(), "two QPs have one number");
    let connected = |qp: &&Qp| {
        let peer = far.qp(match qp.kind() {
            IBV_QPT_XRC_SEND => IBV_QPT_XRC_RECV,
            IBV_QPT_XRC_RECV => IBV_QPT_XRC_SEND,
            same => same,
        });
        connect_pair(qp, &peer, &Link::default()).map(|()| peer).unwrap()
    };
    let peers = Vec::from_iter(qps.iter().map(connected));
    for (&qp, peer) in qps.iter().zip(&peers) {
        let [(from, sender), (to, receiver)] = match qp.kind() {
            IBV_QPT_XRC_SEND => [(near, qp), (far, peer)],
            _ => [(far, peer), (near, qp)],
        };
        let (message, receive) =
            (qp.number().to_be_bytes(), [RecvWr::new(0, [to.memory.sge(0, 4)])]);
        from.memory.write(0, &message);
        to.memory.write(0, &[0; 4]);
        if qp.kind() == IBV_QPT_RC { receiver.post_recv(&receive) } else { to.srq.post(&receive) }
            .unwrap();
        let send = SendWr::new(0, Op::Send, [from.memory.sge(0, 4)]);
        sender.post_send(&[send.to_srq(to.srq.number().unwrap())]).unwrap();
        for nic in [from, to] {
            assert_eq!(nic.cq.wait(1, PATIENCE).unwrap()[0].status, IBV_WC_SUCCESS);
        }
        assert_eq!(to.memory.read(0, 4), message);
    }
}
