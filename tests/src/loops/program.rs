//! A program that runs a [`Loop`], and the NIC's part between its rounds.
#![allow(unsafe_code)]

use std::io::Result;
use std::ptr::null_mut;

use qedr_client::sys::*;
use qedr_client::*;

use super::verbs::{Answer, Probe, Verbs};
use super::{DEPTH, Loop, MESSAGE_BYTES, Receives, Request};
use crate::ring::{CqRing, Cqe};
use crate::scripted::{ScriptedNic, Tally};

/// The fewest receives that each queue has posted when a round starts.
const RECEIVES: u64 = 16;
/// A send's id is its number on its QP, which is never this.
const RECEIVE_ID: u64 = 0;
/// Messages after which the provider has learnt the program's habits.
const WARM_UP: u64 = 4096;
/// Each SGE of a request starts on a page of its own, and the receives have the last page.
const PAGE_BYTES: usize = 4096;
const MOST_SGES: usize = 4;

/// Has the NIC count bursts.
struct Watched;

impl Probe for Watched {
    const ALLOWS_LOOKS: bool = true;
}

/// The fields of a completion that are checked.
#[derive(Debug, PartialEq, Eq)]
struct Polled {
    id: u64,
    qp_num: u32,
    status: ibv_wc_status,
    opcode: ibv_wc_opcode,
}

impl Polled {
    fn success(id: u64, qp: &Qp, opcode: ibv_wc_opcode) -> Self {
        Self { id, qp_num: qp.number(), status: IBV_WC_SUCCESS, opcode }
    }
}

impl From<&ibv_wc> for Polled {
    fn from(wc: &ibv_wc) -> Self {
        Self { id: wc.wr_id, qp_num: wc.qp_num, status: wc.status, opcode: wc.opcode }
    }
}

pub struct Program {
    pub shape: Loop,
    memory: Region,
    send_cq: Cq,
    recv_cq: Cq,
    qps: Vec<Qp>,
    srqs: Vec<Srq>,
    nic: ScriptedNic,
    /// The ring of a CQ that only receives complete in.
    recv_ring: Option<CqRing>,
    /// The CQE of a receive, for each QP.
    arrivals: Vec<Cqe>,
    /// Messages that the program has answered, and those whose requests the NIC has finished.
    answered: u64,
    finished: u64,
    /// The program's completions that wait in the send CQ, and in a receive CQ of its own.
    due_on_send_cq: Vec<Polled>,
    due_on_recv_cq: Vec<Polled>,
    is_cold: bool,
}

impl Program {
    /// A program that has run for a while, on an inert NIC.
    pub fn new(context: &Context, shape: Loop) -> Result<Self> {
        let channel = shape.sleeps.then(|| context.create_channel()).transpose()?;
        let create_cq = || context.create_cq_on(shape.cq_depth, channel.as_ref());
        let (pd, send_cq) = (context.alloc_pd()?, create_cq()?);
        let has_two_cqs = shape.receives == Receives::OnOwnCq;
        let recv_cq = if has_two_cqs { create_cq()? } else { send_cq.clone() };
        if shape.sleeps {
            recv_cq.arm(false)?;
            // The kernel knows nothing of the scripted events, so a destroy would wait for ever.
            std::mem::forget(recv_cq.clone());
        }
        let memory = pd.register((MOST_SGES + 1) * PAGE_BYTES)?;
        let (mut qps, mut srqs) = (Vec::new(), Vec::new());
        for _ in 0..shape.peers {
            let srq = shape.has_srqs.then(|| pd.create_srq(DEPTH, 1)).transpose()?;
            srqs.extend(srq.clone());
            let usual = QpConfig::rc(&send_cq);
            qps.push(pd.create_qp(&QpConfig {
                recv_cq: recv_cq.clone(),
                srq,
                send_depth: DEPTH,
                recv_depth: DEPTH,
                inline: shape.requests.iter().map(inline_bytes).fold(usual.inline, u32::max),
                ..usual
            })?);
        }
        let nic = ScriptedNic::connect(&send_cq, &qps)?;
        let first_receives = receives(&memory, RECEIVES + shape.refill - 1);
        let arrival = |qp| match shape.has_srqs {
            true => Cqe::shared_receive(qp, RECEIVE_ID),
            false => Cqe::receive(qp, MESSAGE_BYTES as u32),
        };
        match shape.has_srqs {
            true => srqs.iter().try_for_each(|srq| srq.post(&first_receives))?,
            false => qps.iter().try_for_each(|qp| qp.post_recv(&first_receives))?,
        }
        let mut program = Self {
            recv_ring: has_two_cqs.then(|| CqRing::of(&recv_cq)),
            arrivals: qps.iter().map(arrival).collect(),
            nic,
            shape,
            memory,
            send_cq,
            recv_cq,
            qps,
            srqs,
            answered: 0,
            finished: 0,
            due_on_send_cq: Vec::new(),
            due_on_recv_cq: Vec::new(),
            is_cold: false,
        };
        program.tally(WARM_UP);
        Ok(program)
    }

    /// From now on each CQE leaves the CPU's caches, where one that a card wrote would not be. For
    /// a wake-up the whole ring does, as after a long sleep.
    pub fn make_cold(&mut self) {
        self.is_cold = true;
        self.nic.make_cold();
        self.recv_ring.iter_mut().for_each(CqRing::make_cold);
    }

    /// Whether each round takes long to prepare.
    pub fn flushes_its_ring(&self) -> bool {
        self.is_cold && self.shape.is_wake_up()
    }

    /// What the NIC sees of the next `messages`. Only a program that has not been run can tell.
    pub fn tally(&mut self, messages: u64) -> Tally {
        self.nic.tally = Tally::default();
        self.run(messages / self.shape.messages_in_a_round, &mut Watched);
        self.nic.tally
    }

    /// Panics if a request is refused, or if a poll gives anything but the completions that are due.
    pub fn run<P: Probe>(&mut self, rounds: u64, probe: &mut P) {
        let (shape, memory) = (self.shape, self.memory.clone());
        let requests = Vec::from_iter(shape.requests.iter().map(|it| unsignalled(it, &memory)));
        let mut sends =
            Vec::from_iter((0..shape.messages_in_a_round).map(|_| SendList::new(&requests)));
        let refill = receives(&memory, shape.refill);
        let mut refill = RecvList::new(&refill);
        let verbs = Verbs::of(self.qps[0].context());
        let (send_cq, recv_cq) = (self.send_cq.raw(), self.recv_cq.raw());
        let mut completions = vec![ibv_wc::default(); 2 * DEPTH as usize];
        let mut answers = Vec::new();

        for _ in 0..rounds {
            let messages = self.answered..self.answered + shape.messages_in_a_round;
            let polls_sends =
                (self.answered / shape.messages_in_a_round).is_multiple_of(shape.poll_every);
            answers.clear();
            let lists = messages.clone().zip(&mut sends);
            answers.extend(lists.map(|(message, list)| self.answer(message, list, &mut refill)));
            self.advance_nic(&answers);

            let (nic, room) = (&mut self.nic, &mut completions[..]);
            let (mut polled, mut refusals) = (0, 0);
            let timed_answers = if shape.is_wake_up() { &[][..] } else { &answers };
            // SAFETY: the queues are alive, and the lists borrow their data.
            probe.round(|probe| unsafe {
                if shape.sleeps {
                    refusals |= verbs.wake_and_arm(probe, recv_cq);
                }
                if shape.receives == Receives::OnOwnCq {
                    polled += verbs.poll(probe, recv_cq, room);
                }
                if polls_sends {
                    polled += verbs.poll(probe, send_cq, &mut room[polled..]);
                }
                for answer in timed_answers {
                    refusals |= verbs.post(probe, answer);
                    if P::ALLOWS_LOOKS {
                        nic.see_list(answer.peer, requests.len());
                    }
                }
                if shape.sleeps {
                    polled += verbs.poll(probe, recv_cq, &mut room[polled..]);
                }
            });
            for answer in &answers {
                if shape.is_wake_up() {
                    // SAFETY: as above.
                    refusals |= unsafe { verbs.post(&mut (), answer) };
                } else if !P::ALLOWS_LOOKS {
                    requests.iter().for_each(|_| self.nic.read_wqe(answer.peer));
                }
            }

            assert_eq!(refusals, 0, "message {} of {}", self.answered, shape.name);
            self.check(&completions[..polled], polls_sends);
            self.answered = messages.end;
        }
    }

    /// The QP of a message, and the message's number on it, from 1.
    fn turn_of(&self, message: u64) -> (usize, u64) {
        ((message % self.shape.peers) as usize, message / self.shape.peers + 1)
    }

    fn answer(&self, message: u64, sends: &mut SendList, refill: &mut RecvList) -> Answer {
        let (peer, number) = self.turn_of(message);
        if let Some(last) = self.shape.requests.len().checked_sub(1) {
            // SAFETY: the list has an entry for each request.
            let last = unsafe { &mut *sends.raw().add(last) };
            last.wr_id = number;
            last.send_flags &= !IBV_SEND_SIGNALED;
            if number.is_multiple_of(self.shape.signal_every) {
                last.send_flags |= IBV_SEND_SIGNALED;
            }
        }
        let refills = self.shape.has_reply() && number.is_multiple_of(self.shape.refill);
        Answer {
            peer,
            qp: self.qps[peer].raw(),
            srq: self.srqs.get(peer).map_or(null_mut(), Srq::raw),
            sends: sends.raw(),
            receives: if refills { refill.raw() } else { null_mut() },
        }
    }

    /// Finishes earlier requests, and delivers the messages that are about to be answered.
    fn advance_nic(&mut self, answers: &[Answer]) {
        let Loop { requests, lag, signal_every, .. } = self.shape;
        while let Some(last) = requests.last().filter(|_| self.finished + lag < self.answered) {
            let (peer, number) = self.turn_of(self.finished);
            self.nic.finish(peer, number * requests.len() as u64);
            self.finished += 1;
            if number.is_multiple_of(signal_every) {
                let completion = Polled::success(number, &self.qps[peer], last.op.completes_as());
                self.due_on_send_cq.push(completion);
            }
        }
        for &Answer { peer, .. } in answers.iter().filter(|_| self.shape.has_reply()) {
            let completion = Polled::success(RECEIVE_ID, &self.qps[peer], IBV_WC_RECV);
            if let Some(ring) = &mut self.recv_ring {
                ring.push(self.arrivals[peer]);
                self.due_on_recv_cq.push(completion);
            } else {
                self.nic.deliver(self.arrivals[peer]);
                self.due_on_send_cq.push(completion);
            }
        }
        if self.flushes_its_ring() {
            self.nic.flush_ring();
        }
    }

    fn check(&mut self, polled: &[ibv_wc], has_polled_sends: bool) {
        let due = &mut self.due_on_recv_cq;
        if has_polled_sends {
            due.append(&mut self.due_on_send_cq);
        }
        assert!(
            polled.iter().enumerate().all(|(index, it)| due.get(index) == Some(&it.into()))
                && polled.len() == due.len(),
            "message {} of {} gave {:?}, and not {due:?}",
            self.answered,
            self.shape.name,
            Vec::from_iter(polled.iter().map(Polled::from)),
        );
        due.clear();
    }
}

fn inline_bytes(request: &Request) -> u32 {
    if request.is_inline { request.sges.iter().sum::<usize>() as u32 } else { 0 }
}

fn unsignalled<'a>(request: &Request, memory: &'a Region) -> SendWr<'a> {
    let sges = request.sges.iter().enumerate();
    let sges = Vec::from_iter(sges.map(|(page, bytes)| memory.sge(page * PAGE_BYTES, *bytes)));
    let flags = if request.is_inline { IBV_SEND_INLINE } else { 0 };
    SendWr::new(1, request.op, sges).unsignalled().with(flags)
}

fn receives(memory: &Region, count: u64) -> Vec<RecvWr<'_>> {
    vec![RecvWr::new(RECEIVE_ID, [memory.sge(MOST_SGES * PAGE_BYTES, 64)]); count as usize]
}
