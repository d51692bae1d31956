//! A CQ's lock, for pollers and for *visitors*: posts and control verbs that want to read the CQ.
//!
//! A program that makes a CQ single-threaded promises only that its polls take turns, so they need
//! no atomic instruction. Nothing keeps a visitor from coming in the middle of one. So the thread
//! that polled last is remembered, and only it may visit. A different poller takes its place under
//! a second lock, which visitors hold throughout.

use super::cpu::atomic::AtomicUsize;
use super::cpu::atomic::Ordering::Relaxed;
use super::cpu::{this_thread, unlikely};
use super::lock::{Guard, Held, Lock, LockWord, Users};

const NOBODY: usize = 0;

pub struct PollLock<T> {
    is_single_threaded: bool,
    last_poller: AtomicUsize,
    visit: LockWord,
    polls: Lock<T>,
}

impl<T> PollLock<T> {
    pub fn new(value: T, pollers: Users) -> Self {
        Self {
            is_single_threaded: pollers.is_promised(),
            last_poller: AtomicUsize::new(NOBODY),
            visit: LockWord::new(Users::any_thread()),
            polls: Lock::new(value, pollers),
        }
    }

    /// `None` if this thread has an extended poll open.
    #[inline(always)]
    pub fn lock_to_poll(&self) -> Option<Guard<'_, T>> {
        // The program orders its polls, so a poller reads what the last one wrote here.
        if self.is_single_threaded && self.last_poller.load(Relaxed) != this_thread() {
            unlikely();
            let _no_visitor = self.visit.take();
            self.last_poller.store(this_thread(), Relaxed);
        }
        self.polls.lock_unless_mine()
    }

    /// The same, if it needs no wait and no change of poller.
    #[inline(always)]
    pub fn try_lock_to_poll(&self) -> Option<Guard<'_, T>> {
        if self.is_single_threaded && self.last_poller.load(Relaxed) != this_thread() {
            unlikely();
            return None;
        }
        self.polls.try_lock()
    }

    /// Never waits.
    #[inline(always)]
    pub fn try_visit(&self) -> Option<Guard<'_, T>> {
        match self.is_single_threaded {
            true => self.visit_between_polls(|| self.visit.try_take()),
            false => self.polls.try_lock(),
        }
    }

    /// Waits for a verb that is under way, but not for the program.
    pub fn visit(&self) -> Option<Guard<'_, T>> {
        match self.is_single_threaded {
            true => self.visit_between_polls(|| Some(self.visit.take())),
            false => self.polls.lock_unless_parked(),
        }
    }

    #[inline(always)]
    fn visit_between_polls<'a>(
        &'a self,
        take: impl FnOnce() -> Option<Held<'a>>,
    ) -> Option<Guard<'a, T>> {
        let may_visit = || [NOBODY, this_thread()].contains(&self.last_poller.load(Relaxed));
        let held = may_visit().then(take)??;
        // SAFETY: no other thread has polled since this one, and none can start before it has
        // `visit`, which also keeps out other visitors. This thread has no poll open.
        (may_visit() && self.polls.word.is_free()).then(|| unsafe { self.polls.guard(held) })
    }

    /// The lock that an extended poll parks.
    ///
    /// # Safety
    /// The caller must not take it, which would pass visitors by.
    #[inline(always)]
    pub unsafe fn parking(&self) -> &Lock<T> {
        &self.polls
    }
}
