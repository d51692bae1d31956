//! The sending half of the RC transport: segmentation, acknowledgements and go-back-N retries.
//!
//! Sequence numbers here never wrap. Only their low 24 bits go on the wire.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use qedr_emu_api::Count;
use qedr_hsi::RdmaCqeRequesterStatusEnum as Status;

use crate::host::{Event, Source};
use crate::packet::{Kind, MASK_24, MAX_PAYLOAD, Notice, Opcode, Packet, Syndrome, Target};
use crate::qp::{Connection, Env, Failed, State};
use crate::queue::Queue;
use crate::wqe::Request;

/// Nothing paces read responses, so a long read is asked for in parts of this many packets.
const READ_PART_PACKETS: u64 = 16;
/// A long message asks for an acknowledgement this often, so that the window keeps moving.
const ACK_INTERVAL: u64 = 8;
const RETRY_FOREVER: u8 = 7;

type Sq = Queue<Request>;

/// The next packet to send.
#[derive(Clone, Copy)]
struct Cursor {
    /// Its request's place in the SQ.
    index: usize,
    /// That request's first sequence number.
    start: u64,
    psn: u64,
}

#[derive(Clone, Copy)]
enum Timer {
    Idle,
    Acknowledgement(Instant),
    /// Nothing is sent until then.
    NotReady(Instant),
}

pub struct Requester {
    /// The first sequence number of the oldest request.
    oldest_start: u64,
    /// The first that is not acknowledged.
    acknowledged: u64,
    /// The first that was never sent.
    unsent: u64,
    cursor: Cursor,
    /// Where each unanswered read or atomic ends.
    fetches: VecDeque<u64>,
    timer: Timer,
    retries: u8,
    rnr_retries: u8,
    /// Whether the gap at `acknowledged` has been acted on.
    went_back: bool,
    /// The count to report for finished sends that share a CQE.
    unreported: Option<u16>,
}

fn packets(request: &Request, connection: &Connection) -> u64 {
    request.target.length.div_ceil(connection.attributes.mtu).max(1).into()
}

/// The offset and length of `count` packets of a request's data, from its `index`th.
fn span(request: &Request, connection: &Connection, index: u64, count: u64) -> (u32, u32) {
    let mtu = u64::from(connection.attributes.mtu);
    let end = ((index + count) * mtu).min(request.target.length.into());
    ((index * mtu) as u32, (end - index * mtu) as u32)
}

/// The wait that an RNR NAK asks for: 10 µs times 1, 2, 3, 4, 6, 8, 12 and so on. Code 0 is last.
fn rnr_delay(code: u8) -> Duration {
    let units = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    // Any shorter, and waiting for a receive would keep a CPU busy.
    Duration::from_micros(10 * units.max(10))
}

impl Requester {
    pub fn new(psn: u32) -> Self {
        let psn = psn.into();
        Self {
            oldest_start: psn,
            acknowledged: psn,
            unsent: psn,
            cursor: Cursor { index: 0, start: psn, psn },
            fetches: VecDeque::new(),
            timer: Timer::Idle,
            retries: 0,
            rnr_retries: 0,
            went_back: false,
            unreported: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.timer {
            Timer::Idle => None,
            Timer::Acknowledgement(deadline) | Timer::NotReady(deadline) => Some(deadline),
        }
    }

    /// Sends as much as the window, the fences and the state allow.
    pub fn send(
        &mut self,
        env: &mut Env,
        connection: &mut Connection,
        sq: &mut Sq,
    ) -> Result<(), Failed> {
        if matches!(self.timer, Timer::NotReady(_)) {
            return Ok(());
        }
        let window = env.shared.window();
        while self.cursor.psn - self.acknowledged < window && self.may_go_on(connection, sq) {
            if self.send_packet(env, connection, sq, window).is_none()
                && let Some(request) = sq.get_mut(self.cursor.index)
            {
                request.error = Some(Status::LOCAL_PROTECTION_ERR);
            }
        }
        if let Some(status) = sq.get(0).and_then(|request| request.error) {
            return self.fail(env, connection, sq, status);
        }
        if self.acknowledged != self.unsent {
            self.start_timer(env, connection);
        } else if connection.state == (State::Draining { notify: true }) {
            connection.state = State::Draining { notify: false };
            env.host.raise(Source::Qp(connection.icid), Event::SqDrained);
        }
        Ok(())
    }

    fn may_go_on(&self, connection: &Connection, sq: &Sq) -> bool {
        let Cursor { index, start, psn } = self.cursor;
        let Some(request) = sq.get(index) else { return false };
        let is_fenced = request.waits_for_fetches && !self.fetches.is_empty()
            || request.waits_for_all && index != 0;
        let is_held = psn == self.unsent && connection.state != State::ReadyToSend;
        let most_fetches = connection.attributes.max_fetches.max(1).into();
        let waits = psn == start && (is_fenced || is_held)
            || request.kind.fetches() && self.fetches.len() >= most_fetches;
        request.error.is_none() && !waits
    }

    /// Gives `None` if the data cannot be read.
    fn send_packet(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        sq: &Sq,
        window: u64,
    ) -> Option<()> {
        let Cursor { index, start, psn } = self.cursor;
        let request = sq.get(index)?;
        let (done, total) = (psn - start, packets(request, connection));
        let count = match request.kind {
            Kind::Read => (READ_PART_PACKETS - done % READ_PART_PACKETS).min(total - done),
            _ => 1,
        };
        let (offset, length) = span(request, connection, done, count);
        let last = done + count == total;
        let mut packet = Packet {
            opcode: Opcode::only(request.kind),
            ack_request: true,
            psn: psn as u32,
            srq_number: request.srq_number,
            target: request.target,
            operand: request.operand,
            compare: request.compare,
            immediate: request.immediate,
            ..Packet::default()
        };
        let mut gathered = [0; MAX_PAYLOAD];
        if request.kind.fetches() {
            let address = request.target.address.wrapping_add(offset.into());
            packet.target = Target { address, length, ..request.target };
            self.fetches.push_back(psn + count);
        } else {
            packet.payload = if request.buffers.is_empty() {
                &request.inline[offset as usize..][..length as usize]
            } else {
                let (pd, into) = (connection.spec.pd, &mut gathered[..length as usize]);
                env.shared.regions.gather(env.host, pd, &request.buffers, offset, into).ok()?;
                into
            };
            let notice = if last { request.notice } else { Notice::None };
            packet.opcode = Opcode { kind: request.kind, first: done == 0, last, notice };
            let takes_receive = request.kind == Kind::Send || notice != Notice::None;
            packet.solicited = last && takes_receive && request.solicited;
            packet.ack_request = psn + 1 - self.acknowledged >= window
                || if last {
                    self.wants_own_ack(env, sq)
                } else {
                    (done + 1).is_multiple_of(ACK_INTERVAL)
                };
        }
        if psn < self.unsent {
            env.host.count(Count::PacketsResent);
        }
        connection.transmit(env, packet);

        let psn = psn + count;
        self.cursor = if last {
            Cursor { index: index + 1, start: psn, psn }
        } else {
            Cursor { index, start, psn }
        };
        self.unsent = self.unsent.max(psn);
        Some(())
    }

    /// When CQEs are coalesced, a message leaves the asking to one that follows it at once.
    fn wants_own_ack(&self, env: &Env, sq: &Sq) -> bool {
        let follows = |next: &Request| {
            next.kind.carries_data()
                && next.error.is_none()
                && !next.waits_for_fetches
                && !next.waits_for_all
        };
        let Cursor { index, psn, .. } = self.cursor;
        let declines = sq.get(index).is_some_and(|request| request.asks_no_ack)
            || env.shared.coalesces && sq.get(index + 1).is_some_and(follows);
        psn < self.unsent || !declines
    }

    fn start_timer(&mut self, env: &Env, connection: &Connection) {
        let attributes = &connection.attributes;
        if matches!(self.timer, Timer::Idle) && attributes.timeout != 0 {
            // The driver rounds 4.096 µs × 2^timeout to a power of two of milliseconds.
            let asked = Duration::from_millis(1 << attributes.timeout.saturating_sub(8).min(23));
            let least =
                env.host.answer_time(connection.icid, attributes.peer, attributes.peer_qp_number);
            self.timer = Timer::Acknowledgement(env.host.now() + asked.max(least));
        }
    }

    pub fn expire(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        sq: &mut Sq,
    ) -> Result<(), Failed> {
        if let Timer::Acknowledgement(_) = std::mem::replace(&mut self.timer, Timer::Idle) {
            if self.retries >= connection.attributes.retry_count {
                return self.fail(env, connection, sq, Status::TRANSPORT_RETRY_CNT_ERR);
            }
            self.retries += 1;
        }
        self.go_back();
        self.went_back = false;
        Ok(())
    }

    /// Takes an acknowledgement, a NAK, or the answer to a read or an atomic.
    pub fn receive(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        sq: &mut Sq,
        packet: &Packet,
    ) -> Result<(), Failed> {
        let ahead = packet.psn.wrapping_sub(self.acknowledged as u32) & MASK_24;
        let psn = self.acknowledged + u64::from(ahead);
        if psn >= self.unsent {
            return Ok(());
        }
        // Every response acknowledges the packets before its own.
        let is_ack = packet.opcode.kind == Kind::Acknowledge && packet.syndrome.is_ack();
        let end = psn + u64::from(is_ack);
        self.acknowledge(env, connection, sq, end);
        let outcome = if self.acknowledged != end {
            // The answer to an earlier read or atomic was lost.
            self.go_back_once();
            Ok(())
        } else if is_ack {
            Ok(())
        } else if packet.opcode.kind == Kind::Acknowledge {
            self.take_nak(env, connection, packet.syndrome)
        } else {
            self.take_answer(env, connection, sq, packet)
        };
        if let Some(finished) = self.unreported.take() {
            connection.complete_sends(env, finished, Status::OK);
        }
        outcome.or_else(|status| self.fail(env, connection, sq, status))
    }

    /// Moves towards `end`, but not past a request that needs an answer of its own.
    fn acknowledge(&mut self, env: &mut Env, connection: &Connection, sq: &mut Sq, end: u64) {
        while self.acknowledged < end
            && let Some(request) = sq.get(0).filter(|request| request.kind.carries_data())
        {
            let request_end = self.oldest_start + packets(request, connection);
            self.advance(env, connection, sq, end.min(request_end));
        }
    }

    /// Notes progress up to `psn`, within the oldest request or to its end.
    fn advance(&mut self, env: &mut Env, connection: &Connection, sq: &mut Sq, psn: u64) {
        self.acknowledged = psn;
        (self.timer, self.retries, self.rnr_retries, self.went_back) = (Timer::Idle, 0, 0, false);
        self.fetches.retain(|end| *end > psn);
        if sq.get(0).is_some_and(|request| psn == self.oldest_start + packets(request, connection))
        {
            self.oldest_start = psn;
            self.cursor.index = self.cursor.index.saturating_sub(1);
            if sq.finish_one().is_some_and(|request| request.signalled) {
                match env.shared.coalesces {
                    true => self.unreported = Some(sq.finished()),
                    false => connection.complete_sends(env, sq.finished(), Status::OK),
                }
            }
        }
        if self.cursor.psn < psn {
            self.go_back();
        }
    }

    fn take_nak(
        &mut self,
        env: &Env,
        connection: &Connection,
        syndrome: Syndrome,
    ) -> Result<(), Status> {
        match (syndrome, syndrome.rnr_timer()) {
            (_, Some(_)) if matches!(self.timer, Timer::NotReady(_)) => {}
            (_, Some(code)) => {
                let allowed = connection.attributes.rnr_retry;
                if allowed != RETRY_FOREVER && self.rnr_retries >= allowed {
                    return Err(Status::RNR_NAK_RETRY_CNT_ERR);
                }
                (self.retries, self.rnr_retries) = (0, self.rnr_retries.saturating_add(1));
                self.timer = Timer::NotReady(env.host.now() + rnr_delay(code));
            }
            (Syndrome::OUT_OF_SEQUENCE, _) => self.go_back_once(),
            (Syndrome::INVALID_REQUEST, _) => return Err(Status::REMOTE_INVALID_REQUEST_ERR),
            (Syndrome::ACCESS_ERROR, _) => return Err(Status::REMOTE_ACCESS_ERR),
            (Syndrome::OPERATIONAL_ERROR, _) => return Err(Status::REMOTE_OPERATION_ERR),
            _ => return Err(Status::BAD_RESPONSE_ERR),
        }
        Ok(())
    }

    fn take_answer(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        sq: &mut Sq,
        packet: &Packet,
    ) -> Result<(), Status> {
        let request = sq.get(0).ok_or(Status::BAD_RESPONSE_ERR)?;
        let (offset, length) = span(request, connection, self.acknowledged - self.oldest_start, 1);
        let original = packet.operand.to_ne_bytes();
        let data = match packet.opcode.kind {
            Kind::ReadResponse if request.kind == Kind::Read => packet.payload,
            Kind::AtomicAcknowledge if request.kind.is_atomic() => &original,
            _ => return Err(Status::BAD_RESPONSE_ERR),
        };
        if data.len() != length as usize {
            return Err(Status::BAD_RESPONSE_ERR);
        }
        let placed = env.shared.regions.scatter(
            env.host,
            connection.spec.pd,
            &request.buffers,
            offset,
            data,
        );
        placed.map_err(|_| Status::LOCAL_PROTECTION_ERR)?;
        self.advance(env, connection, sq, self.acknowledged + 1);
        Ok(())
    }

    fn go_back(&mut self) {
        self.cursor = Cursor { index: 0, start: self.oldest_start, psn: self.acknowledged };
        self.fetches.clear();
    }

    /// Every later response shows the same gap, and one resend is enough for them all.
    fn go_back_once(&mut self) {
        if !std::mem::replace(&mut self.went_back, true) {
            self.go_back();
        }
    }

    /// Ends the oldest request with an error.
    fn fail(
        &mut self,
        env: &mut Env,
        connection: &Connection,
        sq: &mut Sq,
        status: Status,
    ) -> Result<(), Failed> {
        sq.finish_one();
        connection.complete_sends(env, sq.finished(), status);
        Err(Failed)
    }
}

#[cfg(test)]
#[test]
fn rnr_delays_follow_the_specification() {
    let micros = [0, 8, 12, 13, 14, 31].map(|code| rnr_delay(code).as_micros());
    assert_eq!(micros, [655_360, 160, 640, 960, 1280, 491_520]);
}
