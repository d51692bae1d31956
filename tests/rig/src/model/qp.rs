//! What a QP must accept, and what it must then show the NIC.

use arbitrary::Arbitrary;
use rdma_core_sys::verbs::*;

use super::{Queue, accepted, first_refusal};
use crate::device::{Cq, LDPM_LIMIT, Qp, QpSpec, Receiver, Settings};
use crate::request::{Buffer, Opcode, Receive, Send};
use crate::verbs::Completion;
use crate::wire::{Burst, ELEMENT, SendWqe, decode_receive, doorbell};

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    PostSend,
    Batch,
    AbortedBatch,
}

pub struct ModelQp {
    pub real: Qp,
    pub spec: QpSpec,
    settings: Settings,
    xrc: bool,
    loopback: bool,
    state: ibv_qp_state,
    previous_size: u8,
    pub sends: Queue,
    pub receives: Option<Queue>,
}

impl ModelQp {
    pub fn new(settings: Settings, spec: QpSpec, send_cq: &Cq, receiver: Receiver) -> Self {
        let real = Qp::new(settings, spec, send_cq, receiver);
        Self {
            sends: Queue::new(real.send_ring),
            receives: real.receive.map(|(ring, _)| Queue::new(ring)),
            real,
            spec,
            settings,
            xrc: matches!(receiver, Receiver::None),
            loopback: false,
            state: IBV_QPS_RTS,
            previous_size: 0,
        }
    }

    pub fn set_loopback(&mut self, loopback: bool) {
        self.loopback = loopback;
        self.real.pair().send.set_loopback(loopback);
    }

    pub fn enter(&mut self, state: ibv_qp_state) {
        self.state = state;
        self.real.pair().enter(state);
        if state == IBV_QPS_RESET {
            self.sends = Queue::new(self.real.send_ring);
            self.receives = self.real.receive.map(|(ring, _)| Queue::new(ring));
            self.previous_size = 0;
        }
        self.check_send_doorbell(false);
        self.check_receive_doorbell(state == IBV_QPS_RTR);
    }

    fn is_valid(&self, request: &Send, interface: Interface) -> bool {
        let limit =
            if request.is_inline() { self.settings.max_inline().into() } else { (1 << 31) - 1 };
        let any_count = request.is_inline() && interface != Interface::PostSend;
        let count = request.buffers.len();
        [IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR].contains(&self.state)
            && !matches!(request.opcode, Opcode::Unknown(_))
            && !(request.opcode.has_immediate() && self.settings.iwarp)
            && if request.opcode.is_atomic() { count == 1 } else { count <= 4 || any_count }
            && request.length() <= limit
    }

    pub fn post_send(&mut self, requests: &[Send], interface: Interface) {
        let mut requests = requests.to_vec();
        if interface != Interface::PostSend {
            requests.retain(|request| !matches!(request.opcode, Opcode::Unknown(_)));
        }
        let room = usize::from(self.spec.depth) - self.sends.waiting();
        let expected = first_refusal(&requests, room, |request| self.is_valid(request, interface));
        let posted = match interface {
            Interface::PostSend => {
                assert_eq!(self.real.post_send(&requests), expected);
                accepted(&requests, expected)
            }
            Interface::Batch => {
                assert_eq!(self.real.post_batch(&requests, false), expected.map_err(|bad| bad.0));
                if expected.is_ok() { &requests[..] } else { &[] }
            }
            Interface::AbortedBatch => {
                self.real.post_batch(&requests, true).map(|()| &[][..]).unwrap()
            }
        };

        let may_burst =
            self.sends.waiting() == 0 && (requests.len() == 1 || self.settings.stock_doorbells);
        let head = doorbell(self.spec.number, self.sends.posted().wrapping_add(1) as u16);
        let mut burst = None;
        for (index, request) in posted.iter().enumerate() {
            let bytes = self.fetch_send(request);
            if index == 0 && may_burst {
                burst = self.burst_for(request, bytes);
            }
        }
        let rung = posted.len() > usize::from(burst.is_some());
        let stored = self.real.window.take().map(|window| Burst::decode(&window));
        assert_eq!(stored, burst.map(|burst| (head, burst)));
        self.check_send_doorbell(rung);
    }

    fn fetch_send(&mut self, request: &Send) -> Vec<u8> {
        let expected = self.wqe_for(request);
        let completion = Completion {
            id: request.id,
            opcode: match request.opcode {
                Opcode::Write | Opcode::WriteWithImm => IBV_WC_RDMA_WRITE,
                Opcode::Read => IBV_WC_RDMA_READ,
                Opcode::CompareSwap => IBV_WC_COMP_SWAP,
                Opcode::FetchAdd => IBV_WC_FETCH_ADD,
                _ => IBV_WC_SEND,
            },
            length: expected.length,
            qp_num: self.spec.number.into(),
            ..Completion::default()
        };
        let size = SendWqe::size(&self.sends.ring.read(self.sends.offset, ELEMENT));
        let bytes = self.sends.fetch(size, expected.signalled, completion);
        assert_eq!(SendWqe::decode(&bytes), expected);
        self.previous_size = (size / ELEMENT) as u8;
        bytes
    }

    fn wqe_for(&self, request: &Send) -> SendWqe {
        let opcode = request.opcode;
        let mut wqe = SendWqe {
            opcode,
            signalled: request.signalled || self.spec.signal_all,
            fence: request.fence,
            solicited: request.solicited,
            length: if opcode.is_atomic() { 8 } else { request.length() as u32 },
            remote_srq: if self.xrc { request.remote_srq } else { 0 },
            previous_size: self.previous_size,
            ..SendWqe::default()
        };
        if !opcode.is_send() {
            (wqe.remote_address, wqe.remote_key) = (request.remote_address, request.remote_key);
        }
        match opcode {
            Opcode::SendWithImm | Opcode::SendWithInv | Opcode::WriteWithImm => {
                wqe.tag = request.tag
            }
            Opcode::CompareSwap => {
                (wqe.compare, wqe.swap_or_add) = (request.compare_or_add, request.swap)
            }
            Opcode::FetchAdd => wqe.swap_or_add = request.compare_or_add,
            _ => {}
        }
        if request.is_inline() {
            wqe.data = request.buffers.iter().flat_map(Buffer::bytes).collect();
        } else {
            wqe.sges = request.buffers.clone();
        }
        wqe
    }

    fn burst_for(&self, request: &Send, wqe: Vec<u8>) -> Option<Burst> {
        if !request.is_inline() {
            let allowed = !self.settings.no_ldpm && request.length() <= LDPM_LIMIT.into();
            return allowed.then_some(Burst::Legacy(wqe));
        }
        let packet = SendWqe { fence: false, previous_size: 0, ..self.wqe_for(request) };
        let ack = self.settings.always_ack || packet.signalled;
        let allowed = self.settings.has_edpm() && !self.xrc && !self.loopback;
        allowed.then_some(Burst::Enhanced { packet, ack })
    }

    fn check_send_doorbell(&self, rung: bool) {
        let word = doorbell(self.spec.number, self.sends.posted() as u16);
        assert_eq!(self.real.send_bell.record.all(), word, "the recovery record");
        assert_eq!(self.real.send_bell.register.take(), rung.then_some(word));
    }

    pub fn post_recv(&mut self, requests: &[Receive]) {
        let Some(queue) = &mut self.receives else {
            if !requests.is_empty() {
                assert_eq!(self.real.post_recv(requests), Err((libc::EINVAL, 0)));
            }
            return;
        };
        let room = usize::from(self.spec.depth) - queue.waiting();
        let is_valid =
            |request: &Receive| self.state != IBV_QPS_RESET && request.buffers.len() <= 4;
        let expected = first_refusal(requests, room, is_valid);
        assert_eq!(self.real.post_recv(requests), expected);
        let posted = accepted(requests, expected);
        for request in posted {
            // A key that does not fit must stay a bad key.
            let narrowed = |buffer: &Buffer| Buffer { key: buffer.key.min(0x3ff_ffff), ..*buffer };
            let mut buffers: Vec<_> = request.buffers.iter().map(narrowed).collect();
            buffers.resize(buffers.len().max(1), Buffer::default());
            let completion = Completion { id: request.id, ..Completion::default() };
            let bytes = queue.fetch(buffers.len() * ELEMENT, true, completion);
            assert_eq!(decode_receive(&bytes), buffers);
        }
        self.check_receive_doorbell(!posted.is_empty());
        let second = self.settings.iwarp && !posted.is_empty();
        assert_eq!(
            self.real.second_receive_bell.take(),
            second.then(|| doorbell(!self.spec.number, 2))
        );
    }

    fn check_receive_doorbell(&self, rung: bool) {
        if let (Some(queue), Some((_, bell))) = (&self.receives, self.real.receive) {
            let word = doorbell(!self.spec.number, queue.posted() as u16);
            assert_eq!(bell.record.all(), word, "the recovery record");
            assert_eq!(bell.register.take(), rung.then_some(word));
        }
    }
}
