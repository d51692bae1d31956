//! What an SRQ must show the NIC.

use super::queue::Signal;
use super::{Queue, accepted, first_refusal};
use crate::device::{Cq, Settings, Srq};
use crate::request::Receive;
use crate::verbs::Completion;
use crate::wire::{ELEMENT, decode_shared_receive};

pub struct ModelSrq {
    pub real: Srq,
    pub queue: Queue,
}

impl ModelSrq {
    /// At their largest, this many WQEs all but fill a 4 KiB page.
    const DEPTH: usize = 51;

    pub fn new(settings: Settings, xrc: Option<(&Cq, u16)>) -> Self {
        let real = Srq::new(settings, Self::DEPTH as u16, xrc);
        Self { queue: Queue::new(real.ring), real }
    }

    /// The provider's count shows in where it says that the SRQ is full.
    pub fn finish(self) {
        let room = Self::DEPTH - self.queue.waiting();
        assert_eq!(self.real.post(&vec![Receive::default(); room + 1]), Err((libc::ENOMEM, room)));
    }

    pub fn post(&mut self, requests: &[Receive]) {
        let room = Self::DEPTH - self.queue.waiting();
        let expected = first_refusal(requests, room, |request| request.buffers.len() <= 4);
        assert_eq!(self.real.post(requests), expected);
        for request in accepted(requests, expected) {
            let length = (1 + request.buffers.len()) * ELEMENT;
            let bytes = self.queue.fetch(length, Signal::Program, Completion::default());
            assert_eq!(decode_shared_receive(&bytes), (request.id, request.buffers.clone()));
        }
        let producers = [(self.queue.offset / ELEMENT) as u32, self.queue.posted()];
        assert_eq!(self.real.producers.all(), producers.map(u32::to_le_bytes).concat());
    }
}
