//! A CQ that grows, beside a simple account of it. Its NIC is honest, so this is about the rings
//! alone: where each QP completes, and what a poll or an arming of the one CQ reaches.

use std::collections::VecDeque;

use arbitrary::Arbitrary;

use crate::device::{Cq, CqMemory, Qp, QpSpec, Receiver, Settings};
use crate::request::Send;
use crate::wire::{Cqe, CqeType};

const MOST_QPS: usize = 8;
const MOST_RINGS: usize = 5;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum GrowthStep {
    Create {
        extra_depth: u8,
    },
    Destroy {
        qp: u8,
    },
    /// Posts signalled sends, which the NIC completes at once.
    Send {
        qp: u8,
        requests: u8,
    },
    Poll {
        room: u8,
        extended: bool,
    },
    Arm,
    Resize {
        depth: u8,
        kernel_agrees: bool,
    },
}

struct Ring {
    memory: CqMemory,
    depth: u32,
    produced: u32,
    /// Polls of the CQ that have passed this ring over while it had a completion.
    passed_over: usize,
}

struct Sender {
    qp: Qp,
    spec: QpSpec,
    ring: usize,
    posted: u16,
    unpolled: VecDeque<u64>,
}

/// Each step panics if the provider strays from the model.
pub struct GrowingCq {
    settings: Settings,
    senders: Vec<Sender>,
    rings: Vec<Ring>,
    cq: Cq,
    is_armed: bool,
    created: u16,
}

impl GrowingCq {
    pub fn new(settings: Settings) -> Self {
        let cq = Cq::new(settings);
        let rings = vec![Ring { memory: *cq, depth: cq.depth(), produced: 0, passed_over: 0 }];
        Self { settings, senders: Vec::new(), rings, cq, is_armed: false, created: 0 }
    }

    pub fn step(&mut self, step: GrowthStep) {
        let index = |qp: u8| usize::from(qp).checked_rem(self.senders.len());
        match step {
            GrowthStep::Create { extra_depth } => self.create(1 + u16::from(extra_depth % 100)),
            GrowthStep::Destroy { qp } => drop(index(qp).map(|qp| self.senders.remove(qp))),
            GrowthStep::Send { qp, requests } => {
                index(qp).into_iter().for_each(|qp| (0..requests).for_each(|_| self.send(qp)));
            }
            GrowthStep::Poll { room, extended } => self.poll(usize::from(room % 20), extended),
            GrowthStep::Arm => {
                self.rings.iter().for_each(|ring| _ = ring.memory.bell.register.take());
                self.cq.arm(false);
                self.rings.iter().for_each(|ring| assert_armed(ring.memory));
                self.is_armed = true;
            }
            GrowthStep::Resize { depth, kernel_agrees } => {
                self.resize(1 + 3 * u32::from(depth), kernel_agrees);
            }
        }
    }

    /// Polls all that is left, so that a lost completion shows. Returns how many rings there were.
    pub fn finish(mut self) -> usize {
        while self.waiting(None) > 0 {
            self.poll(16, false);
        }
        self.poll(1, true);
        self.rings.len()
    }

    /// In one ring, or in all.
    fn waiting(&self, ring: Option<usize>) -> usize {
        let senders = self.senders.iter().filter(|it| ring.is_none_or(|ring| it.ring == ring));
        senders.map(|sender| sender.unpolled.len()).sum()
    }

    fn create(&mut self, depth: u16) {
        if self.senders.len() < MOST_QPS {
            self.created += 1;
            let spec = QpSpec { number: self.created, depth, signal_all: true };
            let qp = Qp::new(self.settings, spec, &self.cq, Receiver::None);
            let (ring, unpolled) = (self.rings.len() - 1, VecDeque::new());
            self.senders.push(Sender { qp, spec, ring, posted: 0, unpolled });
        }
    }

    /// The program keeps within the depth of the one CQ, and knows nothing of the rings.
    fn send(&mut self, qp: usize) {
        let has_room = self.waiting(None) < self.cq.depth() as usize;
        let sender = &mut self.senders[qp];
        if !has_room || sender.unpolled.len() == usize::from(sender.spec.depth) {
            return;
        }
        sender.posted = sender.posted.wrapping_add(1);
        sender.qp.post_send(&[Send { id: sender.posted.into(), ..Send::default() }]).unwrap();
        sender.unpolled.push_back(sender.posted.into());
        let Ring { memory, produced, .. } = &mut self.rings[sender.ring];
        let heard = u32::from_le_bytes(memory.bell.record.all()[4..].try_into().unwrap());
        assert!(*produced - heard < memory.slots() - 1, "a ring overran");
        let cqe = Cqe::default().aimed(CqeType::Requester, sender.qp.handle, sender.posted);
        memory.write(*produced, cqe.0);
        *produced += 1;
    }

    fn poll(&mut self, room: usize, extended: bool) {
        let expected = room.min(self.waiting(None));
        let polled = match extended {
            true => Vec::from_iter((0..room).map_while(|taken| self.cq.poll_next(taken > 0))),
            false => self.cq.poll(room),
        };
        if extended && !polled.is_empty() {
            self.cq.end_poll();
        }
        assert_eq!(polled.len(), expected);
        for index in (0..self.rings.len()).filter(|_| room > 0) {
            let is_waiting = self.waiting(Some(index)) > 0;
            let passed_over = &mut self.rings[index].passed_over;
            *passed_over = if is_waiting { *passed_over + 1 } else { 0 };
        }
        for completion in polled {
            let is_its = |sender: &&mut Sender| completion.qp_num == sender.spec.number.into();
            let sender = self.senders.iter_mut().find(is_its).expect("a live QP");
            assert_eq!(sender.unpolled.pop_front(), Some(completion.id));
            self.rings[sender.ring].passed_over = 0;
        }
        assert!(self.rings.iter().all(|ring| ring.passed_over < MOST_RINGS), "a ring is starved");
    }

    fn resize(&mut self, depth: u32, kernel_agrees: bool) {
        let (newest, holds) = (self.rings.len() - 1, self.rings.last().unwrap().depth);
        let on_newest = self.senders.iter().filter(|sender| sender.ring == newest);
        let demand: u32 = on_newest.map(|sender| u32::from(sender.spec.depth)).sum();
        let kernel_agrees = kernel_agrees && self.rings.len() < MOST_RINGS;
        let expected = match depth > holds {
            _ if (depth as usize) < self.waiting(None) => Err(libc::EINVAL),
            true if demand > holds => Err(libc::EOPNOTSUPP),
            true if !kernel_agrees => Err(libc::ENOMEM),
            grows => Ok(grows),
        };
        let outcome = self.cq.resize(depth, kernel_agrees);
        assert_eq!(outcome.map(|added| added.is_some()), expected);
        if let Ok(Some(memory)) = outcome {
            // An arming that has fired need not be passed on.
            if self.is_armed && self.rings.iter().all(|ring| ring.produced == 0) {
                assert_armed(memory);
            }
            self.rings.push(Ring { memory, depth: self.cq.depth(), produced: 0, passed_over: 0 });
        }
        assert_eq!(self.cq.depth(), self.rings.last().unwrap().depth);
    }
}

fn assert_armed(ring: CqMemory) {
    assert_eq!(ring.bell.register.take().expect("a doorbell")[2], 0x10);
}
