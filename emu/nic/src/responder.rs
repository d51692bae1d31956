//! The receiving half of the RC transport: sequence and access checks, placement and answers.

use std::collections::VecDeque;

use qedr_hsi::{
    Le16, Le32, Le64, RdmaCqeFlags, RdmaCqeResponder, RdmaCqeResponderStatusEnum as Status,
    RdmaCqeType,
};
use zerocopy::transmute;

use crate::host::{Event, Source, Unmapped};
use crate::packet::{Kind, MASK_24, MAX_PAYLOAD, Notice, Opcode, Packet, Syndrome, Target};
use crate::qp::{Connection, Env, Failed, Receives};
use crate::queue::Queue;
use crate::region::{Access, total_length};
use crate::wqe::{ATOMIC_BYTES, Receive, RqWqe};

/// More than a requester may have unanswered.
const REMEMBERED_ATOMICS: usize = 64;

type Rq<'a> = Option<&'a mut Queue<RqWqe>>;

/// A send or a write that has begun.
#[derive(Clone, Copy)]
struct Message {
    kind: Kind,
    target: Target,
    received: u32,
}

/// A receive that a message has taken, and what its CQE says of where it came from.
struct Taken {
    wqe: Receive,
    cq: u16,
    cqe_type: RdmaCqeType,
    rq_cons_or_srq_id: u16,
}

/// Why a request is not carried out.
enum Refusal {
    NotReady,
    /// The status is for the receive that the request had taken, if any.
    Fatal(Syndrome, Status),
}

const INVALID: Refusal =
    Refusal::Fatal(Syndrome::INVALID_REQUEST, Status::REMOTE_INVALID_REQUEST_ERR);
const NO_ACCESS: Refusal = Refusal::Fatal(Syndrome::ACCESS_ERROR, Status::LOCAL_ACCESS_ERR);

pub struct Responder {
    expected_psn: u32,
    msn: u32,
    /// Whether a NAK for `expected_psn` is out, so that later packets need none.
    refused: bool,
    message: Option<Message>,
    taken: Option<Taken>,
    /// The sequence number and result of each recent atomic, for when it is asked again.
    atomics: VecDeque<(u32, u64)>,
}

/// The protection domain that a request works in. On XRC that is its SRQ's.
fn domain(env: &Env, connection: &Connection, packet: &Packet) -> Result<u32, Refusal> {
    match connection.spec.receives {
        Receives::None => Err(INVALID),
        Receives::Own { .. } | Receives::Shared { .. } => Ok(connection.spec.pd),
        Receives::Xrc { domain } => {
            let srq = u16::try_from(packet.srq_number).ok().and_then(|id| env.shared.srqs.get(&id));
            let srq = srq.filter(|srq| srq.spec.xrc.is_some_and(|xrc| xrc.domain == domain));
            srq.map(|srq| srq.spec.pd).ok_or(INVALID)
        }
    }
}

/// The address of remote-accessible memory, if both the QP and the region allow the access.
fn translate(
    env: &Env,
    connection: &Connection,
    packet: &Packet,
    target: Target,
    wanted: Access,
) -> Result<u64, Refusal> {
    let address = env.shared.regions.translate(domain(env, connection, packet)?, target, wanted);
    address.ok().filter(|_| connection.attributes.access.allows(wanted)).ok_or(NO_ACCESS)
}

impl From<Unmapped> for Refusal {
    fn from(_: Unmapped) -> Self {
        NO_ACCESS
    }
}

impl Responder {
    pub fn new(expected_psn: u32) -> Self {
        let atomics = VecDeque::new();
        Self { expected_psn, msn: 0, refused: false, message: None, taken: None, atomics }
    }

    pub fn receive(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        rq: Rq,
        packet: &Packet,
    ) -> Result<(), Failed> {
        let outcome = match packet.psn.wrapping_sub(self.expected_psn) & MASK_24 {
            0 => {
                self.refused = false;
                self.execute(env, connection, rq, packet)
            }
            ahead if ahead > MASK_24 / 2 => self.repeat(env, connection, packet),
            _ => {
                if !std::mem::replace(&mut self.refused, true) {
                    self.acknowledge(env, connection, self.expected_psn, Syndrome::OUT_OF_SEQUENCE);
                }
                Ok(())
            }
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Refusal::NotReady) => {
                self.refused = true;
                let syndrome = Syndrome::not_ready(connection.attributes.min_rnr_timer);
                self.acknowledge(env, connection, packet.psn, syndrome);
                Ok(())
            }
            Err(Refusal::Fatal(syndrome, status)) => {
                self.acknowledge(env, connection, packet.psn, syndrome);
                self.report(env, connection, syndrome, status);
                Err(Failed)
            }
        }
    }

    /// An error goes in a CQE if there is a receive to complete, and in an event otherwise.
    fn report(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        syndrome: Syndrome,
        status: Status,
    ) {
        let event = match syndrome {
            Syndrome::ACCESS_ERROR => Event::AccessError,
            Syndrome::INVALID_REQUEST => Event::InvalidRequest,
            _ => Event::QpFatal,
        };
        match self.taken.take() {
            Some(taken) => taken.fail(env, connection, status),
            None => env.host.raise(Source::Qp(connection.icid), event),
        }
    }

    pub fn flush(&mut self, env: &mut Env, connection: &Connection, rq: Rq) {
        let mut taken = self.taken.take();
        if let (Some(rq), Receives::Own { cq, .. }) = (rq, connection.spec.receives)
            && rq.finish_all()
        {
            taken = Some(Taken::from_rq(Receive::default(), cq, rq));
        }
        if let Some(taken) = taken {
            taken.fail(env, connection, Status::WORK_REQUEST_FLUSHED_ERR);
        }
    }

    fn execute(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        rq: Rq,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let Opcode { kind, first, last, notice } = packet.opcode;
        let message = match self.message {
            None if first => Message { kind, target: packet.target, received: 0 },
            Some(message) if !first && message.kind == kind => message,
            _ => return Err(INVALID),
        };
        let (length, mtu) = (packet.payload.len() as u32, connection.attributes.mtu);
        if length > mtu || length < mtu && !last {
            return Err(INVALID);
        }
        domain(env, connection, packet)?;
        if kind == Kind::Send && first || kind == Kind::Write && notice != Notice::None {
            self.taken = Some(Taken::take(env, connection, rq, packet).ok_or(Refusal::NotReady)?);
        }
        let received = message.received.checked_add(length).ok_or(INVALID)?;
        self.msn = self.msn.wrapping_add(last.into());
        let mut packets = 1;
        match kind {
            Kind::Send => self.place_send(env, connection, message, packet)?,
            Kind::Write => place_write(env, connection, message, packet)?,
            Kind::Read => packets = self.answer_read(env, connection, packet)?,
            _ => self.execute_atomic(env, connection, packet)?,
        }
        self.expected_psn = self.expected_psn.wrapping_add(packets) & MASK_24;
        self.message = (!last).then_some(Message { received, ..message });

        // The ACK leaves first, because a program may exit as soon as it sees the CQE.
        if kind.carries_data() && (packet.ack_request || last && !env.shared.coalesces) {
            self.acknowledge(env, connection, packet.psn, Syndrome::ACK);
        }
        if let Some(taken) = self.taken.take_if(|_| last) {
            taken.succeed(env, connection, packet, received);
        }
        Ok(())
    }

    /// Answers a request that has been carried out before.
    fn repeat(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        match packet.opcode.kind {
            Kind::Read => drop(self.answer_read(env, connection, packet)?),
            kind if kind.is_atomic() => self.answer_atomic(env, connection, packet.psn),
            _ if packet.ack_request => self.acknowledge(env, connection, packet.psn, Syndrome::ACK),
            _ => {}
        }
        Ok(())
    }

    fn place_send(
        &self,
        env: &mut Env,
        connection: &Connection,
        message: Message,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let wqe = &self.taken.as_ref().ok_or(INVALID)?.wqe;
        if wqe.unreadable {
            return Err(Refusal::Fatal(
                Syndrome::OPERATIONAL_ERROR,
                Status::LOCAL_QP_OPERATION_ERR,
            ));
        }
        if u64::from(message.received) + packet.payload.len() as u64 > total_length(&wqe.buffers) {
            return Err(Refusal::Fatal(Syndrome::INVALID_REQUEST, Status::LOCAL_LENGTH_ERR));
        }
        let pd = match connection.spec.receives {
            Receives::Shared { srq, .. } => env.shared.srqs.get(&srq).ok_or(INVALID)?.spec.pd,
            _ => domain(env, connection, packet)?,
        };
        let placed = env.shared.regions.scatter(
            env.host,
            pd,
            &wqe.buffers,
            message.received,
            packet.payload,
        );
        placed
            .map_err(|_| Refusal::Fatal(Syndrome::OPERATIONAL_ERROR, Status::LOCAL_PROTECTION_ERR))
    }

    /// Returns how many packets the answer took.
    fn answer_read(
        &self,
        env: &mut Env,
        connection: &Connection,
        packet: &Packet,
    ) -> Result<u32, Refusal> {
        let address = translate(env, connection, packet, packet.target, Access::REMOTE_READ)?;
        let (length, mtu) = (packet.target.length, connection.attributes.mtu);
        let count = length.div_ceil(mtu).max(1);
        let mut buffer = [0; MAX_PAYLOAD];
        for index in 0..count {
            let payload = &mut buffer[..mtu.min(length - index * mtu) as usize];
            env.host.read(address + u64::from(index * mtu), payload)?;
            let opcode = Opcode {
                first: index == 0,
                last: index + 1 == count,
                ..Opcode::only(Kind::ReadResponse)
            };
            connection
                .transmit(env, Packet { payload, ..self.response(opcode, packet.psn + index) });
        }
        Ok(count)
    }

    fn execute_atomic(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        if !packet.target.address.is_multiple_of(ATOMIC_BYTES.into()) {
            return Err(INVALID);
        }
        let target = Target { length: ATOMIC_BYTES, ..packet.target };
        let address = translate(env, connection, packet, target, Access::REMOTE_ATOMIC)?;
        let original = match packet.opcode.kind {
            Kind::CompareSwap => {
                env.host.compare_exchange(address, packet.compare, packet.operand)?
            }
            _ => loop {
                let old = u64::from_ne_bytes(env.host.load(address)?);
                if env.host.compare_exchange(address, old, old.wrapping_add(packet.operand))? == old
                {
                    break old;
                }
            },
        };
        self.atomics.truncate(REMEMBERED_ATOMICS);
        self.atomics.push_front((packet.psn, original));
        self.answer_atomic(env, connection, packet.psn);
        Ok(())
    }

    fn answer_atomic(&self, env: &mut Env, connection: &Connection, psn: u32) {
        if let Some(&(_, operand)) = self.atomics.iter().find(|(known, _)| *known == psn) {
            let response = self.response(Opcode::only(Kind::AtomicAcknowledge), psn);
            connection.transmit(env, Packet { operand, ..response });
        }
    }

    fn acknowledge(&self, env: &mut Env, connection: &Connection, psn: u32, syndrome: Syndrome) {
        let response = self.response(Opcode::only(Kind::Acknowledge), psn);
        connection.transmit(env, Packet { syndrome, ..response });
    }

    fn response(&self, opcode: Opcode, psn: u32) -> Packet<'static> {
        Packet { opcode, psn, syndrome: Syndrome::ACK, msn: self.msn, ..Packet::default() }
    }
}

fn place_write(
    env: &mut Env,
    connection: &Connection,
    message: Message,
    packet: &Packet,
) -> Result<(), Refusal> {
    let address = translate(env, connection, packet, message.target, Access::REMOTE_WRITE)?;
    let left = (message.target.length - message.received) as usize;
    if packet.payload.len() > left || packet.opcode.last != (packet.payload.len() == left) {
        return Err(INVALID);
    }
    Ok(env.host.write(address + u64::from(message.received), packet.payload)?)
}

impl Taken {
    fn take(env: &mut Env, connection: &Connection, rq: Rq, packet: &Packet) -> Option<Self> {
        let (id, own_cq, cqe_type) = match connection.spec.receives {
            Receives::None => return None,
            Receives::Own { cq, .. } => {
                let rq = rq?;
                return Some(Self::from_rq(rq.finish_one()?.0, cq, rq));
            }
            Receives::Shared { srq, cq } => (srq, Some(cq), RdmaCqeType::RESPONDER_SRQ),
            Receives::Xrc { .. } => {
                (packet.srq_number as u16, None, RdmaCqeType::RESPONDER_XRC_SRQ)
            }
        };
        let srq = env.shared.srqs.get_mut(&id)?;
        let cq = own_cq.or(srq.spec.xrc.map(|xrc| xrc.cq))?;
        Some(Self { wqe: srq.take(env.host)?, cq, cqe_type, rq_cons_or_srq_id: id })
    }

    fn from_rq(wqe: Receive, cq: u16, rq: &Queue<RqWqe>) -> Self {
        Self { wqe, cq, cqe_type: RdmaCqeType::RESPONDER_RQ, rq_cons_or_srq_id: rq.finished() }
    }

    fn succeed(self, env: &mut Env, connection: &Connection, packet: &Packet, length: u32) {
        let Opcode { kind, notice, .. } = packet.opcode;
        let cqe = RdmaCqeResponder {
            imm_data_or_inv_r_key: Le32::new(packet.immediate),
            length: Le32::new(length),
            flags: RdmaCqeFlags::default()
                .with_imm_flg(notice == Notice::Immediate)
                .with_inv_flg(notice == Notice::Invalidate)
                .with_rdma_flg(kind == Kind::Write),
            ..RdmaCqeResponder::default()
        };
        self.complete(env, connection, cqe, packet.solicited);
    }

    fn fail(self, env: &mut Env, connection: &Connection, status: Status) {
        self.complete(
            env,
            connection,
            RdmaCqeResponder { status, ..RdmaCqeResponder::default() },
            false,
        );
    }

    fn complete(
        self,
        env: &mut Env,
        connection: &Connection,
        cqe: RdmaCqeResponder,
        solicited: bool,
    ) {
        let cqe = RdmaCqeResponder {
            srq_wr_id: Le64::new(self.wqe.wr_id),
            qp_handle: Le64::new(connection.spec.cqe_handle),
            rq_cons_or_srq_id: Le16::new(self.rq_cons_or_srq_id),
            flags: cqe.flags.with_cqe_type(self.cqe_type),
            ..cqe
        };
        if let Some(cq) = env.shared.cq(self.cq) {
            cq.push(env.host, transmute!(cqe), solicited);
        }
    }
}
