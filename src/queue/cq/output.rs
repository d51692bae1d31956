//! Where a poll puts its completions.

use rdma_core_sys::verbs::ibv_wc;

use crate::counts::tally::Tally;

pub trait Output {
    fn is_full(&self) -> bool;
    /// False if there is no room.
    fn push(&mut self, completion: ibv_wc) -> bool;
    /// Forgets the last few.
    fn take_back(&mut self, completions: u32);
}

/// Room for one completion, which `put` is given.
pub struct Single<Put> {
    put: Put,
    is_full: bool,
}

impl<Put: FnMut(ibv_wc)> Single<Put> {
    #[inline(always)]
    pub fn new(put: Put) -> Self {
        Self { put, is_full: false }
    }
}

impl<Put: FnMut(ibv_wc)> Output for Single<Put> {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.is_full
    }

    #[inline(always)]
    fn push(&mut self, completion: ibv_wc) -> bool {
        let has_room = !std::mem::replace(&mut self.is_full, true);
        has_room.then(|| (self.put)(completion)).is_some()
    }

    #[inline(always)]
    fn take_back(&mut self, completions: u32) {
        self.is_full &= completions == 0;
    }
}

/// For passing over CQEs that complete nothing.
pub struct NoRoom;

impl Output for NoRoom {
    fn is_full(&self) -> bool {
        true
    }

    fn push(&mut self, _: ibv_wc) -> bool {
        false
    }

    fn take_back(&mut self, _: u32) {}
}

/// Counts the errors on their way to an output.
pub struct Counted<'a>(pub &'a mut dyn Output, pub &'a mut Option<Tally>);

impl Output for Counted<'_> {
    fn is_full(&self) -> bool {
        self.0.is_full()
    }

    fn push(&mut self, completion: ibv_wc) -> bool {
        let is_taken = self.0.push(completion);
        if let Some(tally) = self.1.as_mut().filter(|_| is_taken) {
            tally.add_error(completion.status);
        }
        is_taken
    }

    fn take_back(&mut self, completions: u32) {
        self.0.take_back(completions);
    }
}
