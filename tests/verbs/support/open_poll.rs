//! An extended poll that stays open while a test does other things.
#![allow(unsafe_code)]

use super::*;

/// Dropping it ends the poll, on whichever thread has it.
pub struct OpenPoll(Cq);

impl OpenPoll {
    /// A completion must be waiting.
    pub fn start(cq: &Cq) -> Self {
        let raw = cq.raw_ex().unwrap();
        // SAFETY: the CQ is alive.
        assert_eq!(unsafe { (*raw).start_poll.unwrap()(raw, &mut Default::default()) }, 0);
        Self(cq.clone())
    }

    /// Another completion must be waiting.
    pub fn advance(&self) {
        let raw = self.0.raw_ex().unwrap();
        // SAFETY: the CQ is alive, and the poll was started.
        assert_eq!(unsafe { (*raw).next_poll.unwrap()(raw) }, 0);
    }

    /// Of the completion that the poll is at.
    pub fn id(&self) -> u64 {
        // SAFETY: the CQ is alive, and the open poll keeps others from writing the field.
        unsafe { (*self.0.raw_ex().unwrap()).wr_id }
    }
}

impl Drop for OpenPoll {
    fn drop(&mut self) {
        let raw = self.0.raw_ex().unwrap();
        // SAFETY: the CQ is alive, and the poll was started.
        unsafe { (*raw).end_poll.unwrap()(raw) }
    }
}
