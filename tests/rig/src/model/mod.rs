//! Each object beside a simple account of it. Every call checks the one against the other.

mod cq;
mod qp;
mod srq;

use std::collections::VecDeque;

pub use cq::ModelCq;
pub use qp::{Interface, ModelQp};
pub use srq::ModelSrq;

use crate::device::Memory;
use crate::verbs::{Completion, Refused};

/// Where a list stops: at the first request that is invalid or finds no room.
fn first_refusal<T>(
    requests: &[T],
    room: usize,
    is_valid: impl Fn(&T) -> bool,
) -> Result<(), Refused> {
    for (index, request) in requests.iter().enumerate() {
        if !is_valid(request) {
            return Err((libc::EINVAL, index));
        } else if index == room {
            return Err((libc::ENOMEM, index));
        }
    }
    Ok(())
}

fn accepted<T>(requests: &[T], outcome: Result<(), Refused>) -> &[T] {
    &requests[..outcome.map_or_else(|(_, index)| index, |()| requests.len())]
}

struct Outstanding {
    offset: usize,
    bytes: Vec<u8>,
    signalled: bool,
    completion: Completion,
}

/// The WQEs in a ring.
pub struct Queue {
    ring: Memory,
    /// Bytes posted.
    offset: usize,
    outstanding: VecDeque<Outstanding>,
    pub completed: u32,
}

impl Queue {
    fn new(ring: Memory) -> Self {
        Self { ring, offset: 0, outstanding: VecDeque::new(), completed: 0 }
    }

    pub fn waiting(&self) -> usize {
        self.outstanding.len()
    }

    fn posted(&self) -> u32 {
        self.completed + self.waiting() as u32
    }

    /// Takes the next `length` bytes of the ring as a WQE.
    fn fetch(&mut self, length: usize, signalled: bool, completion: Completion) -> Vec<u8> {
        let (offset, bytes) = (self.offset, self.ring.read(self.offset, length));
        self.offset += length;
        self.outstanding.push_back(Outstanding {
            offset,
            bytes: bytes.clone(),
            signalled,
            completion,
        });
        bytes
    }

    fn retire(&mut self) -> Option<Completion> {
        let oldest = self.outstanding.pop_front()?;
        let now = self.ring.read(oldest.offset, oldest.bytes.len());
        assert_eq!(now, oldest.bytes, "a WQE changed while the NIC could read it");
        self.completed += 1;
        Some(oldest.completion)
    }
}
