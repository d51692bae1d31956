//! A few queues of every kind, and the steps that a program or a NIC can take with them.

use arbitrary::Arbitrary;
use rdma_core_sys::verbs::*;

use crate::device::{QpSpec, Receiver, Settings};
pub use crate::model::Interface;
use crate::model::{ModelCq, ModelQp, ModelSrq};
use crate::request::{self, Receive, Send};
use crate::verbs::Completion;
use crate::wire::{Cqe, CqeType};

const QPS: usize = 4;
const XRC_SRQ_ID: u16 = 5;

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rc,
    RcWithSrq,
    Xrc,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct NewQp {
    pub kind: Kind,
    pub send_cq: u8,
    pub receive_cq: u8,
    /// The depth is 1 to 64.
    pub extra_depth: u8,
    pub signal_all: bool,
}

/// What a CQE is made to be about.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Aim {
    pub qp: u8,
    pub kind: CqeType,
    /// How many requests it completes, which may be one more than there are.
    pub requests: u8,
    /// Its status is overwritten with success.
    pub succeeds: bool,
}

/// Indices are taken modulo the number of objects.
#[derive(Arbitrary, Clone, Debug)]
pub enum Step {
    Send {
        qp: u8,
        interface: Interface,
        #[arbitrary(with = request::list)]
        requests: Vec<Send>,
    },
    Receive {
        qp: u8,
        #[arbitrary(with = request::list)]
        requests: Vec<Receive>,
    },
    SharedReceive {
        xrc: bool,
        #[arbitrary(with = request::list)]
        requests: Vec<Receive>,
    },
    /// Arbitrary bytes, addressed to a live queue in its own CQ.
    Complete(Aim, Cqe),
    /// As `Complete`, for a handle one bit off, or in the wrong CQ.
    Misdirect {
        aim: Aim,
        cqe: Cqe,
        bit: u8,
    },
    Garbage {
        cq: u8,
        cqe: Cqe,
    },
    Poll {
        cq: u8,
        room: u8,
        extended: bool,
    },
    Control(Control),
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Control {
    /// Destroys the QP and makes another.
    Replace {
        qp: u8,
        new: NewQp,
    },
    /// Through RESET and back to RTS.
    Restart {
        qp: u8,
    },
    Enter {
        qp: u8,
        state: u8,
    },
    Loopback {
        qp: u8,
        on: bool,
    },
    ReplaceXrcSrq,
    Arm {
        cq: u8,
        solicited_only: bool,
    },
    Event {
        cq: u8,
    },
    Resize {
        cq: u8,
        depth: u8,
    },
}

struct Slot {
    qp: ModelQp,
    kind: Kind,
    send_cq: usize,
    receive_cq: usize,
}

impl Slot {
    /// Whether `cqe`, found in CQ number `cq`, is about one of this QP's queues.
    fn owns(&self, cq: usize, cqe: &Cqe) -> bool {
        cqe.handle() == self.qp.real.handle
            && match cqe.kind() {
                CqeType::Requester => cq == self.send_cq,
                CqeType::Rq => cq == self.receive_cq && self.kind == Kind::Rc,
                CqeType::Srq => cq == self.receive_cq && self.kind == Kind::RcWithSrq,
                CqeType::Xrc => false,
            }
    }
}

/// The XRC SRQ completes in the first CQ.
fn is_for_xrc_srq(cq: usize, cqe: &Cqe) -> bool {
    cq == 0 && cqe.kind() == CqeType::Xrc && cqe.count() == XRC_SRQ_ID
}

/// Each step panics if the provider strays from the model.
pub struct World {
    settings: Settings,
    slots: Vec<Slot>,
    /// The plain one, then the XRC one.
    srqs: Vec<ModelSrq>,
    cqs: [ModelCq; 2],
    created: u16,
}

impl World {
    /// Starts with an RC QP, one with the SRQ and an XRC sender on the first CQ, and an RC QP on both.
    pub fn new(settings: Settings) -> Self {
        let cqs = [(); 2].map(|()| ModelCq::new(settings));
        let srqs = [None, Some((&cqs[0].real, XRC_SRQ_ID))].map(|xrc| ModelSrq::new(settings, xrc));
        let mut world = Self { settings, slots: Vec::new(), srqs: srqs.into(), cqs, created: 0 };
        // 14 of the largest WQEs all but fill a 4 KiB page.
        let shapes =
            [(Kind::Rc, 0, 13), (Kind::RcWithSrq, 0, 13), (Kind::Xrc, 0, 13), (Kind::Rc, 1, 63)];
        for (kind, receive_cq, extra_depth) in shapes {
            let slot = world.create(NewQp {
                kind,
                send_cq: 0,
                receive_cq,
                extra_depth,
                signal_all: false,
            });
            world.slots.push(slot);
        }
        world
    }

    /// Returns the completions of a poll.
    pub fn step(&mut self, step: &Step) -> Vec<Completion> {
        match step {
            Step::Send { qp, interface, requests } => {
                self.slot(*qp).qp.post_send(requests, *interface)
            }
            Step::Receive { qp, requests } => self.slot(*qp).qp.post_recv(requests),
            Step::SharedReceive { xrc, requests } => self.srqs[usize::from(*xrc)].post(requests),
            Step::Complete(aim, cqe) => {
                let (cq, cqe) = self.aim(aim, *cqe);
                self.cqs[cq].write(cqe);
            }
            Step::Misdirect { aim, cqe, bit } => {
                let (cq, cqe) = self.aim(aim, *cqe);
                match 1_u64.checked_shl((bit % 72).into()) {
                    Some(bit) => {
                        self.cqs[cq].write(cqe.aimed(aim.kind, cqe.handle() ^ bit, cqe.count()))
                    }
                    None => self.cqs[1 - cq].write(cqe),
                }
            }
            Step::Garbage { cq, cqe } => self.cq(*cq).write(*cqe),
            Step::Poll { cq, room, extended } => {
                return self.poll(usize::from(cq % 2), usize::from(*room), *extended);
            }
            Step::Control(control) => self.control(control),
        }
        Vec::new()
    }

    /// Flushes every queue, so that a request that the provider has lost or kept twice shows.
    pub fn finish(mut self) {
        self.drain();
        for slot in &self.slots {
            let queues = [
                (Some(&slot.qp.sends), slot.send_cq, CqeType::Requester, Cqe::SEND_FLUSH),
                (slot.qp.receives.as_ref(), slot.receive_cq, CqeType::Rq, Cqe::RECEIVE_FLUSH),
            ];
            for (queue, cq, kind, flush) in queues {
                if let Some(queue) = queue {
                    let end = (queue.completed + queue.waiting() as u32) as u16;
                    self.cqs[cq].write(
                        Cqe::default().aimed(kind, slot.qp.real.handle, end).with_status(flush),
                    );
                }
            }
        }
        self.drain();
        assert!(self.slots.iter().all(|slot| slot.qp.sends.waiting() == 0));
        self.srqs.into_iter().for_each(ModelSrq::finish);
    }

    fn drain(&mut self) {
        for cq in 0..2 {
            while !self.poll(cq, 16, false).is_empty() {}
        }
    }

    fn slot(&mut self, index: u8) -> &mut Slot {
        &mut self.slots[usize::from(index) % QPS]
    }

    fn cq(&mut self, index: u8) -> &mut ModelCq {
        &mut self.cqs[usize::from(index % 2)]
    }

    fn create(&mut self, new: NewQp) -> Slot {
        let [send_cq, receive_cq] = [new.send_cq, new.receive_cq].map(|cq| usize::from(cq % 2));
        let receiver = match new.kind {
            Kind::Rc => Receiver::Own(&self.cqs[receive_cq].real),
            Kind::RcWithSrq => Receiver::Shared(&self.cqs[receive_cq].real, &self.srqs[0].real),
            Kind::Xrc => Receiver::None,
        };
        self.created += 1;
        let depth = 1 + u16::from(new.extra_depth % 64);
        let spec = QpSpec { number: 0x1200 + self.created, depth, signal_all: new.signal_all };
        let qp = ModelQp::new(self.settings, spec, &self.cqs[send_cq].real, receiver);
        Slot { qp, kind: new.kind, send_cq, receive_cq }
    }

    fn aim(&mut self, aim: &Aim, cqe: Cqe) -> (usize, Cqe) {
        let slot = self.slot(aim.qp);
        let (cq, queue) = match aim.kind {
            CqeType::Requester => (slot.send_cq, Some(&slot.qp.sends)),
            CqeType::Rq => (slot.receive_cq, slot.qp.receives.as_ref()),
            CqeType::Srq => (slot.receive_cq, None),
            CqeType::Xrc => (0, None),
        };
        let count = queue.map_or(XRC_SRQ_ID, |queue| {
            (queue.completed + u32::from(aim.requests) % (queue.waiting() as u32 + 2)) as u16
        });
        let status = if aim.succeeds { 0 } else { cqe.status() % 16 };
        (cq, cqe.aimed(aim.kind, slot.qp.real.handle, count).with_status(status))
    }

    fn control(&mut self, control: &Control) {
        match *control {
            Control::Replace { qp, new } => {
                self.purge(qp, true);
                let index = usize::from(qp) % QPS;
                self.slots.remove(index);
                let slot = self.create(new);
                self.slots.insert(index, slot);
            }
            Control::Restart { qp } => {
                for state in IBV_QPS_RESET..=IBV_QPS_RTS {
                    self.control(&Control::Enter { qp, state: state as u8 });
                }
            }
            Control::Enter { qp, state } => {
                let state = u32::from(state) % (IBV_QPS_ERR + 1);
                if state == IBV_QPS_RESET {
                    self.purge(qp, false);
                }
                self.slot(qp).qp.enter(state);
            }
            Control::Loopback { qp, on } => self.slot(qp).qp.set_loopback(on),
            Control::ReplaceXrcSrq => {
                self.cqs[0].waiting.retain(|cqe| !is_for_xrc_srq(0, cqe));
                self.srqs.pop();
                self.srqs.push(ModelSrq::new(self.settings, Some((&self.cqs[0].real, XRC_SRQ_ID))));
            }
            Control::Arm { cq, solicited_only } => self.cq(cq).arm(solicited_only),
            Control::Event { cq } => self.cq(cq).event(),
            Control::Resize { cq, depth } => self.cq(cq).resize(depth.into()),
        }
        for cq in &mut self.cqs {
            cq.check_doorbell();
        }
    }

    /// Drops a QP's waiting CQEs. Those of its SRQ outlast a reset, and else give their room back.
    fn purge(&mut self, qp: u8, destroyed: bool) {
        let slot = &self.slots[usize::from(qp) % QPS];
        for (index, cq) in self.cqs.iter_mut().enumerate() {
            cq.waiting.retain(|cqe| match (slot.owns(index, cqe), cqe.kind()) {
                (true, CqeType::Srq) if destroyed => {
                    self.srqs[0].queue.complete_shared(cqe, 0);
                    false
                }
                (owned, kind) => !owned || kind == CqeType::Srq,
            });
        }
    }

    fn poll(&mut self, cq: usize, room: usize, extended: bool) -> Vec<Completion> {
        let mut expected = Vec::new();
        while let Some(&cqe) = self.cqs[cq].waiting.front().filter(|_| expected.len() < room) {
            if !self.consume(cq, &cqe, (&mut expected, room)) {
                break;
            }
            self.cqs[cq].waiting.pop_front();
        }
        let real = &self.cqs[cq].real;
        assert_eq!(if extended { real.poll_extended(room) } else { real.poll(room) }, expected);
        self.cqs[cq].check_doorbell();
        expected
    }

    /// False if the output has no room for all that `cqe` completes.
    fn consume(&mut self, cq: usize, cqe: &Cqe, output: (&mut Vec<Completion>, usize)) -> bool {
        if is_for_xrc_srq(cq, cqe) {
            let completion = self.srqs[1].queue.complete_shared(cqe, cqe.handle() as u32);
            let src_qp = if cqe.status() == 0 { XRC_SRQ_ID.into() } else { 0 };
            output.0.extend(completion.map(|completion| Completion { src_qp, ..completion }));
            return true;
        }
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.owns(cq, cqe)) else { return true };
        let qp_num = slot.qp.spec.number.into();
        match (cqe.kind(), &mut slot.qp.receives) {
            (CqeType::Requester, _) => slot.qp.sends.complete_sends(cqe, output),
            (_, Some(receives)) => receives.complete_receives(cqe, qp_num, output),
            (_, None) => {
                output.0.extend(self.srqs[0].queue.complete_shared(cqe, qp_num));
                true
            }
        }
    }
}
