//! A connected QP that carries numbered SENDs, of which every byte and completion is checked.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use qedr_client::sys::{IBV_QPT_XRC_RECV, IBV_WC_RECV, IBV_WC_SEND, IBV_WC_SUCCESS};
use qedr_client::{Completion, Cq, Op, Pd, Qp, QpConfig, RecvWr, Region, SendWr, Sge};

use crate::selftest::end::{End, Role};

/// Long enough for an EDPM with two fences inside it.
const SLOT_BYTES: usize = 160;

pub struct Lane {
    pub qp: Qp,
    pub cq: Cq,
    /// Tells this lane's messages from another's.
    index: usize,
    /// A slot for each request that may be outstanding.
    memory: Region,
    has_edpm: bool,
}

/// An RC QP for `depth` requests each way.
pub fn rc_config(cq: &Cq, depth: usize) -> QpConfig {
    let depth = depth as u32;
    QpConfig { send_depth: depth, recv_depth: depth, inline: SLOT_BYTES as u32, ..QpConfig::rc(cq) }
}

impl Lane {
    /// With a CQ of its own.
    pub fn new(end: &End, index: usize, depth: usize) -> Result<Self> {
        Self::on(end, &end.pd, &end.create_cq(depth)?, index, depth)
    }

    pub fn on(end: &End, pd: &Pd, cq: &Cq, index: usize, depth: usize) -> Result<Self> {
        let qp = end.in_init(pd.create_qp(&rc_config(cq, depth)))?;
        Self::around(end, qp, cq, index, depth)
    }

    /// Connects `qp`, whose completions go to `cq`.
    pub fn around(end: &End, qp: Qp, cq: &Cq, index: usize, depth: usize) -> Result<Self> {
        let memory = end.pd.register(depth * SLOT_BYTES).context("cannot register memory")?;
        end.connect(&qp)?;
        Ok(Self { qp, cq: cq.clone(), index, memory, has_edpm: end.bursts().edpm })
    }

    fn id(&self, serial: usize) -> u64 {
        (self.index as u64) << 32 | serial as u64
    }

    fn message(&self, serial: usize) -> Vec<u8> {
        let length = 4 + (serial * 37 + self.index * 11) % (SLOT_BYTES - 4);
        (0..length).map(|at| (at * 7 + serial * 31 + self.index * 101) as u8).collect()
    }

    /// The message, and then what its slot held before it came: unlike it in every byte.
    fn slot_with(&self, serial: usize, has_arrived: bool) -> Vec<u8> {
        let mut slot = self.message(serial);
        slot.iter_mut().filter(|_| !has_arrived).for_each(|byte| *byte = !*byte);
        slot.resize(SLOT_BYTES, 0xa5);
        slot
    }

    fn offset(&self, serial: usize) -> usize {
        serial * SLOT_BYTES % self.memory.size()
    }

    /// One to four SGEs, so that WQEs differ in size.
    fn pieces(&self, serial: usize, length: usize) -> Vec<Sge<'_>> {
        let count = 1 + serial % 4;
        let edge = |index| self.offset(serial) + length * index / count;
        (0..count).map(|n| self.memory.sge(edge(n), edge(n + 1) - edge(n))).collect()
    }

    /// A signalled send from registered memory.
    pub fn registered_send(&self, serial: usize) -> SendWr<'_> {
        let message = self.message(serial);
        self.memory.write(self.offset(serial), &message);
        SendWr::new(self.id(serial), Op::Send, self.pieces(serial, message.len()))
    }

    /// A signalled send. Two in three are inline, so that an idle queue uses both kinds of burst.
    /// On a link without EDPM none is, because only then can each be an LDPM.
    pub fn send(&self, serial: usize) -> SendWr<'_> {
        let send = self.registered_send(serial);
        if serial % 3 == 2 || !self.has_edpm { send } else { send.inline() }
    }

    pub fn receive(&self, serial: usize) -> RecvWr<'_> {
        self.memory.write(self.offset(serial), &self.slot_with(serial, false));
        RecvWr::new(self.id(serial), self.pieces(serial, SLOT_BYTES))
    }

    /// Posts receives one at a time, which leans on no inference.
    pub fn post_receives(&self, mut serials: Range<usize>) -> Result<()> {
        Ok(serials.try_for_each(|serial| self.qp.post_recv(&[self.receive(serial)]))?)
    }

    /// Sends each message when the one before has completed, so from an idle queue.
    pub fn send_in_turn(&self, end: &End, mut serials: Range<usize>) -> Result<()> {
        serials.try_for_each(|serial| {
            self.qp.post_send(&[self.send(serial)])?;
            self.expect(end, Role::Sender, serial..serial + 1)
        })
    }

    /// Waits for these messages' completions, which must be the next on the CQ.
    pub fn expect(&self, end: &End, role: Role, serials: Range<usize>) -> Result<()> {
        expect_all(end, role, std::slice::from_ref(self), serials)
    }

    fn check(&self, role: Role, serial: usize, done: &Completion) -> Result<()> {
        ensure!(done.status == IBV_WC_SUCCESS, "{}", done.status_text());
        let opcode = if role == Role::Sender { IBV_WC_SEND } else { IBV_WC_RECV };
        // The kernel gives the firmware no handle for the receiving end of XRC.
        let is_ours = done.qp_num == self.qp.number() || self.qp.kind() == IBV_QPT_XRC_RECV;
        let is_right = is_ours && (done.id, done.opcode) == (self.id(serial), opcode);
        ensure!(is_right, "wrong completion {done:x?}");
        if role == Role::Receiver {
            let (arrived, sent) = (done.byte_len as usize, self.message(serial).len());
            ensure!(arrived == sent, "{arrived} bytes arrived, of {sent}");
            let found = self.memory.read(self.offset(serial), SLOT_BYTES);
            let wrong = found.iter().zip(self.slot_with(serial, true)).position(|(a, b)| *a != b);
            ensure!(wrong.is_none(), "byte {} is wrong", wrong.unwrap_or_default());
        }
        Ok(())
    }
}

/// Waits for these messages' completions on each of `lanes`, which share a CQ.
pub fn expect_all(end: &End, role: Role, lanes: &[Lane], serials: Range<usize>) -> Result<()> {
    let what = if role == Role::Sender { "a send" } else { "a receive" };
    let mut awaited = vec![serials.clone(); lanes.len()];
    for _ in 0..lanes.len() * serials.len() {
        let done = end.next(&lanes[0].cq, what)?;
        let at = lanes.iter().position(|lane| lane.qp.number() == done.qp_num).unwrap_or(0);
        let serial = awaited[at].next().with_context(|| format!("extra completion {done:x?}"))?;
        lanes[at].check(role, serial, &done).context(what)?;
    }
    Ok(())
}

/// Rounds of `count` messages on each lane. The receiver is ready before `send` is called.
pub fn stream(
    end: &End,
    role: Role,
    lanes: &[Lane],
    count: usize,
    send: impl Fn(Range<usize>) -> Result<()>,
) -> Result<()> {
    end.rounds(count, |serials| {
        if role == Role::Sender {
            end.peer.meet()?;
            return send(serials);
        }
        lanes.iter().try_for_each(|lane| lane.post_receives(serials.clone()))?;
        end.peer.meet()?;
        let mut by_cq = lanes.chunk_by(|a, b| a.cq.raw() == b.cq.raw());
        by_cq.try_for_each(|lanes| expect_all(end, role, lanes, serials.clone()))
    })
}
