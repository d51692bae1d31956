//! A queue pair's state, and all else that its two halves share.

use std::net::{IpAddr, Ipv4Addr};

use qedr_emu_api::{Count, RingInfo};
use qedr_hsi::{
    Le16, Le64, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeRequesterStatusEnum, RdmaCqeType,
};
use zerocopy::transmute;

use crate::host::Host;
use crate::packet::Packet;
use crate::region::Access;
use crate::shared::Shared;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    /// No new message is started. The event is raised, if asked for, when the others are done.
    Draining {
        notify: bool,
    },
    Error,
}

#[derive(Clone, Copy, Debug)]
pub struct Sends {
    pub ring: RingInfo,
    pub cq: u16,
}

/// Where a QP's receives come from.
#[derive(Clone, Copy, Debug)]
pub enum Receives {
    /// An XRC initiator takes no requests.
    None,
    Own {
        ring: RingInfo,
        cq: u16,
    },
    Shared {
        srq: u16,
        cq: u16,
    },
    Xrc {
        domain: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// The doorbell page of the context that made it.
    pub page: usize,
    pub pd: u32,
    pub cqe_handle: u64,
    pub sends: Option<Sends>,
    pub receives: Receives,
}

/// What modifying a QP sets, with the codes of the verbs API.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// Its GID, as IPv4 if that is what the GID holds.
    pub peer: IpAddr,
    pub peer_qp_number: u32,
    /// In bytes.
    pub mtu: u32,
    pub access: Access,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_fetches: u8,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            peer: Ipv4Addr::UNSPECIFIED.into(),
            peer_qp_number: 0,
            mtu: 1024,
            access: Access::default(),
            rq_psn: 0,
            sq_psn: 0,
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            max_fetches: 0,
        }
    }
}

/// What a QP works with.
pub struct Env<'a> {
    pub host: &'a mut dyn Host,
    pub shared: &'a mut Shared,
}

/// The part of a QP that both halves read.
pub struct Connection {
    pub icid: u16,
    pub spec: QpSpec,
    pub state: State,
    pub attributes: Attributes,
    /// Whether this is a forked child's copy. The parent's does all the talking on the wire.
    pub is_inherited: bool,
}

/// One half met an error, which ends the other too.
pub struct Failed;

impl Connection {
    pub fn is_xrc(&self) -> bool {
        matches!(self.spec.receives, Receives::None | Receives::Xrc { .. })
    }

    pub fn transmit(&self, env: &mut Env, packet: Packet) {
        if self.is_inherited {
            return;
        }
        let packet =
            Packet { qp_number: self.attributes.peer_qp_number, xrc: self.is_xrc(), ..packet };
        env.host.count(Count::PacketsSent);
        env.host.transmit(self.icid, self.attributes.peer, &packet);
    }

    /// Reports every send up to `sq_cons`.
    pub fn complete_sends(&self, env: &mut Env, sq_cons: u16, status: RdmaCqeRequesterStatusEnum) {
        let cqe = RdmaCqeRequester {
            sq_cons: Le16::new(sq_cons),
            qp_handle: Le64::new(self.spec.cqe_handle),
            flags: RdmaCqeFlags::default().with_cqe_type(RdmaCqeType::REQUESTER),
            status,
            ..RdmaCqeRequester::default()
        };
        if let Some(cq) = self.spec.sends.and_then(|sends| env.shared.cq(sends.cq)) {
            cq.push(env.host, transmute!(cqe), false);
        }
    }
}
