//! Makes requests complete: by writing the CQEs on an inert NIC, or with a peer on a live one.

use std::io::Result;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use qedr_client::*;
use qedr_emu_api::{CqInfo, QpInfo};
use qedr_hsi::*;
use zerocopy::transmute;

const PATIENCE: Duration = Duration::from_secs(20);

pub fn cq_info(context: &Context, cq: &Cq) -> Result<CqInfo> {
    // SAFETY: both objects are alive.
    unsafe { qedr_emu_api::cq((*context.raw()).cmd_fd, (*cq.raw()).handle) }
}

pub fn qp_info(qp: &Qp) -> Result<QpInfo> {
    // SAFETY: both objects are alive.
    unsafe { qedr_emu_api::qp((*qp.context().raw()).cmd_fd, (*qp.raw()).handle) }
}

/// The other end, on a second NIC.
struct Peer {
    cq: Cq,
    qps: Vec<Qp>,
    memory: Region,
}

pub struct Nic {
    cq: CqInfo,
    produced: u32,
    /// Each QP's handle, and its count of completed sends.
    qps: Vec<(u64, u16)>,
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
            // Not the NIC's own address, which would rule out EDPM. Nothing is sent.
            let gid = Ipv4Addr::new(127, 255, 255, 254).to_ipv6_mapped().octets();
            qps.iter().try_for_each(|qp| qp.connect(&Endpoint { gid, qp_num: 2 }, &link))?;
        }
        let cq = cq_info(qps[0].context(), cq)?;
        let qps = qps.iter().map(|qp| Ok((qp_info(qp)?.cqe_handle, 0))).collect::<Result<_>>()?;
        Ok(Self { cq, produced: 0, qps, peer })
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
        let (handle, completed) = &mut self.qps[qp];
        *completed = completed.wrapping_add(count as u16);
        let (qp_handle, sq_cons) = ((*handle).into(), (*completed).into());
        self.produce(transmute!(RdmaCqeRequester { qp_handle, sq_cons, ..Default::default() }));
        Ok(())
    }

    /// Completes the next receive of the first QP.
    pub fn finish_receive(&mut self, shared: bool) -> Result<()> {
        if let Some(peer) = &self.peer {
            peer.qps[0].post_send(&[SendWr::new(0, Op::Send, [peer.memory.sge(0, 64)])])?;
            peer.cq.wait(1, PATIENCE)?;
        }
        let kind = if shared { RdmaCqeType::RESPONDER_SRQ } else { RdmaCqeType::RESPONDER_RQ };
        let (qp_handle, flags) =
            (self.qps[0].0.into(), RdmaCqeFlags::default().with_cqe_type(kind));
        self.produce(transmute!(RdmaCqeResponder {
            qp_handle,
            flags,
            length: 64.into(),
            ..Default::default()
        }));
        Ok(())
    }

    /// Writes the next CQE, or waits until the live NIC has.
    fn produce(&mut self, mut cqe: RdmaCqeCommon) {
        let (lap, index) = (self.produced / self.cq.slots, self.produced % self.cq.slots);
        self.produced = (self.produced + 1) % (2 * self.cq.slots);
        cqe.flags = cqe.flags.with_toggle_bit(lap == 0);
        let slot = (self.cq.ring.address as *mut [u64; 4]).wrapping_add(index as usize);
        if self.peer.is_none() {
            // SAFETY: the slot is in the ring of a live CQ.
            return unsafe { slot.write_volatile(transmute!(cqe)) };
        }
        let start = Instant::now();
        // SAFETY: as above.
        let written = || -> RdmaCqeCommon { transmute!(unsafe { slot.read_volatile() }) };
        while written().flags.toggle_bit() != cqe.flags.toggle_bit() {
            assert!(start.elapsed() < PATIENCE, "the emulator wrote no CQE");
            std::thread::yield_now();
        }
    }
}
