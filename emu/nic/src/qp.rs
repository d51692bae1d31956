//! A queue pair as the firmware holds it: its state, and what its two halves share.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use qedr_emu_api::{Count, RingInfo};
use qedr_hsi::{
    Le16, Le64, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeRequesterStatusEnum, RdmaCqeType,
};
use zerocopy::transmute;

use crate::host::Host;
use crate::nic::Shared;
use crate::packet::Packet;
use crate::queue::Queue;
use crate::region::Access;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::wqe::{Request, RqWqe};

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
}

/// One half met an error, which ends the other too.
pub struct Failed;

pub struct Qp {
    pub connection: Connection,
    pub sq: Option<Queue<Request>>,
    pub rq: Option<Queue<RqWqe>>,
    /// Exists from RTS on. Until then the NIC neither hears nor flushes the SQ.
    requester: Option<Requester>,
    /// Exists from RTR on, likewise.
    responder: Option<Responder>,
}

impl Connection {
    pub fn is_xrc(&self) -> bool {
        matches!(self.spec.receives, Receives::None | Receives::Xrc { .. })
    }

    pub fn transmit(&self, env: &mut Env, packet: Packet) {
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

impl Qp {
    pub fn new(icid: u16, sq_icid: u16, spec: QpSpec) -> Self {
        let attributes = Attributes::default();
        Self {
            connection: Connection { icid, spec, state: State::Reset, attributes },
            sq: spec.sends.map(|sends| Queue::new(sq_icid, sends.ring)),
            rq: match spec.receives {
                Receives::Own { ring, .. } => Some(Queue::new(icid, ring)),
                _ => None,
            },
            requester: None,
            responder: None,
        }
    }

    pub fn modify(&mut self, env: &mut Env, state: State, attributes: Attributes) {
        self.connection.attributes = attributes;
        if state == State::Reset {
            (self.requester, self.responder) = (None, None);
            self.sq.iter_mut().for_each(Queue::reset);
            self.rq.iter_mut().for_each(Queue::reset);
        } else if self.connection.state == State::Error {
            // The kernel does not know of errors that the firmware met, so it lets this through.
            return;
        }
        // An iWARP connection has both halves or neither, and always flushes.
        let is_whole = state == State::ReadyToSend || env.shared.iwarp && state == State::Error;
        if is_whole || state == State::ReadyToReceive {
            self.responder.get_or_insert_with(|| Responder::new(attributes.rq_psn));
        }
        if is_whole {
            self.requester.get_or_insert_with(|| Requester::new(attributes.sq_psn));
        }
        self.connection.state = state;
        self.work(env);
    }

    pub fn hears_sq(&self, iwarp: bool) -> bool {
        iwarp || self.requester.is_some()
    }

    pub fn hears_rq(&self, iwarp: bool) -> bool {
        iwarp || self.responder.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.requester.as_ref()?.deadline().filter(|_| self.connection.state != State::Error)
    }

    pub fn receive(&mut self, env: &mut Env, from: IpAddr, packet: &Packet) {
        let connection = &self.connection;
        let is_ours = from == connection.attributes.peer && packet.xrc == connection.is_xrc();
        if !is_ours || connection.state == State::Error {
            return;
        }
        let is_request = packet.opcode.kind.is_request();
        let outcome = match (&mut self.responder, &mut self.requester, &mut self.sq) {
            (Some(responder), ..) if is_request => {
                responder.receive(env, connection, self.rq.as_mut(), packet)
            }
            (_, Some(requester), Some(sq)) if !is_request => {
                requester.receive(env, connection, sq, packet)
            }
            _ => return,
        };
        self.note(outcome);
        self.work(env);
    }

    /// Acts on a deadline that has passed.
    pub fn expire(&mut self, env: &mut Env) {
        if let (Some(requester), Some(sq)) = (&mut self.requester, &mut self.sq) {
            let outcome = requester.expire(env, &self.connection, sq);
            self.note(outcome);
        }
        self.work(env);
    }

    /// Sends what can be sent or, in the error state, flushes what can be flushed.
    pub fn work(&mut self, env: &mut Env) {
        if let (Some(requester), Some(sq)) = (&mut self.requester, &mut self.sq)
            && self.connection.state != State::Error
        {
            let outcome = requester.send(env, &mut self.connection, sq);
            self.note(outcome);
        }
        if self.connection.state == State::Error {
            self.flush(env);
        }
    }

    fn note(&mut self, outcome: Result<(), Failed>) {
        if outcome.is_err() {
            self.connection.state = State::Error;
        }
    }

    fn flush(&mut self, env: &mut Env) {
        if let (Some(_), Some(sq)) = (&self.requester, &mut self.sq)
            && sq.finish_all()
        {
            let status = RdmaCqeRequesterStatusEnum::WORK_REQUEST_FLUSHED_ERR;
            self.connection.complete_sends(env, sq.finished(), status);
        }
        if let Some(responder) = &mut self.responder {
            responder.flush(env, &self.connection, self.rq.as_mut());
        }
    }
}
