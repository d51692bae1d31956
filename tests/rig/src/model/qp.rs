//! What a QP must accept, and what it must then show the NIC.

use arbitrary::Arbitrary;
use rdma_core_sys::verbs::*;

use super::queue::Signal;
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

/// From `ibv_wr_start` on. A request may be checked at any time from when the next one starts.
#[derive(Default)]
struct Batch {
    requests: Vec<Send>,
    /// The first refusal, if each request is checked as early as it can be.
    errno: Option<i32>,
    is_lost_to_reset: bool,
    /// The program had polled every earlier send when the second request started.
    started_idle: bool,
}

pub struct ModelQp {
    pub real: Qp,
    pub spec: QpSpec,
    settings: Settings,
    xrc: bool,
    loopback: bool,
    pub state: ibv_qp_state,
    previous_size: u8,
    batch: Option<Batch>,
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
            batch: None,
        }
    }

    pub fn set_loopback(&mut self, loopback: bool) {
        self.loopback = loopback;
        self.real.pair().set_loopback(loopback).unwrap();
    }

    /// The kernel's table of transitions.
    pub fn can_enter(&self, state: ibv_qp_state) -> bool {
        match (self.state, state) {
            (_, IBV_QPS_RESET) | (IBV_QPS_RESET | IBV_QPS_INIT, IBV_QPS_INIT) => true,
            (from, IBV_QPS_ERR) => from != IBV_QPS_RESET,
            (IBV_QPS_INIT, IBV_QPS_RTR) | (IBV_QPS_RTR, IBV_QPS_RTS) => true,
            (from, to) => [from, to].iter().all(|state| [IBV_QPS_RTS, IBV_QPS_SQD].contains(state)),
        }
    }

    pub fn enter(&mut self, state: ibv_qp_state) {
        let before = self.state;
        if self.can_enter(state) {
            self.real.enter(state);
            self.state = state;
        }
        if self.state == IBV_QPS_RESET && before != IBV_QPS_RESET {
            self.restart();
        }
        self.check_send_doorbell(false);
        let gets_responder = before == IBV_QPS_INIT && self.state > IBV_QPS_INIT;
        self.check_receive_doorbell(gets_responder);
    }

    fn restart(&mut self) {
        self.sends = Queue::new(self.real.send_ring);
        self.receives = self.real.receive.map(|(ring, _)| Queue::new(ring));
        self.previous_size = 0;
        if let Some(batch) = self.batch.as_mut().filter(|batch| !batch.requests.is_empty()) {
            batch.errno.get_or_insert(libc::EINVAL);
            batch.is_lost_to_reset = true;
        }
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

    fn room(&self) -> usize {
        usize::from(self.spec.depth) - self.sends.waiting()
    }

    pub fn post_send(&mut self, requests: &[Send], interface: Interface, welcomes_signals: bool) {
        if interface != Interface::PostSend {
            requests.iter().for_each(|request| self.add_to_batch(request));
            return self.end_batch(interface == Interface::AbortedBatch, welcomes_signals);
        }
        let is_valid = |request: &Send| self.is_valid(request, interface);
        let expected = first_refusal(requests, self.room(), is_valid);
        assert_eq!(self.real.post_send(requests), expected);
        let list = (requests.len() != 1).then_some(true);
        self.check_posted(accepted(requests, expected), list, welcomes_signals);
    }

    pub fn has_open_batch(&self) -> bool {
        self.batch.is_some()
    }

    pub fn start_batch(&mut self) {
        if self.batch.is_none() {
            self.real.start_batch();
            self.batch = Some(Batch::default());
        }
    }

    pub fn add_to_batch(&mut self, request: &Send) {
        self.start_batch();
        if !matches!(request.opcode, Opcode::Unknown(_)) {
            self.check_latest();
            self.real.add_to_batch(request);
            let batch = self.batch.as_mut().unwrap();
            batch.started_idle |= batch.requests.len() == 1 && self.sends.waiting() == 0;
            batch.requests.push(request.clone());
        }
    }

    fn check_latest(&mut self) {
        let Batch { requests, errno, .. } = self.batch.as_ref().unwrap();
        let Some((latest, earlier)) = requests.split_last().filter(|_| errno.is_none()) else {
            return;
        };
        let is_valid = |request: &&Send| self.is_valid(request, Interface::Batch);
        let refusal = first_refusal(&[latest], self.room() - earlier.len(), is_valid);
        self.batch.as_mut().unwrap().errno = refusal.err().map(|(errno, _)| errno);
    }

    pub fn end_batch(&mut self, abort: bool, welcomes_signals: bool) {
        self.start_batch();
        self.check_latest();
        let Batch { requests, errno: early, is_lost_to_reset, started_idle } =
            self.batch.take().unwrap();
        let is_valid =
            |request: &Send| self.is_valid(request, Interface::Batch) && !is_lost_to_reset;
        let late = first_refusal(&requests, self.room(), is_valid).err().map(|(errno, _)| errno);
        let errno = self.real.end_batch(abort).err();
        let allowed = if abort { [None; 2] } else { [early, late] };
        assert!(allowed.contains(&errno), "the batch gave {errno:?}, and not one of {allowed:?}");
        let posted = if abort || errno.is_some() { &[] } else { &requests[..] };
        self.check_posted(posted, (requests.len() != 1).then_some(started_idle), welcomes_signals);
    }

    /// Holds the ring, the window and the doorbell to what has just been `posted`. For a `list`, that
    /// says whether an idle queue must give its head a burst.
    fn check_posted(&mut self, posted: &[Send], list: Option<bool>, welcomes_signals: bool) {
        let (sends, is_stock) = (&self.sends, self.settings.stock_doorbells);
        let may_look = list.is_none() && !is_stock;
        let may_burst = sends.is_polled_idle() || !is_stock && sends.may_be_idle();
        let must_burst =
            sends.waiting() == 0 && list != Some(false) || may_look && sends.is_plainly_idle();
        let may_add = may_look && welcomes_signals && !sends.has_cqe_on_its_way();

        let head = doorbell(self.spec.number, sends.posted().wrapping_add(1) as u16);
        let mut burst = None;
        for (index, request) in posted.iter().enumerate() {
            let (request, bytes, is_added) = self.fetch_send(request);
            if index == 0 {
                burst = self.burst_for(&request, bytes);
            }
            assert!(!is_added || may_add && burst.is_some(), "a signal was added");
        }
        let stored = self.real.window.take().map(|window| Burst::decode(&window));
        let burst = burst.filter(|_| must_burst || may_burst && stored.is_some());
        let rung = posted.len() > usize::from(burst.is_some());
        assert_eq!(stored, burst.map(|burst| (head, burst)));
        self.check_send_doorbell(rung);
    }

    /// Returns the request as the NIC has it, its WQE, and whether the provider added a signal.
    fn fetch_send(&mut self, request: &Send) -> (Send, Vec<u8>, bool) {
        let first = self.sends.ring.read(self.sends.offset, ELEMENT);
        let signal = match request.signalled || self.spec.signal_all {
            true => Signal::Program,
            false if SendWqe::is_signalled(&first) => Signal::Added { needs_slot: true },
            false => Signal::Nobody,
        };
        let request = &Send { signalled: signal != Signal::Nobody, ..request.clone() };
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
        let size = SendWqe::size(&first);
        let bytes = self.sends.fetch(size, signal, completion);
        assert_eq!(SendWqe::decode(&bytes), expected);
        self.previous_size = (size / ELEMENT) as u8;
        (request.clone(), bytes, matches!(signal, Signal::Added { .. }))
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
                wqe.imm_or_rkey = request.imm_or_rkey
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
        // The firmware may know a QP until it leaves RESET, so the record keeps its count till then.
        if self.state != IBV_QPS_RESET {
            assert_eq!(self.real.send_bell.record.all(), word, "the recovery record");
        }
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
            let bytes = queue.fetch(buffers.len() * ELEMENT, Signal::Program, completion);
            assert_eq!(decode_receive(&bytes), buffers);
        }
        let rung = !posted.is_empty();
        self.check_receive_doorbell(rung);
        let second = self.settings.iwarp && rung;
        assert_eq!(
            self.real.second_receive_bell.take(),
            second.then(|| doorbell(!self.spec.number, 2))
        );
    }

    fn check_receive_doorbell(&self, rung: bool) {
        if let (Some(queue), Some((_, bell))) = (&self.receives, self.real.receive) {
            let word = doorbell(!self.spec.number, queue.posted() as u16);
            assert!(
                bell.record.all() == word || self.state == IBV_QPS_RESET,
                "the recovery record"
            );
            assert_eq!(bell.register.take(), rung.then_some(word));
        }
    }
}
