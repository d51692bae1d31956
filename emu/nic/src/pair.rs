//! A queue pair as the firmware holds it: two halves on one connection.

use std::net::IpAddr;
use std::time::Instant;

use qedr_hsi::RdmaCqeRequesterStatusEnum;

use crate::packet::Packet;
use crate::qp::{Attributes, Connection, Env, Failed, QpSpec, Receives, State};
use crate::queue::Queue;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::wqe::{Request, RqWqe};

pub struct Qp {
    pub connection: Connection,
    pub sq: Option<Queue<Request>>,
    pub rq: Option<Queue<RqWqe>>,
    /// Exists from RTS on. Until then the NIC neither hears nor flushes the SQ.
    requester: Option<Requester>,
    /// Exists from RTR on, likewise.
    responder: Option<Responder>,
}

impl Qp {
    pub fn new(icid: u16, sq_icid: u16, spec: QpSpec) -> Self {
        let attributes = Attributes::default();
        Self {
            connection: Connection {
                icid,
                spec,
                state: State::Reset,
                attributes,
                is_inherited: false,
            },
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
            // On iWARP the firmware is not told, and goes on from where it was in each ring.
            if !env.shared.iwarp {
                self.sq.iter_mut().for_each(Queue::reset);
                self.rq.iter_mut().for_each(Queue::reset);
            }
        }
        // An iWARP connection has both halves or neither, and always flushes.
        let is_whole = state == State::ReadyToSend || env.shared.iwarp && state == State::Error;
        if is_whole || state == State::ReadyToReceive {
            self.responder.get_or_insert_with(|| Responder::new(attributes.rq_psn));
        }
        if is_whole {
            self.requester.get_or_insert_with(|| Requester::new(attributes.sq_psn));
        }
        // The kernel does not know of errors that the firmware met, so it lets any move through.
        if state == State::Reset || self.connection.state != State::Error {
            self.connection.state = state;
        }
        self.work(env);
    }

    pub fn hears_sq(&self, iwarp: bool) -> bool {
        iwarp || self.requester.is_some()
    }

    pub fn hears_rq(&self, iwarp: bool) -> bool {
        iwarp || self.responder.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.requester.as_ref()?.deadline().filter(|_| self.is_on_wire())
    }

    fn is_on_wire(&self) -> bool {
        self.connection.state != State::Error && !self.connection.is_inherited
    }

    pub fn receive(&mut self, env: &mut Env, from: IpAddr, packet: &Packet) {
        let connection = &self.connection;
        let is_ours = from == connection.attributes.peer && packet.xrc == connection.is_xrc();
        if !is_ours || !self.is_on_wire() {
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
