//! Two connected queue pairs, and what they are made from.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use super::*;

/// An open NIC.
#[derive(Clone)]
pub struct Host {
    pub context: Context,
    pub pd: Pd,
}

/// A QP with memory, a channel and two CQs of its own.
pub struct End {
    pub host: Host,
    pub memory: Region,
    pub channel: Channel,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: Option<Srq>,
    pub qp: Qp,
}

/// In most tests `a` sends and `b` receives.
pub struct Pair {
    pub a: End,
    pub b: End,
    pub link: Link,
}

/// Two more QPs between the hosts of a [`Pair`]. The near one is on `a`'s host.
pub struct Connection {
    pub near: Qp,
    pub far: Qp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Rc,
    /// RC whose receives come from an SRQ.
    Srq,
    Xrc,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub transport: Transport,
    /// Of each send and receive queue.
    pub depth: u32,
    pub cq_depth: u32,
    /// Whether QPs have the `ibv_wr_*` interface and CQs are extended.
    pub modern: bool,
    pub signal_all: bool,
    pub link: Link,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            transport: Transport::Rc,
            depth: 64,
            // One page for both providers, with our slack.
            cq_depth: 64,
            modern: false,
            signal_all: false,
            link: Link::default(),
        }
    }
}

impl Setup {
    pub fn of(transport: Transport) -> Self {
        Self { transport, ..Self::default() }
    }

    pub fn modern() -> Self {
        Self { modern: true, ..Self::default() }
    }
}

impl Host {
    pub fn open(index: usize) -> Self {
        let context = Context::open_index(index).unwrap();
        Self { pd: context.alloc_pd().unwrap(), context }
    }

    pub fn both() -> [Self; 2] {
        [0, 1].map(Self::open)
    }

    /// A host whose QPs belong to a new thread domain, or to a parent domain without one.
    #[allow(unsafe_code)]
    pub fn in_parent_domain(&self, has_thread_domain: bool) -> Self {
        let threads = has_thread_domain.then(|| self.context.alloc_thread_domain().unwrap());
        // SAFETY: each test uses a domain from one thread.
        let pd = unsafe { self.pd.parent_domain(threads.as_ref()) }.unwrap();
        Self { pd, context: self.context.clone() }
    }

    /// Each test polls it from one thread at a time.
    #[allow(unsafe_code)]
    pub fn single_threaded_cq(&self, depth: u32) -> Cq {
        let flag = |attributes: &mut ibv_cq_init_attr_ex| {
            attributes.comp_mask |= IBV_CQ_INIT_ATTR_MASK_FLAGS;
            attributes.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
        };
        // SAFETY: no pointer is changed, and the tests keep the promise.
        unsafe { self.context.create_cq_ex_with(depth, None, None, flag) }.unwrap()
    }

    pub fn is_stock(&self) -> bool {
        !self.context.provider().unwrap().ends_with("libqedr_rs.so")
    }

    /// Memory whose address is the same in every run, so that WQEs can be compared.
    fn register(&self) -> Region {
        static NEXT: AtomicUsize = AtomicUsize::new(0x2345_6780_0000);
        let address = NEXT.fetch_add(End::MEMORY, Ordering::Relaxed);
        self.pd.register_with(End::MEMORY, FULL_ACCESS, Some(address)).unwrap()
    }

    /// An end in RESET. `receives` tells the two ends of an SRQ or XRC pair apart.
    pub fn end(&self, setup: &Setup, receives: bool) -> End {
        let Self { context, pd } = self;
        let channel = context.create_channel().unwrap();
        let create_cq = if setup.modern { Context::create_cq_ex } else { Context::create_cq_on };
        let [send_cq, recv_cq] =
            [(); 2].map(|()| create_cq(context, setup.cq_depth, Some(&channel)).unwrap());
        let mut config = QpConfig {
            recv_cq: recv_cq.clone(),
            send_depth: setup.depth,
            recv_depth: setup.depth,
            signal_all: setup.signal_all,
            send_ops: if setup.modern { ALL_SEND_OPS } else { 0 },
            ..QpConfig::rc(&send_cq)
        };
        if context.is_iwarp() {
            config.send_ops &= !u64::from(IBV_QP_EX_WITH_SEND_WITH_IMM);
            config.send_ops &= !u64::from(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
        } else {
            config.inline = 256;
        }
        let mut xrcd = None;
        match (setup.transport, receives) {
            (Transport::Srq, true) => config.srq = Some(pd.create_srq(setup.depth, 4).unwrap()),
            (Transport::Xrc, true) => {
                let xrcd = xrcd.insert(context.open_xrcd(None).unwrap());
                config.srq = Some(xrcd.create_srq(pd, &recv_cq, setup.depth, 4).unwrap());
            }
            (Transport::Xrc, false) => config.kind = IBV_QPT_XRC_SEND,
            _ => {}
        }
        let qp = xrcd.map_or_else(|| pd.create_qp(&config), |xrcd| xrcd.create_qp()).unwrap();
        let (host, memory) = (self.clone(), self.register());
        End { host, memory, channel, send_cq, recv_cq, srq: config.srq, qp }
    }
}

impl End {
    pub const MEMORY: usize = 1 << 20;

    /// Posts to the SRQ if there is one.
    pub fn post_recv(&self, requests: &[RecvWr]) -> Result<(), PostError> {
        self.srq.as_ref().map_or_else(|| self.qp.post_recv(requests), |srq| srq.post(requests))
    }

    /// Receives of 512 bytes.
    pub fn receives(&self, ids: impl IntoIterator<Item = u64>) -> Vec<RecvWr<'_>> {
        ids.into_iter().map(|id| RecvWr::new(id, [self.memory.sge(4096, 512)])).collect()
    }

    /// A signalled send of 8 bytes.
    pub fn send(&self, id: u64) -> SendWr<'_> {
        SendWr::new(id, Op::Send, [self.memory.sge(0, 8)])
    }

    pub fn sends(&self, ids: impl IntoIterator<Item = u64>) -> Vec<SendWr<'_>> {
        ids.into_iter().map(|id| self.send(id)).collect()
    }
}

impl Pair {
    pub fn new() -> Self {
        Self::with(Setup::default())
    }

    pub fn with(setup: Setup) -> Self {
        Self::between(&Host::both(), setup)
    }

    pub fn between(hosts: &[Host; 2], setup: Setup) -> Self {
        let pair = Self::in_reset(hosts, setup);
        pair.connect();
        pair
    }

    pub fn in_reset([a, b]: &[Host; 2], setup: Setup) -> Self {
        Self { a: a.end(&setup, false), b: b.end(&setup, true), link: setup.link }
    }

    pub fn connect(&self) {
        connect_pair(&self.a.qp, &self.b.qp, &self.link).unwrap();
    }

    pub fn is_xrc(&self) -> bool {
        self.a.qp.kind() == IBV_QPT_XRC_SEND
    }

    /// What `a`'s requests must name as the remote SRQ.
    pub fn remote_srq(&self) -> u32 {
        self.b.srq.as_ref().filter(|_| self.is_xrc()).map_or(0, |srq| srq.number().unwrap())
    }

    /// A signalled write of 8 bytes from `a` to `b`.
    pub fn write(&self, id: u64) -> SendWr<'_> {
        SendWr { op: Op::Write(self.b.memory.remote(0)), ..self.a.send(id) }
            .to_srq(self.remote_srq())
    }

    pub fn writes(&self, ids: impl IntoIterator<Item = u64>) -> Vec<SendWr<'_>> {
        ids.into_iter().map(|id| self.write(id)).collect()
    }
}

/// For tests that need many connections, or CQs of their own making.
impl Pair {
    /// The pair's own QPs stay in RESET.
    pub fn for_many() -> Self {
        // A send that finds no receive is soon tried again.
        let link = Link { min_rnr_timer: 10, ..Link::default() };
        Self::in_reset(&Host::both(), Setup { cq_depth: 1024, link, ..Setup::default() })
    }

    /// Both its queues complete in `b.recv_cq`. It is in RESET, where it ignores every packet.
    pub fn far_qp(&self) -> Qp {
        self.b.host.pd.create_qp(&QpConfig::rc(&self.b.recv_cq)).unwrap()
    }

    pub fn add_connection(&self, config: &QpConfig) -> Connection {
        let (near, far) = (self.a.host.pd.create_qp(config).unwrap(), self.far_qp());
        connect_pair(&near, &far, &self.link).unwrap();
        Connection { near, far }
    }

    /// A near QP that is ready to send, on an inert NIC.
    pub fn connect_to_nowhere(&self, config: &QpConfig) -> Qp {
        let qp = self.a.host.pd.create_qp(config).unwrap();
        qp.connect(&nowhere(), &self.link).unwrap();
        qp
    }

    /// A signalled inline send from `a`, whose immediate data is its id.
    pub fn inline_send(&self, id: u64) -> SendWr<'_> {
        SendWr { op: Op::SendWithImm(id as u32), ..self.a.send(id) }.inline()
    }

    pub fn inline_writes(&self, ids: impl IntoIterator<Item = u64>) -> Vec<SendWr<'_>> {
        ids.into_iter().map(|id| self.write(id).inline()).collect()
    }

    /// Lets a far QP take `count` more sends.
    pub fn expect(&self, far: &Qp, count: usize) {
        far.post_recv(&vec![RecvWr::new(0, [self.b.memory.sge(4096, 4096)]); count]).unwrap();
    }

    /// Has a far QP send, with `IBV_SEND_*` flags, and waits for the acknowledgement.
    pub fn send_back(&self, far: &Qp, flags: u32) {
        far.post_send(&[self.b.send(0).with(flags)]).unwrap();
        assert_eq!(take(&self.b.recv_cq, 1)[0].status, IBV_WC_SUCCESS);
    }
}
