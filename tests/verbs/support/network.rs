//! Two hosts, for tests that need many connections, or CQs of their own making.

use super::*;

/// The near host is the one under test.
pub struct Network {
    pub near: Host,
    pub far: Host,
    pub near_memory: Region,
    pub far_memory: Region,
    /// For all the far QPs.
    pub far_cq: Cq,
    pub link: Link,
}

pub struct Connection {
    pub near: Qp,
    pub far: Qp,
}

impl Network {
    pub fn new() -> Self {
        let [near, far] = Host::both();
        Self {
            near_memory: near.pd.register(1 << 16).unwrap(),
            far_memory: far.pd.register(1 << 16).unwrap(),
            far_cq: far.context.create_cq(1024).unwrap(),
            // A send that finds no receive is soon tried again.
            link: Link { min_rnr_timer: 10, ..Link::default() },
            near,
            far,
        }
    }

    /// It is in RESET, where it ignores every packet.
    pub fn far_qp(&self) -> Qp {
        self.far.pd.create_qp(&QpConfig::rc(&self.far_cq)).unwrap()
    }

    pub fn connect(&self, config: &QpConfig) -> Connection {
        let (near, far) = (self.near.pd.create_qp(config).unwrap(), self.far_qp());
        connect_pair(&near, &far, &self.link).unwrap();
        Connection { near, far }
    }

    /// A near QP that is ready to send, on an inert NIC.
    pub fn connect_to_nowhere(&self, config: &QpConfig) -> Qp {
        let qp = self.near.pd.create_qp(config).unwrap();
        qp.connect(&nowhere(), &self.link).unwrap();
        qp
    }

    /// A signalled inline send from the near host, whose immediate data is its id.
    pub fn send(&self, id: u64) -> SendWr<'_> {
        SendWr::new(id, Op::SendWithImm(id as u32), [self.near_memory.sge(0, 8)]).inline()
    }

    /// Signalled inline writes from the near host.
    pub fn writes(&self, ids: impl IntoIterator<Item = u64>) -> Vec<SendWr<'_>> {
        let op = Op::Write(self.far_memory.remote(0));
        ids.into_iter().map(|id| SendWr { op, ..self.send(id) }).collect()
    }

    /// Receives for the near host.
    pub fn receives(&self, ids: impl IntoIterator<Item = u64>) -> Vec<RecvWr<'_>> {
        ids.into_iter().map(|id| RecvWr::new(id, [self.near_memory.sge(4096, 64)])).collect()
    }

    /// Lets a far QP take `count` more sends.
    pub fn expect(&self, far: &Qp, count: usize) {
        far.post_recv(&vec![RecvWr::new(0, [self.far_memory.sge(4096, 4096)]); count]).unwrap();
    }

    /// Has a far QP send, with `IBV_SEND_*` flags, and waits for the acknowledgement.
    pub fn send_back(&self, far: &Qp, flags: u32) {
        let send = SendWr::new(0, Op::Send, [self.far_memory.sge(0, 8)]).with(flags);
        far.post_send(&[send]).unwrap();
        assert_eq!(take(&self.far_cq, 1)[0].status, IBV_WC_SUCCESS);
    }
}
