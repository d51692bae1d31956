//! Every opcode on a doorbell path, in both directions, with every byte checked.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use qedr_client::sys::*;
use qedr_client::{Completion, Cq, Op, Qp, QpConfig, RecvWr, Region, Remote, SendWr, Sge};
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator};

use crate::selftest::end::End;

const LONGEST: usize = 16384;
/// Bytes on each side of the destination that must not change.
const GUARD: usize = 64;
/// Offsets in a connection's memory.
const SOURCE: usize = 0;
const SINK: usize = LONGEST + GUARD;
const MEMORY_BYTES: usize = SINK + LONGEST + GUARD;

const IMMEDIATE: u32 = 0x0102_a0b0;
const OPERAND: u64 = 0x0102_0304_f5f6_f7f8;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumIter)]
#[serde(rename_all = "lowercase")]
pub enum Doorbell {
    Plain,
    Ldpm,
    Edpm,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumIter, strum::Display)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Opcode {
    Send,
    SendWithImm,
    SendWithInv,
    RdmaWrite,
    RdmaWriteWithImm,
    RdmaRead,
    AtomicCmpAndSwp,
    AtomicFetchAndAdd,
}

#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub doorbell: Doorbell,
    pub opcode: Opcode,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Verdict {
    Passed {
        requests: usize,
    },
    /// The responder would not invalidate the key, as hardware may do for a user's MR.
    Refused,
    NotTried {
        reason: String,
    },
    Failed {
        reason: String,
    },
}

struct Connection {
    qp: Qp,
    cq: Cq,
    memory: Region,
}

#[derive(Clone, Copy)]
struct Case {
    /// The path that the request has to take, if one.
    doorbell: Option<Doorbell>,
    opcode: Opcode,
    length: usize,
    is_inline: bool,
    /// Chooses the data, the ids and the number of SGEs.
    serial: usize,
}

impl fmt::Display for Doorbell {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Self::Plain => "plain doorbell",
            Self::Ldpm => "LDPM",
            Self::Edpm => "EDPM",
        })
    }
}

impl Doorbell {
    pub fn carries(self, opcode: Opcode) -> bool {
        !opcode.messages(self).is_empty()
    }
}

impl Opcode {
    fn is_atomic(self) -> bool {
        matches!(self, Self::AtomicCmpAndSwp | Self::AtomicFetchAndAdd)
    }

    /// Whether data flows back to the requester.
    fn fetches(self) -> bool {
        self == Self::RdmaRead || self.is_atomic()
    }

    /// The lengths, and whether inline, that take this path from an idle queue.
    fn messages(self, doorbell: Doorbell) -> Vec<(usize, bool)> {
        let registered: &[usize] = match doorbell {
            Doorbell::Edpm => &[],
            _ if self.is_atomic() => &[8; 4],
            Doorbell::Ldpm => &[1, 64, 257, 4096, 8192],
            Doorbell::Plain => &[1, 64, 257, 4096, LONGEST],
        };
        let can_be_inline = doorbell != Doorbell::Ldpm && !self.fetches();
        let inline = [0, 1, 7, 8, 9, 63, 64, 65, 255, 256].into_iter().filter(|_| can_be_inline);
        registered.iter().map(|&length| (length, false)).chain(inline.map(|n| (n, true))).collect()
    }
}

impl Cell {
    pub fn failure(&self) -> Option<String> {
        let Verdict::Failed { reason } = &self.verdict else { return None };
        Some(format!("{}, {reason}", self.opcode))
    }
}

/// Each opcode gets its own connection, so that a failure spoils no other cell.
pub fn every(end: &End, doorbell: Doorbell, expects_bursts: bool) -> Result<Vec<Cell>> {
    // Stock bursts whenever it can.
    let is_certain = match doorbell {
        Doorbell::Plain => end.is_on_our_provider(),
        _ => expects_bursts,
    };
    let check = |opcode: Opcode| {
        let connection = end.peer.agree(Connection::new(end))?;
        end.connect(&connection.qp)?;
        let cases = opcode.messages(doorbell).into_iter().map(|(length, is_inline)| Case {
            doorbell: is_certain.then_some(doorbell),
            opcode,
            length,
            is_inline,
            serial: 0,
        });
        run_both_ways(end, &connection, &Vec::from_iter(cases))
    };
    let opcodes = Opcode::iter().filter(|&opcode| doorbell.carries(opcode));
    let cells = opcodes.map(|opcode| {
        let verdict = match obstacle(end, opcode) {
            Some(reason) => Ok(Verdict::NotTried { reason: reason.into() }),
            None => check(opcode),
        };
        let verdict = verdict.unwrap_or_else(|why| Verdict::Failed { reason: format!("{why:#}") });
        Cell { doorbell, opcode, verdict }
    });
    let cells = cells.collect();
    // A cell's failure may have been that of the other end's process.
    end.peer.meet().map(|()| cells)
}

/// WQEs of every kind and size follow each other, so that each lies where another kind has lain.
pub fn mixed(end: &End) -> Result<()> {
    /// Of at least three elements each, on a ring of 256.
    const REQUESTS: usize = 150;
    let connection = Connection::new(end)?;
    end.connect(&connection.qp)?;
    let is_repeatable = |&opcode: &Opcode| opcode != Opcode::SendWithInv;
    let opcodes = Opcode::iter().filter(is_repeatable).filter(|&op| obstacle(end, op).is_none());
    let cases = opcodes.cycle().zip(0..REQUESTS).map(|(opcode, turn)| Case {
        doorbell: None,
        opcode,
        length: if opcode.is_atomic() { 8 } else { 1 + turn * 29 % 100 },
        is_inline: !opcode.fetches() && turn % 3 == 0,
        serial: 0,
    });
    run_both_ways(end, &connection, &Vec::from_iter(cases)).map(drop)
}

fn obstacle(end: &End, opcode: Opcode) -> Option<&'static str> {
    let ports = end.ports();
    if opcode.is_atomic() && ports.iter().any(|port| port.nic.atomics != Some(true)) {
        Some("atomics: a device has none")
    } else if opcode == Opcode::SendWithInv && ports.iter().any(|port| !port.fastlinq) {
        Some("SEND_WITH_INV: another vendor's device need not invalidate a user's key")
    } else {
        None
    }
}

fn run_both_ways(end: &End, connection: &Connection, cases: &[Case]) -> Result<Verdict> {
    let mut serial = 0;
    for we_request in [end.is_first, !end.is_first] {
        for &case in cases {
            serial += 1;
            let step = if we_request { Case::request } else { Case::respond };
            let how = if case.is_inline { " inline" } else { "" };
            let outcome = step(&Case { serial, ..case }, end, connection);
            if !outcome.with_context(|| format!("{}{how} bytes", case.length))? {
                return Ok(Verdict::Refused);
            }
        }
    }
    Ok(Verdict::Passed { requests: serial })
}

impl Connection {
    fn new(end: &End) -> Result<Self> {
        let cq = end.create_cq(1)?;
        let config = QpConfig { send_depth: 8, recv_depth: 8, inline: 256, ..QpConfig::rc(&cq) };
        let qp = end.create_qp(&config)?;
        Ok(Self {
            qp,
            cq,
            memory: end.pd.register(MEMORY_BYTES).context("cannot register memory")?,
        })
    }
}

impl Case {
    fn data(&self) -> Vec<u8> {
        (0..self.length).map(|at| (at * 7 + at / 251 + self.serial * 31) as u8).collect()
    }

    /// What the destination holds before: different from the data in every byte.
    fn background(&self) -> Vec<u8> {
        self.data().iter().map(|byte| !byte).collect()
    }

    fn first_word(&self) -> u64 {
        u64::from_ne_bytes(*self.data().first_chunk().expect("an atomic has eight bytes"))
    }

    /// Up to four SGEs over `length` bytes.
    fn pieces<'a>(&self, memory: &'a Region, start: usize) -> Vec<Sge<'a>> {
        let count =
            if self.opcode.is_atomic() { 1 } else { (1 + self.serial % 4).min(self.length) };
        let edge = |index| self.length * index / count;
        (0..count).map(|n| memory.sge(start + edge(n), edge(n + 1) - edge(n))).collect()
    }

    fn op(&self, target: Remote, doomed_key: u32) -> Op {
        match self.opcode {
            Opcode::Send => Op::Send,
            Opcode::SendWithImm => Op::SendWithImm(IMMEDIATE),
            Opcode::SendWithInv => Op::SendWithInv(doomed_key),
            Opcode::RdmaWrite => Op::Write(target),
            Opcode::RdmaWriteWithImm => Op::WriteWithImm(target, IMMEDIATE),
            Opcode::RdmaRead => Op::Read(target),
            Opcode::AtomicCmpAndSwp => {
                Op::CompareSwap { target, compare: self.first_word(), swap: OPERAND }
            }
            Opcode::AtomicFetchAndAdd => Op::FetchAdd { target, add: OPERAND },
        }
    }

    /// Returns whether the responder accepted the request.
    fn request(&self, end: &End, connection: &Connection) -> Result<bool> {
        connection.memory.write(SOURCE, &self.data());
        fill_sink(connection, &self.background());
        let (target, doomed_key) = end.peer.swap(Ok(()))?;
        let (accepted, ()) =
            end.peer.trade(self.send(end, connection, self.op(target, doomed_key)))?;
        end.peer.agree(Ok(accepted))
    }

    fn send(&self, end: &End, connection: &Connection, op: Op) -> Result<bool> {
        let pieces =
            self.pieces(&connection.memory, if self.opcode.fetches() { SINK } else { SOURCE });
        let request = SendWr::new(self.serial as u64, op, pieces);
        let before = self.emulator_count();
        connection.qp.post_send(&[if self.is_inline { request.inline() } else { request }])?;
        let done = end.next(&connection.cq, "the request")?;
        let refusals = [IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR];
        if self.opcode == Opcode::SendWithInv && refusals.contains(&done.status) {
            return Ok(false);
        }
        self.expect_completion(connection, &done, op.completes_as())?;
        if let (Some(doorbell), Some(before)) = (self.doorbell, before) {
            let took_path = self.emulator_count() == Some(before + 1);
            ensure!(took_path, "the request did not leave by {doorbell}");
        }
        expect_sink(
            end,
            connection,
            &if self.opcode.fetches() { self.data() } else { self.background() },
        )?;
        Ok(true)
    }

    /// Hardware does not tell which path a request took, but the emulator does.
    fn emulator_count(&self) -> Option<u64> {
        let (doorbell, counters) = (self.doorbell?, qedr_emu_api::counters().ok()?);
        Some(match doorbell {
            Doorbell::Plain => counters.sq_doorbells,
            Doorbell::Ldpm => counters.ldpm,
            Doorbell::Edpm => counters.edpm,
        })
    }

    /// Returns whether we accepted the request.
    fn respond(&self, end: &End, connection: &Connection) -> Result<bool> {
        fill_sink(connection, &if self.opcode.fetches() { self.data() } else { self.background() });
        let target = connection.memory.remote(SINK);
        let mut doomed = None;
        let mut prepare = || {
            if self.opcode == Opcode::SendWithInv {
                doomed = Some(end.pd.register(1)?);
            }
            if self.op(target, 0).consumes_receive() {
                let receive =
                    RecvWr::new(self.serial as u64, self.pieces(&connection.memory, SINK));
                connection.qp.post_recv(&[receive])?;
            }
            Ok((target, doomed.as_ref().map_or(0, Region::rkey)))
        };
        let ((_, doomed_key), ()) = end.peer.trade(prepare())?;
        let accepted: bool = end.peer.swap(Ok(()))?;
        let op = self.op(target, doomed_key);
        end.peer.agree(if accepted { self.receive(end, connection, op) } else { Ok(()) })?;
        Ok(accepted)
    }

    fn receive(&self, end: &End, connection: &Connection, op: Op) -> Result<()> {
        if op.consumes_receive() {
            let done = end.next(&connection.cq, "the receive")?;
            let (opcode, extra) = match op {
                Op::SendWithImm(value) => (IBV_WC_RECV, Some((IBV_WC_WITH_IMM, value))),
                Op::WriteWithImm(_, value) => {
                    (IBV_WC_RECV_RDMA_WITH_IMM, Some((IBV_WC_WITH_IMM, value)))
                }
                // The stock provider never reports the key.
                Op::SendWithInv(key) if end.is_on_our_provider() => {
                    (IBV_WC_RECV, Some((IBV_WC_WITH_INV, key)))
                }
                _ => (IBV_WC_RECV, None),
            };
            self.expect_completion(connection, &done, opcode)?;
            ensure!(done.byte_len as usize == self.length, "{} bytes arrived", done.byte_len);
            if let Some((flag, value)) = extra {
                let is_right = done.flags & flag != 0 && done.imm_or_key == value;
                ensure!(is_right, "the immediate or key {value:#x} arrived as {done:x?}");
            }
        }
        match op {
            Op::CompareSwap { swap, .. } => expect_sink(end, connection, &swap.to_ne_bytes()),
            Op::FetchAdd { add, .. } => {
                expect_sink(end, connection, &self.first_word().wrapping_add(add).to_ne_bytes())
            }
            _ => expect_sink(end, connection, &self.data()),
        }
    }

    fn expect_completion(&self, on: &Connection, done: &Completion, opcode: u32) -> Result<()> {
        ensure!(done.status == IBV_WC_SUCCESS, "{}", done.status_text());
        let expected = (self.serial as u64, opcode, on.qp.number());
        ensure!((done.id, done.opcode, done.qp_num) == expected, "wrong completion {done:x?}");
        Ok(())
    }
}

fn guarded(bytes: &[u8]) -> Vec<u8> {
    [&[0xa5; GUARD], bytes, &[0xa5; GUARD]].concat()
}

fn fill_sink(connection: &Connection, bytes: &[u8]) {
    connection.memory.write(SINK - GUARD, &guarded(bytes));
}

/// A write may be acknowledged just before it reaches memory, so a mismatch is read again.
fn expect_sink(end: &End, connection: &Connection, bytes: &[u8]) -> Result<()> {
    let (expected, start) = (guarded(bytes), Instant::now());
    loop {
        // Before the read, so that a thread that was not scheduled gets a last look.
        let may_wait = start.elapsed() < end.patience;
        let found = connection.memory.read(SINK - GUARD, expected.len());
        let Some(at) = found.iter().zip(&expected).position(|(a, b)| a != b) else { return Ok(()) };
        let (offset, found, expected) = (at as isize - GUARD as isize, found[at], expected[at]);
        ensure!(may_wait, "byte {offset} is {found:#04x} instead of {expected:#04x}");
        std::thread::yield_now();
    }
}
