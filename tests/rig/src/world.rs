//! A few queues of every kind, which take [`Step`]s beside their models.

use rdma_core_sys::verbs::*;

use crate::device::{QpSpec, Receiver, Settings};
use crate::model::{ModelCq, ModelQp, ModelSrq, Queue};
use crate::step::{Aim, Control, Interface, Kind, NewQp, Step};
use crate::verbs::Completion;
use crate::wire::{Cqe, CqeType};

const QPS: usize = 4;
const XRC_SRQ_ID: u16 = 5;

struct Slot {
    qp: ModelQp,
    kind: Kind,
    send_cq: usize,
    receive_cq: usize,
}

impl Slot {
    /// The CQE that flushes each of its queues, with its CQ.
    fn flushes(&self) -> impl Iterator<Item = (usize, Cqe)> + use<> {
        let flush = |queue: &Queue, kind, status| {
            let cqe = Cqe::default().aimed(kind, self.qp.real.handle, queue.posted() as u16);
            (queue.waiting() > 0).then(|| cqe.with_status(status))
        };
        let sends = flush(&self.qp.sends, CqeType::Requester, Cqe::SEND_FLUSH);
        let receives = self
            .qp
            .receives
            .as_ref()
            .and_then(|queue| flush(queue, CqeType::Rq, Cqe::RECEIVE_FLUSH));
        let receives = receives.map(|cqe| (self.receive_cq, cqe));
        receives.into_iter().chain(sends.map(|cqe| (self.send_cq, cqe)))
    }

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

/// CQEs of a queue that is gone free their slots at once, if it `has_requests`. Otherwise they were
/// strays all along, and keep their slots until they are polled.
fn forget(
    cq: &mut ModelCq,
    has_requests: impl Fn(&Cqe) -> bool,
    mut is_gone: impl FnMut(&Cqe) -> bool,
) {
    cq.waiting.retain_mut(|waiting| {
        let (frees_slot, is_gone) = (has_requests(&waiting.cqe), is_gone(&waiting.cqe));
        if is_gone {
            waiting.cqe = Cqe::default();
        }
        !(is_gone && frees_slot)
    });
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
        let mut completions = Vec::new();
        match step {
            Step::Send { qp, interface, requests } => {
                // A post would wait for an open batch, and may then find a CQE for it.
                if *interface == Interface::PostSend && self.slot(*qp).qp.has_open_batch() {
                    self.step(&Step::EndBatch { qp: *qp, abort: false });
                }
                let (qp, cq) = self.sender(*qp);
                qp.post_send(requests, *interface, cq);
            }
            Step::StartBatch { qp } => self.slot(*qp).qp.start_batch(),
            Step::AddToBatch { qp, request } => self.slot(*qp).qp.add_to_batch(request),
            Step::EndBatch { qp, abort } => {
                let (qp, cq) = self.sender(*qp);
                qp.end_batch(*abort, cq);
            }
            Step::Receive { qp, requests } => self.slot(*qp).qp.post_recv(requests),
            Step::SharedReceive { xrc, requests } => self.srqs[usize::from(*xrc)].post(requests),
            Step::Complete(aim, cqe) => {
                let (cq, cqe) = self.aim(aim, *cqe);
                self.write(cq, cqe);
            }
            Step::Misdirect { aim, cqe, bit } => {
                let (cq, cqe) = self.aim(aim, *cqe);
                match 1_u64.checked_shl((bit % 72).into()) {
                    Some(bit) => {
                        self.write(cq, cqe.aimed(aim.kind, cqe.handle() ^ bit, cqe.count()))
                    }
                    None => self.write(1 - cq, cqe),
                }
            }
            Step::Garbage { cq, cqe } => self.write(usize::from(cq % 2), *cqe),
            Step::Poll { cq, room, extended } => {
                completions = self.poll(usize::from(cq % 2), usize::from(*room), *extended);
            }
            Step::NextPoll { cq } => completions.extend(self.poll_next(usize::from(cq % 2))),
            Step::EndPoll { cq } => self.end_poll(usize::from(cq % 2)),
            Step::Control(control) => self.control(control),
        }
        self.check_room();
        completions
    }

    /// Flushes every queue, so that a request that the provider has lost or kept twice shows.
    pub fn finish(mut self) {
        for cq in 0..2 {
            self.drain(cq);
            self.end_poll(cq);
        }
        for index in 0..QPS {
            for (cq, cqe) in self.slots[index].flushes() {
                self.write(cq, cqe);
                self.drain(cq);
            }
        }
        assert!(self.slots.iter().all(|slot| slot.qp.sends.waiting() == 0));
        self.srqs.into_iter().for_each(ModelSrq::finish);
    }

    fn drain(&mut self, cq: usize) {
        match self.cqs[cq].is_open {
            true => while self.poll_next(cq).is_some() {},
            false => while !self.poll(cq, 16, false).is_empty() {},
        }
    }

    fn check_room(&mut self) {
        for (index, cq) in self.cqs.iter_mut().enumerate() {
            let senders = self.slots.iter().filter(|slot| slot.send_cq == index);
            cq.check_room(senders.map(|slot| slot.qp.sends.slots_owed()).sum());
        }
    }

    /// Writes nothing beyond what the CQ has promised to hold.
    fn write(&mut self, cq: usize, cqe: Cqe) {
        if self.cqs[cq].promised_room() > 0 {
            let is_send =
                |slot: &&mut Slot| slot.owns(cq, &cqe) && cqe.kind() == CqeType::Requester;
            let sender = self.slots.iter_mut().find(is_send);
            self.cqs[cq].write(cqe, sender.is_some_and(|slot| slot.qp.sends.show(&cqe, true)));
        }
    }

    /// A QP that is about to post, and so may look at the CQEs that wait. With it, whether
    /// its CQ welcomes added signals.
    fn sender(&mut self, qp: u8) -> (&mut ModelQp, bool) {
        let index = self.slot(qp).send_cq;
        let cq = &self.cqs[index];
        for waiting in cq.waiting.iter().filter(|waiting| waiting.cqe.kind() == CqeType::Requester)
        {
            if let Some(slot) = self.slots.iter_mut().find(|slot| slot.owns(index, &waiting.cqe)) {
                slot.qp.sends.show(&waiting.cqe, false);
            }
        }
        let (welcomes_signals, is_short) = (cq.arming.welcomes_signals(), cq.waiting.len() <= 64);
        let qp = &mut self.slot(qp).qp;
        // One post looks only so far.
        qp.sends.is_in_sight &= is_short;
        (qp, welcomes_signals)
    }

    /// The waiting CQEs that the provider cannot have dropped.
    fn sure_cqes(&self, cq: usize) -> usize {
        let is_receive = |cqe: &Cqe| {
            cqe.kind() != CqeType::Requester
                && self
                    .slots
                    .iter()
                    .any(|slot| slot.owns(cq, cqe) && slot.qp.state != IBV_QPS_RESET)
        };
        self.cqs[cq].waiting.iter().filter(|waiting| is_receive(&waiting.cqe)).count()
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
            Control::FailToCreate { send_cq, receive_cq } => {
                let [send_cq, receive_cq] = [send_cq, receive_cq].map(|cq| usize::from(cq % 2));
                self.cqs[send_cq].real.fail_to_create_qp(&self.cqs[receive_cq].real);
                assert!(!self.cqs.iter_mut().any(ModelCq::hear_doorbell), "a failed verb rang");
            }
            Control::Restart { qp } => {
                for state in IBV_QPS_RESET..=IBV_QPS_RTS {
                    self.control(&Control::Enter { qp, state: state as u8 });
                }
            }
            Control::FailToReset { qp } => self.fail_to_reset(qp),
            Control::Enter { qp, state } => {
                let state = u32::from(state) % (IBV_QPS_ERR + 1);
                let qp_before = &self.slot(qp).qp;
                let was_reset = qp_before.state == IBV_QPS_RESET;
                if qp_before.can_enter(state) && was_reset != (state == IBV_QPS_RESET) {
                    self.purge(qp, false);
                }
                self.slot(qp).qp.enter(state);
            }
            Control::Loopback { qp, on } => self.slot(qp).qp.set_loopback(on),
            Control::ReplaceXrcSrq => {
                forget(&mut self.cqs[0], |_| true, |cqe| is_for_xrc_srq(0, cqe));
                self.hide_from_posters();
                self.srqs.pop();
                self.srqs.push(ModelSrq::new(self.settings, Some((&self.cqs[0].real, XRC_SRQ_ID))));
            }
            Control::Arm { cq, solicited_only } => {
                let is_waiting = self.sure_cqes(usize::from(cq % 2)) > 0;
                self.cq(cq).arm(solicited_only, is_waiting);
                for slot in &mut self.slots {
                    let sends = (slot.send_cq, Some(&mut slot.qp.sends));
                    for (index, queue) in [sends, (slot.receive_cq, slot.qp.receives.as_mut())] {
                        if let Some(queue) = queue.filter(|_| index == usize::from(cq % 2)) {
                            queue.before_arming = queue.posted();
                        }
                    }
                }
            }
            Control::Event { cq } => self.cq(cq).event(),
            Control::Resize { cq, depth } => {
                let completions = self.sure_cqes(usize::from(cq % 2));
                self.cq(cq).shrink(u32::from(depth).max(1), completions);
            }
            Control::DropOrRecover { cq } => match self.cq(cq).arming.is_dropping {
                true => self.cq(cq).recover(),
                false => self.cq(cq).arming.is_dropping = true,
            },
        }
        self.check_room();
    }

    /// The poll must not show the flush, and later ones must.
    fn fail_to_reset(&mut self, qp: u8) {
        if self.slot(qp).qp.state != IBV_QPS_RTS {
            return;
        }
        for cq in 0..2 {
            self.drain(cq);
            self.end_poll(cq);
        }
        self.hide_from_posters();
        let slot = &self.slots[usize::from(qp) % QPS];
        // The provider gives the flush of the sends back first.
        let flushes = Vec::from_iter(slot.flushes()).into_iter().rev();
        slot.qp.real.fail_to_reset(|| {
            for (cq, flush) in flushes {
                let cq = &mut self.cqs[cq];
                cq.hear_doorbell();
                cq.write(flush, false);
                assert_eq!(cq.real.poll(1), [], "a RESET showed a flush");
                cq.hear_doorbell();
            }
        });
    }

    /// A control verb may have moved CQEs from the ring, where posters look, to the backlog.
    fn hide_from_posters(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.qp.sends.is_in_sight = false);
    }

    /// Drops a QP's waiting CQEs. Those of its SRQ outlast a reset, and else give their room back.
    fn purge(&mut self, qp: u8, destroyed: bool) {
        self.hide_from_posters();
        let slot = &self.slots[usize::from(qp) % QPS];
        let shared = self.srqs[0].queue.waiting();
        let has_requests = |cqe: &Cqe| {
            !destroyed
                || 0 < match cqe.kind() {
                    CqeType::Requester => slot.qp.sends.waiting(),
                    CqeType::Rq => slot.qp.receives.as_ref().map_or(0, Queue::waiting),
                    CqeType::Srq | CqeType::Xrc => shared,
                }
        };
        for (index, cq) in self.cqs.iter_mut().enumerate() {
            forget(cq, has_requests, |cqe| match (slot.owns(index, cqe), cqe.kind()) {
                (true, CqeType::Srq) if destroyed => {
                    self.srqs[0].queue.complete_shared(cqe, 0);
                    true
                }
                (owned, kind) => owned && kind != CqeType::Srq,
            });
        }
    }

    fn poll(&mut self, cq: usize, room: usize, extended: bool) -> Vec<Completion> {
        self.end_poll(cq);
        if extended {
            let all = (0..room).map_while(|_| self.poll_next(cq)).collect();
            self.end_poll(cq);
            return all;
        }
        let expected = self.expect(cq, room);
        assert_eq!(self.cqs[cq].real.poll(room), expected);
        self.check_room();
        expected
    }

    fn poll_next(&mut self, cq: usize) -> Option<Completion> {
        let expected = self.expect(cq, 1).pop();
        let cq = &mut self.cqs[cq];
        assert_eq!(cq.real.poll_next(cq.is_open), expected);
        cq.is_open |= expected.is_some();
        self.check_room();
        expected
    }

    fn end_poll(&mut self, cq: usize) {
        if std::mem::take(&mut self.cqs[cq].is_open) {
            self.cqs[cq].real.end_poll();
        }
    }

    fn expect(&mut self, cq: usize, room: usize) -> Vec<Completion> {
        let mut expected = Vec::new();
        while let Some(&oldest) = self.cqs[cq].waiting.front().filter(|_| expected.len() < room) {
            if !self.consume(cq, &oldest.cqe, (&mut expected, room)) {
                break;
            }
            self.cqs[cq].waiting.pop_front();
        }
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
        let (is_used_up, queue) = match (cqe.kind(), &mut slot.qp.receives) {
            (CqeType::Requester, _) => (slot.qp.sends.complete_sends(cqe, output), &slot.qp.sends),
            (_, Some(receives)) => (receives.complete_receives(cqe, qp_num, output), &*receives),
            (_, None) => {
                output.0.extend(self.srqs[0].queue.complete_shared(cqe, qp_num));
                return true;
            }
        };
        if queue.finished > queue.before_arming {
            self.cqs[cq].arming.note_evidence();
        }
        is_used_up
    }
}
