//! Every opcode on a doorbell path, in both directions, with every byte checked.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use qedr_client::sys::*;
use qedr_client::{Completion, Op, RecvWr, Region, Remote, SendWr, Sge};
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator};

use super::end::{Connection, End};
use crate::provider::Provider;

/// Longer than the link's retries, so that the NIC's own verdict comes first.
pub const COMPLETION_TIMEOUT: Duration = Duration::from_secs(15);

const LONGEST: usize = 16384;
/// Bytes on each side of the destination that must not change.
const GUARD: usize = 64;
/// Offsets in an end's memory.
pub const SOURCE: usize = 0;
pub const SINK: usize = LONGEST + GUARD;
pub const MEMORY_BYTES: usize = SINK + LONGEST + GUARD;

const IMMEDIATE: u32 = 0x0102_a0b0;
const OPERAND: u64 = 0x0102_0304_f5f6_f7f8;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumIter)]
pub enum Doorbell {
    Plain,
    Ldpm,
    Edpm,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumIter, strum::Display)]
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
    pub verdict: Verdict,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed {
        requests: usize,
    },
    /// The responder would not invalidate the key, as hardware may do for a user's MR.
    Refused,
    NotTried(String),
    Failed(String),
}

#[derive(Clone, Copy)]
struct Case {
    doorbell: Doorbell,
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
    pub fn failure(&self) -> Option<&str> {
        if let Verdict::Failed(why) = &self.verdict { Some(why) } else { None }
    }
}

pub fn check(end: &End, doorbell: Doorbell) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for opcode in Opcode::iter().filter(|opcode| !opcode.messages(doorbell).is_empty()) {
        let verdict = match obstacle(end, doorbell, opcode) {
            Some(reason) => Verdict::NotTried(reason.into()),
            None => match check_cell(end, doorbell, opcode) {
                Ok(verdict) => verdict,
                // Nothing else can work, and each attempt would wait out its retries.
                Err(error) if (doorbell, opcode) == (Doorbell::Plain, Opcode::Send) => bail!(
                    "{} and {} cannot exchange a plain SEND ({error:#}); choose ports that reach \
                     each other with --device and --gid-index",
                    end.ours.nic.name,
                    end.theirs.nic.name
                ),
                Err(error) => Verdict::Failed(format!("{error:#}")),
            },
        };
        cells.push(Cell { doorbell, opcode, verdict });
    }
    Ok(cells)
}

fn obstacle(end: &End, doorbell: Doorbell, opcode: Opcode) -> Option<&'static str> {
    Some(match doorbell {
        Doorbell::Ldpm if !end.both(|nic| nic.ldpm) => "LDPM: the kernel does not offer it",
        Doorbell::Edpm if !end.both(|nic| nic.edpm) => "EDPM: the kernel does not offer it",
        Doorbell::Edpm if end.is_loopback() => {
            "EDPM: it does not work in loopback, so use two ports or two hosts"
        }
        _ if opcode.is_atomic() && !end.both(|nic| nic.atomics) => "atomics: the device has none",
        _ => return None,
    })
}

/// On its own connection, so that a failure spoils no other cell.
fn check_cell(end: &End, doorbell: Doorbell, opcode: Opcode) -> Result<Verdict> {
    let connection = end.connect()?;
    let messages = opcode.messages(doorbell);
    let mut serial = 0;
    for we_request in [end.is_first, !end.is_first] {
        for &(length, is_inline) in &messages {
            serial += 1;
            let case = Case { doorbell, opcode, length, is_inline, serial };
            let step = if we_request { Case::request } else { Case::respond };
            let how = if is_inline { " inline" } else { "" };
            if !step(&case, end, &connection).with_context(|| format!("{length}{how} bytes"))? {
                return Ok(Verdict::Refused);
            }
        }
    }
    Ok(Verdict::Passed { requests: serial })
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
        end.memory.write(SOURCE, &self.data());
        fill_sink(end, &self.background());
        let (target, doomed_key) = end.peer.swap(Ok(()))?;
        let (accepted, ()) =
            end.peer.trade(self.send(end, connection, self.op(target, doomed_key)))?;
        end.peer.agree(Ok(accepted))
    }

    fn send(&self, end: &End, connection: &Connection, op: Op) -> Result<bool> {
        let pieces = self.pieces(&end.memory, if self.opcode.fetches() { SINK } else { SOURCE });
        let request = SendWr::new(self.serial as u64, op, pieces);
        let before = self.emulator_count();
        connection.qp.post_send(&[if self.is_inline { request.inline() } else { request }])?;
        let done = connection.cq.wait(1, COMPLETION_TIMEOUT)?[0];
        let refusals = [IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR];
        if self.opcode == Opcode::SendWithInv && refusals.contains(&done.status) {
            return Ok(false);
        }
        self.expect_completion(connection, &done, op.completes_as())?;
        let took_path = self.emulator_count() == before.map(|count| count + 1);
        ensure!(took_path, "the request did not leave by {}", self.doorbell);
        expect_sink(end, &if self.opcode.fetches() { self.data() } else { self.background() })?;
        Ok(true)
    }

    /// Hardware does not tell which path a request took, but the emulator does.
    fn emulator_count(&self) -> Option<u64> {
        let counters = qedr_emu_api::counters().ok()?;
        Some(match self.doorbell {
            Doorbell::Plain => counters.sq_doorbells,
            Doorbell::Ldpm => counters.ldpm,
            Doorbell::Edpm => counters.edpm,
        })
    }

    /// Returns whether we accepted the request.
    fn respond(&self, end: &End, connection: &Connection) -> Result<bool> {
        fill_sink(end, &if self.opcode.fetches() { self.data() } else { self.background() });
        let target = end.memory.remote(SINK);
        let mut doomed = None;
        let mut prepare = || {
            if self.opcode == Opcode::SendWithInv {
                doomed = Some(end.pd.register(1)?);
            }
            if self.op(target, 0).consumes_receive() {
                let receive = RecvWr::new(self.serial as u64, self.pieces(&end.memory, SINK));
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
            let done = connection.cq.wait(1, COMPLETION_TIMEOUT)?[0];
            let (opcode, extra) = match op {
                Op::SendWithImm(value) => (IBV_WC_RECV, Some((IBV_WC_WITH_IMM, value))),
                Op::WriteWithImm(_, value) => {
                    (IBV_WC_RECV_RDMA_WITH_IMM, Some((IBV_WC_WITH_IMM, value)))
                }
                // The stock provider never reports the key.
                Op::SendWithInv(key) if end.provider == Provider::Ours => {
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
            Op::CompareSwap { swap, .. } => expect_sink(end, &swap.to_ne_bytes()),
            Op::FetchAdd { add, .. } => {
                expect_sink(end, &self.first_word().wrapping_add(add).to_ne_bytes())
            }
            _ => expect_sink(end, &self.data()),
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

fn fill_sink(end: &End, bytes: &[u8]) {
    end.memory.write(SINK - GUARD, &guarded(bytes));
}

/// A write may be acknowledged just before it reaches memory, so a mismatch gets a moment.
fn expect_sink(end: &End, bytes: &[u8]) -> Result<()> {
    let (expected, start) = (guarded(bytes), Instant::now());
    loop {
        let found = end.memory.read(SINK - GUARD, expected.len());
        let Some(at) = found.iter().zip(&expected).position(|(a, b)| a != b) else { return Ok(()) };
        let (offset, found, expected) = (at as isize - GUARD as isize, found[at], expected[at]);
        let may_wait = start.elapsed() < Duration::from_millis(200);
        ensure!(may_wait, "byte {offset} is {found:#04x} instead of {expected:#04x}");
        std::thread::yield_now();
    }
}
