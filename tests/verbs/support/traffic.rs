//! Seeded requests whose every byte and completion field is predicted, then checked.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;

use super::*;

/// Each request in flight has a slot of its own in the memory of both ends.
const SLOTS: usize = 64;
const SLOT_BYTES: usize = End::MEMORY / SLOTS;
/// Room for the gaps around a request's buffers, where nothing may change.
const MARGIN: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    SendWithImm,
    SendWithInv,
    Write,
    WriteWithImm,
    Read,
    CompareSwap,
    FetchAdd,
}

impl Kind {
    pub const ALL: [Self; 8] = {
        use Kind::*;
        [Send, SendWithImm, SendWithInv, Write, WriteWithImm, Read, CompareSwap, FetchAdd]
    };

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    pub fn can_be_inline(self) -> bool {
        self != Self::Read && !self.is_atomic()
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendWithImm | Self::WriteWithImm)
    }
}

/// The shape of a request. [`Traffic`] chooses its addresses, data and operands.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub kind: Kind,
    pub length: usize,
    pub sges: usize,
    /// `IBV_SEND_*`.
    pub flags: u32,
}

impl Plan {
    /// Signalled, with one SGE.
    pub fn new(kind: Kind, length: usize) -> Self {
        let length = if kind.is_atomic() { 8 } else { length };
        Self { kind, length, sges: 1, flags: IBV_SEND_SIGNALED }
    }

    pub fn with(self, flags: u32) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub fn inline(self) -> Self {
        self.with(IBV_SEND_INLINE)
    }
}

/// What one request must leave behind.
struct Expected {
    plan: Plan,
    slot: usize,
    sent: Option<Completion>,
    received: Option<Completion>,
    local: Vec<u8>,
    remote: Vec<u8>,
}

/// Requests from `a` to `b`, through the newest interfaces that the pair has.
pub struct Traffic<'a> {
    pair: &'a Pair,
    pub rng: Rng,
    noise: Vec<u8>,
    pending: Vec<Expected>,
    is_stock: bool,
    digest: DefaultHasher,
    /// Requests posted so far.
    pub requests: u64,
    /// Calls that posted receives.
    pub receive_calls: usize,
}

impl<'a> Traffic<'a> {
    pub fn new(pair: &'a Pair, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut noise = vec![0; 2 * SLOT_BYTES];
        rng.fill(&mut noise);
        let (is_stock, digest) = (pair.a.host.is_stock(), DefaultHasher::new());
        Self { pair, rng, noise, pending: vec![], is_stock, digest, requests: 0, receive_calls: 0 }
    }

    /// Any request that is valid on this pair, for both providers.
    pub fn random_plan(&mut self) -> Plan {
        let (is_iwarp, rng) = (self.pair.a.host.context.is_iwarp(), &mut self.rng);
        let mut kinds = std::iter::repeat_with(|| Kind::ALL[rng.usize(..Kind::ALL.len())]);
        let kind = kinds.find(|kind| !(is_iwarp && kind.has_immediate())).unwrap();
        let stock_would_crash = self.pair.is_xrc() && self.pending.is_empty();
        let is_inline = kind.can_be_inline() && rng.bool() && !stock_would_crash;
        let length = match rng.u8(..100) {
            _ if is_inline => rng.usize(..=if is_iwarp { 128 } else { 256 }),
            // Around the most that LDPM takes.
            0 => rng.usize(8191..=8193),
            1..5 => 0,
            5..10 => rng.usize(..3000),
            _ => rng.usize(..300),
        };
        let mut flags = if is_inline { IBV_SEND_INLINE } else { 0 };
        for (flag, one_in) in
            [(IBV_SEND_SIGNALED, 2), (IBV_SEND_SOLICITED, 4), (IBV_SEND_FENCE, 16)]
        {
            flags |= if rng.u8(..one_in) == 0 { flag } else { 0 };
        }
        let sges = if kind.is_atomic() { 1 } else { rng.usize(usize::from(length > 0)..=4) };
        Plan { sges, flags, ..Plan::new(kind, length) }
    }

    /// Posts a few random lists, `at_most` requests in all, of which the last is signalled.
    pub fn post_random(&mut self, at_most: usize) {
        let mut left = self.rng.usize(1..=at_most);
        while left > 0 {
            let length = if self.rng.bool() { 1 } else { self.rng.usize(1..=left) };
            left -= length;
            let mut plans: Vec<_> = (0..length).map(|_| self.random_plan()).collect();
            if left == 0 {
                plans[length - 1].flags |= IBV_SEND_SIGNALED;
            }
            self.post(&plans);
        }
    }

    /// Posts and checks at least `count` more random requests.
    pub fn run(&mut self, count: u64) {
        let end = self.requests + count;
        while self.requests < end {
            self.post_random(32);
            self.finish();
        }
    }

    /// Posts and checks one request. Tells how it reached the NIC.
    pub fn exchange(&mut self, plan: Plan) -> Paths {
        let paths = Paths::taken_by(|| self.post(&[plan]));
        self.finish();
        paths
    }

    /// Posts the receives that `plans` need as one list, and then the sends as another.
    pub fn post(&mut self, plans: &[Plan]) {
        let (sends, receives): (Vec<_>, Vec<_>) =
            plans.iter().map(|plan| self.stage(*plan)).unzip();
        let receives: Vec<_> = receives.into_iter().flatten().collect();
        if !receives.is_empty() {
            self.pair.b.post_recv(&receives).unwrap();
            self.receive_calls += 1;
        }
        match self.pair.a.qp.raw_ex() {
            Some(_) => self.pair.a.qp.post_batch(&sends).unwrap(),
            None => self.pair.a.qp.post_send(&sends).unwrap(),
        }
    }

    /// How many completions `a` and `b` are still to get.
    pub fn due(&self) -> (usize, usize) {
        let sent = self.pending.iter().filter(|request| request.sent.is_some()).count();
        (sent, self.pending.iter().filter(|request| request.received.is_some()).count())
    }

    /// Waits for what was posted and checks it. The last request must be signalled.
    pub fn finish(&mut self) {
        let (sent, received) = self.due();
        let Pair { a, b, .. } = self.pair;
        self.check(take(&a.send_cq, sent), take(&b.recv_cq, received));
    }

    /// Checks the completions of all that was posted, and both memories.
    pub fn check(&mut self, sent: Vec<Completion>, received: Vec<Completion>) {
        let (mut sent, mut received) = (sent.into_iter(), received.into_iter());
        for Expected { plan, slot, local, remote, sent: at_a, received: at_b } in
            self.pending.drain(..)
        {
            let actual = [at_a.and_then(|_| sent.next()), at_b.and_then(|_| received.next())];
            assert_eq!(actual, [at_a, at_b], "{plan:?}");
            if plan.kind != Kind::SendWithInv {
                actual.hash(&mut self.digest);
            }
            assert_eq!(self.pair.a.memory.read(slot, local.len()), local, "a's memory: {plan:?}");
            assert_eq!(self.pair.b.memory.read(slot, remote.len()), remote, "b's memory: {plan:?}");
        }
        assert_eq!([sent.next(), received.next()], [None, None]);
    }

    /// Of the completions so far, but for sends with invalidate, which stock reports wrongly.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    fn noise(&mut self, length: usize) -> Vec<u8> {
        self.noise[self.rng.usize(..SLOT_BYTES)..][..length].to_vec()
    }

    /// Cuts `length` bytes into `count` unaligned pieces of a slot, some of which may be empty.
    fn scatter(&mut self, length: usize, count: usize) -> Vec<Range<usize>> {
        let (mut left, mut end) = (length, 0);
        let mut piece = |is_last| {
            let size = if is_last { left } else { self.rng.usize(..=left) };
            let start = end + self.rng.usize(1..16);
            (left, end) = (left - size, start + size);
            start..end
        };
        (1..=count).map(|nth| piece(nth == count)).collect()
    }

    fn op(&mut self, kind: Kind, target: Remote, old: u64) -> Op {
        let (word, operand) = (self.rng.u32(..), self.rng.u64(..));
        match kind {
            Kind::Send => Op::Send,
            Kind::SendWithImm => Op::SendWithImm(word),
            Kind::SendWithInv => Op::SendWithInv(word),
            Kind::Write => Op::Write(target),
            Kind::WriteWithImm => Op::WriteWithImm(target, word),
            Kind::Read => Op::Read(target),
            Kind::CompareSwap => {
                Op::CompareSwap { target, compare: old ^ u64::from(word % 2), swap: operand }
            }
            Kind::FetchAdd => Op::FetchAdd { target, add: operand },
        }
    }

    /// Fills a slot at each end, predicts the outcome, and builds the work requests.
    fn stage(&mut self, plan: Plan) -> (SendWr<'a>, Option<RecvWr<'a>>) {
        assert!(self.pending.len() < SLOTS);
        let Pair { a, b, .. } = self.pair;
        let slot = self.requests as usize % SLOTS * SLOT_BYTES;
        self.requests += 1;
        let id = u64::from(self.rng.u32(..)) << 32 | self.requests;
        let [mut local, mut remote] = [(); 2].map(|()| self.noise(plan.length + MARGIN));
        a.memory.write(slot, &local);
        b.memory.write(slot, &remote);

        let mut near = self.scatter(plan.length, plan.sges);
        let mut far = self.scatter(plan.length, 1);
        if plan.kind.is_atomic() {
            (near[0], far[0]) = (8..16, 16..24);
        }
        let old = u64::from_ne_bytes(remote[16..24].try_into().unwrap());
        let op = self.op(plan.kind, b.memory.remote(slot + far[0].start), old);
        let is_send = op.completes_as() == IBV_WC_SEND;
        if is_send {
            let (room, count) = (plan.length + self.rng.usize(..8), self.rng.usize(1..=4));
            far = if room == 0 { vec![] } else { self.scatter(room, count) };
        }

        if plan.kind.can_be_inline() {
            spread(&gather(&local, &near), &mut remote, &far);
        } else {
            spread(&gather(&remote, &far), &mut local, &near);
        }
        let new = match op {
            Op::CompareSwap { compare, swap, .. } => Some(if compare == old { swap } else { old }),
            Op::FetchAdd { add, .. } => Some(old.wrapping_add(add)),
            _ => None,
        };
        if let Some(new) = new {
            spread(&new.to_ne_bytes(), &mut remote, &far);
        }

        let sges = |end: &'a End, pieces: &[Range<usize>]| -> Vec<_> {
            pieces.iter().map(|piece| end.memory.sge(slot + piece.start, piece.len())).collect()
        };
        let remote_srq = self.pair.remote_srq();
        let send = SendWr { id, op, sges: sges(a, &near), flags: plan.flags, remote_srq };
        let receive = RecvWr::new(!id, if is_send { sges(b, &far) } else { vec![] });
        let sent = Completion {
            id,
            opcode: op.completes_as(),
            byte_len: plan.length as u32,
            qp_num: a.qp.number(),
            ..Default::default()
        };
        let received = op.consumes_receive().then(|| self.as_received(&send, sent));
        let sent = (plan.flags & IBV_SEND_SIGNALED != 0).then_some(sent);
        self.pending.push(Expected { plan, slot, sent, received, local, remote });
        (send, received.map(|_| receive))
    }

    fn as_received(&self, send: &SendWr, sent: Completion) -> Completion {
        let (opcode, flags, imm_or_key) = match send.op {
            Op::SendWithImm(immediate) => (IBV_WC_RECV, IBV_WC_WITH_IMM, immediate),
            Op::WriteWithImm(_, word) => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, word),
            Op::SendWithInv(key) if !self.is_stock => (IBV_WC_RECV, IBV_WC_WITH_INV, key),
            _ => (IBV_WC_RECV, 0, 0),
        };
        // The kernel gives the NIC no number for an XRC receive QP.
        let qp_num = if self.pair.is_xrc() { 0 } else { self.pair.b.qp.number() };
        Completion {
            id: !sent.id,
            opcode,
            flags,
            imm_or_key,
            qp_num,
            src_qp: send.remote_srq,
            ..sent
        }
    }
}

fn gather(memory: &[u8], pieces: &[Range<usize>]) -> Vec<u8> {
    pieces.iter().map(|piece| &memory[piece.clone()]).collect::<Vec<_>>().concat()
}

fn spread(mut data: &[u8], memory: &mut [u8], pieces: &[Range<usize>]) {
    for piece in pieces {
        let (now, later) = data.split_at(piece.len().min(data.len()));
        memory[piece.start..][..now.len()].copy_from_slice(now);
        data = later;
    }
}
