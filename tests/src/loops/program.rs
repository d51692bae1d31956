//! A program that runs a [`Loop`], and the NIC's part between its messages.
#![allow(unsafe_code)]

use std::io::Result;
use std::ptr::null_mut;

use qedr_client::sys::*;
use qedr_client::*;

use super::{DEPTH, Loop, MESSAGE_BYTES, POLL_ENTRIES, Receives, Request};
use crate::ring::{CqRing, Cqe};
use crate::scripted::{ScriptedNic, Tally, nowhere};

/// The receives that each QP keeps posted.
const RECEIVES: usize = 16;
/// Messages after which every ring has wrapped, and the provider has learnt the program's habits.
const WARM_UP: u64 = 4096;

#[derive(Clone, Copy)]
pub enum Verb {
    PollCq,
    PostSend,
    PostRecv,
}

/// Measures the program's part of a loop, which leaves out the NIC's.
pub trait Probe {
    /// Runs all the verbs of one message.
    #[inline(always)]
    fn message(&mut self, verbs: impl FnOnce(&mut Self)) {
        verbs(self)
    }

    /// Makes one call into the provider.
    #[inline(always)]
    fn verb(&mut self, _: Verb, call: impl FnOnce() -> i32) -> i32 {
        call()
    }
}

/// Measures nothing.
impl Probe for () {}

pub struct Program {
    shape: Loop,
    memory: Region,
    send_cq: Cq,
    recv_cq: Cq,
    qps: Vec<Qp>,
    nic: ScriptedNic,
    /// The ring of a CQ that only receives complete in.
    recv_ring: Option<CqRing>,
    /// The CQE of a receive, for each QP.
    arrivals: Vec<Cqe>,
    messages: u64,
    /// The program's completions that wait in the send CQ.
    unpolled: usize,
}

impl Program {
    /// A program that has run for a while, on an inert NIC.
    pub fn new(context: &Context, shape: Loop) -> Result<Self> {
        let (pd, send_cq) = (context.alloc_pd()?, context.create_cq(DEPTH)?);
        let has_two_cqs = shape.receives == Receives::OnOwnCq;
        let recv_cq = if has_two_cqs { context.create_cq(DEPTH)? } else { send_cq.clone() };
        let config = QpConfig {
            recv_cq: recv_cq.clone(),
            send_depth: DEPTH,
            recv_depth: DEPTH,
            ..QpConfig::rc(&send_cq)
        };
        let memory = pd.register(4096)?;
        let connected = |_| {
            let qp = pd.create_qp(&config)?;
            qp.connect(&nowhere(), &Link::default())?;
            qp.post_recv(&vec![RecvWr::new(0, [memory.sge(64, 64)]); RECEIVES])?;
            Ok(qp)
        };
        let qps = (0..shape.peers).map(connected).collect::<Result<Vec<_>>>()?;
        let mut program = Self {
            nic: ScriptedNic::new(&send_cq, &qps),
            recv_ring: has_two_cqs.then(|| CqRing::of(&recv_cq)),
            arrivals: qps.iter().map(|qp| Cqe::receive(qp, MESSAGE_BYTES as u32)).collect(),
            shape,
            memory,
            send_cq,
            recv_cq,
            qps,
            messages: 0,
            unpolled: 0,
        };
        program.run(WARM_UP, &mut ());
        Ok(program)
    }

    /// From now on each CQE leaves the CPU's caches, where one that a card wrote would not be.
    pub fn make_cold(&mut self) {
        self.nic.make_cold();
        self.recv_ring.iter_mut().for_each(CqRing::make_cold);
    }

    /// What the NIC sees of the next `messages`.
    pub fn tally(&mut self, messages: u64) -> Tally {
        self.nic.tally = Tally::default();
        self.run(messages, &mut ());
        self.nic.tally
    }

    pub fn run<P: Probe>(&mut self, messages: u64, probe: &mut P) {
        let (shape, memory) = (self.shape, self.memory.clone());
        let signalled = [request(shape.request, &memory)];
        let unsignalled = [signalled[0].clone().unsignalled()];
        let receive = [RecvWr::new(0, [memory.sge(64, 64)])];
        let mut sends = [&unsignalled, &signalled].map(|request| SendList::new(request));
        let mut receive = RecvList::new(&receive);
        let ops = self.qps[0].context().ops();
        let offered = "libibverbs fills every operation";
        let (poll_cq, post_send, post_recv) = (
            ops.poll_cq.expect(offered),
            ops.post_send.expect(offered),
            ops.post_recv.expect(offered),
        );
        let mut completions = [ibv_wc::default(); POLL_ENTRIES];
        let (mut bad_send, mut bad_receive) = (null_mut(), null_mut());
        let (send_cq, recv_cq, receive) = (self.send_cq.raw(), self.recv_cq.raw(), receive.raw());

        for _ in 0..messages {
            let (peer, number) = self.turn_of(self.messages);
            self.advance_nic(peer);
            let send = sends[usize::from(number.is_multiple_of(shape.signal_every))].raw();
            let polls_sends = self.messages.is_multiple_of(shape.poll_every);
            let (qp, entries) = (self.qps[peer].raw(), completions.as_mut_ptr());
            let (mut received, mut polled, mut refusals) = (0, 0, 0);
            // SAFETY: the queues are alive, the lists borrow their data, and `entries` has the room.
            probe.message(|probe| unsafe {
                let mut poll =
                    |cq| probe.verb(Verb::PollCq, || poll_cq(cq, POLL_ENTRIES as i32, entries));
                if shape.receives == Receives::OnOwnCq {
                    received = poll(recv_cq);
                }
                let mut has_more = polls_sends;
                while has_more {
                    let count = poll(send_cq);
                    (polled, has_more) = (polled + count, count == POLL_ENTRIES as i32);
                }
                refusals = probe.verb(Verb::PostSend, || post_send(qp, send, &mut bad_send));
                if shape.receives != Receives::None {
                    refusals |=
                        probe.verb(Verb::PostRecv, || post_recv(qp, receive, &mut bad_receive));
                }
            });

            let due = if polls_sends { std::mem::take(&mut self.unpolled) } else { 0 };
            assert_eq!(
                (refusals, received, polled, completions[0].status),
                (0, self.recv_ring.is_some().into(), due as i32, IBV_WC_SUCCESS),
                "message {} of {}",
                self.messages,
                shape.name
            );
            self.nic.see_post(peer);
            self.messages += 1;
        }
    }

    /// The QP of a message, and the request's number on it, from 1.
    fn turn_of(&self, message: u64) -> (usize, u64) {
        ((message % self.shape.peers) as usize, message / self.shape.peers + 1)
    }

    /// Finishes one request, and delivers the message that `peer` is about to answer.
    fn advance_nic(&mut self, peer: usize) {
        if let Some(message) = self.messages.checked_sub(1 + self.shape.lag) {
            let (qp, number) = self.turn_of(message);
            self.nic.finish(qp, number);
            self.unpolled += usize::from(number.is_multiple_of(self.shape.signal_every));
        }
        if let Some(ring) = &mut self.recv_ring {
            ring.push(self.arrivals[peer]);
        } else if self.shape.receives == Receives::OnSendCq {
            self.nic.deliver(self.arrivals[peer]);
            self.unpolled += 1;
        }
    }
}

fn request(request: Request, memory: &Region) -> SendWr<'_> {
    let remote = Remote { addr: 1 << 32, rkey: 0x100 };
    let of = |op| SendWr::new(1, op, [memory.sge(0, MESSAGE_BYTES)]);
    match request {
        Request::Send => of(Op::Send).inline(),
        Request::Write => of(Op::Write(remote)).inline(),
        Request::WriteWithImm => of(Op::WriteWithImm(remote, 7)).inline(),
        Request::Read => of(Op::Read(remote)),
    }
}
