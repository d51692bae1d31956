//! One case's queues, and one round of its work.

use std::io::Result;

use qedr_client::sys::*;
use qedr_client::*;
use qedr_tests::{Cqe, NO_MEMORY, ScriptedNic};

use crate::calls;
use crate::cases::{Case, Message, Variant, Work};
use crate::meter::Meter;
use crate::peer::Peer;

/// Requests in a round, apart from those on idle QPs.
const ROUND: usize = 256;
const IDLE_QPS: usize = 32;
/// Few, as each may wait for the poll that it is inside.
const INNER_POLLS: usize = 8;

/// What makes requests complete.
enum Nic {
    Scripted(ScriptedNic),
    Live(Peer),
}

pub struct Workload {
    case: Case,
    memory: Region,
    cq: Cq,
    srq: Option<Srq>,
    qps: Vec<Qp>,
    nic: Nic,
    next_qp: usize,
}

impl Workload {
    pub fn new(context: &Context, case: Case, live: bool) -> Result<Self> {
        let mut pd = context.alloc_pd()?;
        let memory = pd.register(1 << 16)?;
        let cq = match case.variant {
            Variant::Extended => context.create_cq_ex(2 * ROUND as u32, None)?,
            // SAFETY: only the thread that has the workload uses its queues.
            Variant::ThreadDomain => unsafe {
                pd = pd.parent_domain(Some(&context.alloc_thread_domain()?))?;
                context.create_cq_ex_with(2 * ROUND as u32, None, Some(&pd), |_| {})?
            },
            _ => context.create_cq(2 * ROUND as u32)?,
        };
        let srq = (case.variant == Variant::Srq)
            .then(|| pd.create_srq(2 * ROUND as u32, 1))
            .transpose()?;
        let count = match case.work {
            Work::PostIdle(_) => IDLE_QPS,
            Work::RoundRobin(_, qps) => qps,
            _ => 1,
        };
        let depth = (ROUND.div_ceil(count) + 1) as u32;
        let config = QpConfig {
            srq: srq.clone(),
            send_depth: depth,
            recv_depth: depth,
            inline: 256,
            send_ops: if case.variant == Variant::Extended { ALL_SEND_OPS } else { 0 },
            ..QpConfig::rc(&cq)
        };
        let qps = (0..count).map(|_| pd.create_qp(&config)).collect::<Result<Vec<_>>>()?;
        let nic = match live {
            true => Nic::Live(Peer::connect(&cq, &qps)?),
            false => Nic::Scripted(ScriptedNic::connect(&cq, &qps)?),
        };
        Ok(Self { case, nic, memory, cq, srq, qps, next_qp: 0 })
    }

    pub fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let unmeasured = &mut Meter::new(false);
        match self.case.work {
            Work::PostIdle(message) => {
                let qps: Vec<_> = (0..IDLE_QPS).collect();
                self.send(meter, message, 1, &qps)?;
                self.poll(unmeasured, IDLE_QPS, 16, IDLE_QPS);
            }
            Work::PostBusy(message, list) => {
                // Until the peer has a receive for it, this request keeps the queue busy.
                self.qps[0].post_send(&[SendWr::new(1, Op::Send, [self.memory.sge(0, 8)])])?;
                let qps = vec![0; ROUND / list];
                self.post(meter, message, list, &qps);
                self.finish(Message::InlineSend(8), 1, &[0])?;
                self.finish(message, list, &qps)?;
                self.poll(unmeasured, 1 + ROUND / list, 16, ROUND);
            }
            Work::PostReceives { list } => {
                self.receive(meter, list)?;
                self.poll(unmeasured, ROUND, 16, ROUND);
            }
            Work::PollSends { room, signal_every } => {
                self.send(
                    unmeasured,
                    Message::Write(64),
                    signal_every,
                    &vec![0; ROUND / signal_every],
                )?;
                self.poll(meter, ROUND / signal_every, room, ROUND);
            }
            Work::PollReceives { room } => {
                self.receive(unmeasured, 16)?;
                self.poll(meter, ROUND, room, ROUND);
            }
            Work::PollEmpty => {
                let (cq, room) = (self.cq.raw(), &mut [ibv_wc::default()]);
                // SAFETY: the CQ is alive.
                let mut poll = || unsafe { calls::poll(cq, room) };
                meter.measure(ROUND, || (0..ROUND).for_each(|_| assert!(poll() == 0)));
            }
            Work::PollInsidePoll => {
                self.receive(unmeasured, 16)?;
                self.poll_inside_poll(meter);
                self.poll(unmeasured, ROUND - 1 - INNER_POLLS, 16, ROUND);
            }
            Work::RoundRobin(message, count) => {
                let qps: Vec<_> = (self.next_qp..).take(ROUND).map(|qp| qp % count).collect();
                self.next_qp += ROUND;
                self.send(meter, message, 1, &qps)?;
                self.poll(meter, ROUND, 16, 0);
            }
        }
        Ok(())
    }

    /// Posts a list on each of `qps`, with its last request signalled, and has the NIC finish them.
    fn send(
        &mut self,
        meter: &mut Meter,
        message: Message,
        length: usize,
        qps: &[usize],
    ) -> Result<()> {
        self.post(meter, message, length, qps);
        self.finish(message, length, qps)
    }

    fn finish(&mut self, message: Message, length: usize, qps: &[usize]) -> Result<()> {
        let sends = if matches!(message, Message::InlineSend(_)) { length } else { 0 };
        for &qp in qps {
            match &mut self.nic {
                Nic::Scripted(nic) => nic.finish_next(qp, length as u64),
                Nic::Live(peer) => peer.receive(qp, sends)?,
            }
        }
        Ok(())
    }

    fn post(&mut self, meter: &mut Meter, message: Message, length: usize, qps: &[usize]) {
        let write = Op::Write(match &self.nic {
            Nic::Scripted(_) => NO_MEMORY,
            Nic::Live(peer) => peer.memory.remote(0),
        });
        let (op, bytes, flags) = match message {
            Message::InlineSend(bytes) => (Op::Send, bytes, IBV_SEND_INLINE),
            Message::InlineWrite(bytes) => (write, bytes, IBV_SEND_INLINE),
            Message::Write(bytes) => (write, bytes, 0),
        };
        let request = SendWr::new(1, op, [self.memory.sge(0, bytes)]).with(flags);
        let mut requests = vec![request.clone().unsignalled(); length - 1];
        requests.push(request);
        let mut list = SendList::new(&requests);
        let (list, targets) =
            (list.raw(), qps.iter().map(|&qp| self.qps[qp].raw()).collect::<Vec<_>>());
        let count = length * qps.len();
        // SAFETY: the QPs are alive, and every extended case is of writes.
        unsafe {
            if self.case.variant == Variant::Extended {
                meter.measure(count, || {
                    targets.iter().for_each(|&qp| calls::post_writes_extended(qp, list))
                });
            } else {
                meter.measure(count, || targets.iter().for_each(|&qp| calls::post_send(qp, list)));
            }
        }
    }

    /// Posts a round of receives in lists, and has the NIC fill them.
    fn receive(&mut self, meter: &mut Meter, length: usize) -> Result<()> {
        let requests = vec![RecvWr::new(1, [self.memory.sge(0, 64)]); length];
        let mut list = RecvList::new(&requests);
        let (list, qp, lists) = (list.raw(), self.qps[0].raw(), 0..ROUND / length);
        // SAFETY: the queues are alive.
        unsafe {
            match self.srq.as_ref().map(Srq::raw) {
                Some(srq) => {
                    meter.measure(ROUND, || lists.for_each(|_| calls::post_srq_recv(srq, list)))
                }
                None => meter.measure(ROUND, || lists.for_each(|_| calls::post_recv(qp, list))),
            }
        }
        let cqe = match self.srq {
            Some(_) => Cqe::shared_receive(&self.qps[0], 0),
            None => Cqe::receive(&self.qps[0], 64),
        };
        for _ in 0..ROUND {
            match &mut self.nic {
                Nic::Scripted(nic) => nic.deliver(cqe),
                Nic::Live(peer) => peer.send()?,
            }
        }
        Ok(())
    }

    /// Takes one completion by the outer poll, and one by each inner poll.
    fn poll_inside_poll(&self, meter: &mut Meter) {
        let (cq, room) = (self.cq.raw(), &mut [ibv_wc::default()]);
        // SAFETY: the CQ is alive.
        let mut poll = || assert!(unsafe { calls::poll(cq, room) } == 1);
        if self.case.variant != Variant::Extended {
            poll();
        }
        let mut inner_polls =
            || meter.measure(INNER_POLLS, || (0..INNER_POLLS).for_each(|_| poll()));
        match self.case.variant {
            // SAFETY: the CQ is alive, and extended.
            Variant::Extended => unsafe { calls::in_open_poll(cq, inner_polls) },
            _ => inner_polls(),
        }
    }

    /// Takes `completions`, which stand for `requests`, with room for `room` at a time.
    fn poll(&mut self, meter: &mut Meter, completions: usize, room: usize, requests: usize) {
        let (cq, array) = (self.cq.raw(), &mut [ibv_wc::default(); 16][..room]);
        let (polls, mut taken) = (0..completions.div_ceil(room), 0);
        // SAFETY: the CQ is alive.
        unsafe {
            if self.case.variant == Variant::Extended {
                meter.measure(requests, || {
                    taken = polls.map(|_| calls::poll_extended(cq, array)).sum()
                });
            } else {
                meter.measure(requests, || taken = polls.map(|_| calls::poll(cq, array)).sum());
            }
        }
        assert_eq!((taken, array[0].status), (completions, IBV_WC_SUCCESS), "{}", self.case.name);
    }
}
