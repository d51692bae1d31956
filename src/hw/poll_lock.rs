//! A CQ's lock, for pollers and for *visitors*: posts and control verbs that want to read the CQ.
//!
//! A program that makes a CQ single-threaded promises only that its polls take turns, so they need
//! no atomic instruction. Nothing would keep a visitor out of such a poll. So the promise is used
//! only while the thread that created the CQ is alone with it, and the lock is an ordinary one for
//! good once another has come.

use super::cpu::atomic::AtomicUsize;
use super::cpu::atomic::Ordering::{AcqRel, Acquire, Release};
use super::cpu::{this_thread, unlikely};
use super::lock::{Guard, Lock, Users};

/// Every thread takes the lock atomically. The other states are the creator, plus one of these.
const SHARED: usize = 0;
/// It polls with plain stores.
const ALONE: usize = 0;
/// It has not polled yet.
const FRESH: usize = 1;
/// It may be in such a poll, and another thread has wanted to visit.
const ASKED: usize = 2;
const STAGE: usize = FRESH | ASKED;

pub struct PollLock<T> {
    state: AtomicUsize,
    lock: Lock<T>,
}

impl<T> PollLock<T> {
    pub fn new(value: T, pollers: Users) -> Self {
        let state = if pollers.is_promised() { this_thread() + FRESH } else { SHARED };
        Self { state: AtomicUsize::new(state), lock: Lock::new(value, Users::any_thread()) }
    }

    /// `None` if this thread has an extended poll open.
    #[inline(always)]
    pub fn lock_to_poll(&self) -> Option<Guard<'_, T>> {
        self.try_lock_to_poll().or_else(|| self.wait_to_poll())
    }

    /// The same, if it needs no wait and no change of state.
    #[inline(always)]
    pub fn try_lock_to_poll(&self) -> Option<Guard<'_, T>> {
        match self.state.load(Acquire) {
            SHARED => self.lock.try_lock(),
            // SAFETY: no other thread visits in this state, and one that polls comes before or after.
            alone if alone == this_thread() + ALONE => unsafe { self.lock.try_lock_alone() },
            _ => {
                unlikely();
                None
            }
        }
    }

    #[cold]
    fn wait_to_poll(&self) -> Option<Guard<'_, T>> {
        // Polls take turns, so none is under way with plain stores.
        let next = |state| match state == this_thread() + FRESH || state == this_thread() + ALONE {
            true => Some(this_thread() + ALONE),
            false => (state != SHARED).then_some(SHARED),
        };
        let _ = self.state.fetch_update(Release, Acquire, next);
        self.lock.lock_unless_mine()
    }

    /// Never waits.
    #[inline(always)]
    pub fn try_visit(&self) -> Option<Guard<'_, T>> {
        if self.may_visit() { self.lock.try_lock() } else { None }
    }

    /// Waits for a verb that is under way, but not for the program.
    pub fn visit(&self) -> Option<Guard<'_, T>> {
        if self.may_visit() { self.lock.lock_unless_parked() } else { None }
    }

    #[inline(always)]
    fn may_visit(&self) -> bool {
        let state = self.state.load(Acquire);
        state == SHARED || state & !STAGE == this_thread() || self.ask_to_share()
    }

    /// If the creator has polled, the lock is shared only from its next poll on.
    #[cold]
    fn ask_to_share(&self) -> bool {
        let next = |state: usize| match state & STAGE {
            FRESH => Some(SHARED),
            ALONE if state != SHARED => Some(state + ASKED),
            _ => None,
        };
        let (Ok(before) | Err(before)) = self.state.fetch_update(AcqRel, Acquire, next);
        before == SHARED || before & STAGE == FRESH
    }

    /// The lock that an extended poll parks.
    ///
    /// # Safety
    /// The caller must not take it, which would pass a lone poller by.
    #[inline(always)]
    pub unsafe fn parking(&self) -> &Lock<T> {
        &self.lock
    }
}
