//! The lock. It owns what it guards, and there are three ways in.
//!
//! | Way in | Who uses it | It waits for |
//! |---|---|---|
//! | [`lock`](Lock::lock) | One call, such as a post or a poll | Any holder |
//! | [`keep_open`](Guard::keep_open), then [`resume`](Lock::resume) | A batch or an extended poll, which keeps other calls out between its own | A seizer |
//! | [`seize`](Lock::seize) | A control verb | A call that is under way, but never an open batch or poll, which the program might never end |
//!
//! A call marks the lock busy, and then checks that it is not seized. A seizer marks it seized, and
//! then checks that it is not busy. Each needs a fence between its store and its load. Without one,
//! both CPUs could load the old value while their stores were still on their way, and both would go
//! in. A compare-and-swap is such a fence. Where a call makes its mark with a plain store, the
//! seizer pays for both fences: see [`membarrier`].
//!
//! Each mark names its thread, which serves two ends. A signal handler that finds its own thread's
//! interrupted call in the lock gets [`Stuck`], where waiting would be for ever. And only the thread
//! that made the last call may use a plain store, so that thread can seize the lock cheaply.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;

use super::cpu::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::cpu::atomic::{AtomicUsize, fence};
use super::cpu::{this_thread, unlikely};
use super::error::{Error, Refusal};
use super::membarrier::{self, heavy_fence, light_fence};
use super::thread::ThreadClock;
use super::wait::Wait;

/// A byte that is not 0 while no two calls can contend for a lock.
pub type Flag = std::sync::atomic::AtomicU8;

static PROCESS_HAS_ONE_THREAD: OnceLock<&Flag> = OnceLock::new();
static PROMISED: Flag = Flag::new(1);

/// Who may take a lock for a call. While that is one thread, it needs no atomic instruction.
#[derive(Clone, Copy)]
pub struct LockMode {
    is_uncontended: &'static Flag,
    has_membarrier: bool,
}

impl LockMode {
    /// # Safety
    /// `flag` is 0 from before the process has a second thread, as glibc's `__libc_single_threaded`.
    pub unsafe fn follow(flag: &'static Flag) {
        PROCESS_HAS_ONE_THREAD.get_or_init(|| flag);
    }

    pub fn any_thread() -> Self {
        static UNKNOWN: Flag = Flag::new(0);
        let is_uncontended = PROCESS_HAS_ONE_THREAD.get().copied().unwrap_or(&UNKNOWN);
        Self { is_uncontended, has_membarrier: false }
    }

    /// # Safety
    /// Calls on a [`Lock`] that is made with this take turns. Seizers may come at any time.
    pub unsafe fn one_thread_at_a_time() -> Self {
        match membarrier::is_offered() {
            true => Self { is_uncontended: &PROMISED, has_membarrier: true },
            false => Self::any_thread(),
        }
    }

    /// The same, for a lock that is expected to be kept open. It is then resumed by a plain store.
    pub fn extended(self) -> Self {
        Self { has_membarrier: self.has_membarrier || membarrier::is_offered(), ..self }
    }
}

/// How long to wait for another thread's call, which never ends if that thread was cancelled in it.
///
/// A wait is a count of naps. So it is shorter for a real-time thread, and longer on a busy machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// For a verb that the stock provider would keep waiting too.
    Endless,
    /// About ten seconds, or one if that thread has ended. For a verb that the stock provider would
    /// not keep waiting, but whose result is wrong without the lock. Even a live thread may never go
    /// on, if a signal handler has interrupted it in order to exit.
    Long,
    /// About a second, for a verb that can do without the lock.
    Limited,
}

const NAPS_OF_LIMITED_PATIENCE: u32 = 16_384;
const NAPS_OF_LONG_PATIENCE: u32 = 10 * NAPS_OF_LIMITED_PATIENCE;
/// A call stands back this long for a waiter that has queued. Any longer, and a waiter that was
/// preempted would hold up everyone.
const NAPS_TO_STAND_BACK: u32 = 3;

/// The lock is held by a call that this thread has interrupted, or that has outlasted our patience.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stuck;

impl From<Stuck> for Refusal {
    fn from(_: Stuck) -> Self {
        Self::Stuck
    }
}

impl From<Stuck> for Error {
    fn from(_: Stuck) -> Self {
        Refusal::Stuck.into()
    }
}

// Both words of a lock are a thread's address, with flags in its low bits.
const THREAD: usize = !15;
/// In `caller`: a call is under way.
const BUSY: usize = 1;
/// In `caller`: a batch or an extended poll is between two of its calls.
const OPEN: usize = 2;
/// In `seizer`: a waiter has started to nap, and is to have the lock next.
const QUEUED: usize = 1;
/// In either: a waiter has given up on this holder, so later ones need not wait as long.
const OVERDUE: usize = 4;
/// In either: even a waiter with [`Patience::Long`] has given up on this holder.
const ABANDONED: usize = 8;

#[repr(C)]
pub struct Lock<T> {
    /// The thread that makes a call, or that made the last one.
    caller: AtomicUsize,
    /// The thread that has seized the lock, if any. A call need only see that this word is 0.
    seizer: AtomicUsize,
    is_uncontended: &'static Flag,
    has_membarrier: bool,
    /// The [`ThreadClock`] of `caller`. A thread that has the address of one that has ended may find
    /// no need to set this, and is then taken to have ended too.
    caller_clock: AtomicI32,
    value: UnsafeCell<T>,
    /// Written at each use of the value, so that loom reports a race between holders.
    #[cfg(loom)]
    uses: loom::cell::Cell<()>,
}

// SAFETY: the value is reached only by the holder, and holders follow each other.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T, mode: LockMode) -> Self {
        Self {
            caller: AtomicUsize::new(0),
            seizer: AtomicUsize::new(0),
            is_uncontended: mode.is_uncontended,
            has_membarrier: mode.has_membarrier,
            caller_clock: AtomicI32::new(libc::CLOCK_THREAD_CPUTIME_ID),
            value: UnsafeCell::new(value),
            #[cfg(loom)]
            uses: loom::cell::Cell::new(()),
        }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    /// Takes the lock for one call, if this thread made the last one too and nobody is in the way.
    ///
    /// It calls nothing. So a verb that leaves [`lock`](Self::lock) to another function need save no
    /// registers for it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let is_plain = self.is_uncontended.load(Relaxed) != 0;
        self.try_mark_busy(this_thread(), is_plain, usize::MAX).then(|| self.guard())
    }

    /// Takes the lock for one call.
    #[inline(always)]
    pub fn lock(&self, patience: Patience) -> Result<Guard<'_, T>, Stuck> {
        match self.try_lock() {
            Some(guard) => Ok(guard),
            None => self.wait_to_enter(patience, IfOpen::Wait).map(|_| self.guard()),
        }
    }

    /// Runs `work` under the lock. It seizes a lock that stays open, as it could be this very thread
    /// that has it open.
    pub fn lock_or_seize<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, Stuck> {
        let (mut locked, mut seized);
        Ok(work(match self.wait_to_enter(Patience::Long, IfOpen::Seize)? {
            Entered::Locked => (locked = self.guard::<FREE>(), &mut *locked).1,
            Entered::Seized => (seized = self.guard::<UNSEIZED>(), &mut *seized).1,
        }))
    }

    /// Marks the lock busy if `caller` is as `expected`, unless `seizer` has one of the `obstacles`.
    #[inline(always)]
    fn try_mark_busy(&self, expected: usize, is_plain: bool, obstacles: usize) -> bool {
        let busy = this_thread() | BUSY;
        let is_marked = match is_plain {
            true => {
                self.caller.load(Acquire) == expected && (self.caller.store(busy, Relaxed), true).1
            }
            false => self.caller.compare_exchange(expected, busy, SeqCst, Relaxed).is_ok(),
        };
        if !is_marked {
            unlikely();
            return false;
        }
        light_fence();
        if self.seizer.load(SeqCst) & obstacles != 0 {
            unlikely();
            self.caller.store(this_thread() | expected & OPEN, Release);
            return false;
        }
        true
    }

    /// The same, where `caller` may name another thread.
    fn try_take_over(&self, caller: usize) -> bool {
        let clock = ThreadClock::of_this_thread();
        self.try_mark_busy(caller, false, THREAD)
            && (self.caller_clock.store(clock.0, Relaxed), true).1
    }

    #[cold]
    #[inline(never)]
    fn wait_to_enter(&self, patience: Patience, if_open: IfOpen) -> Result<Entered, Stuck> {
        let (mut waiter, mut has_queued) = (Waiter::new(patience), false);
        loop {
            let (caller, seizer) = (self.caller.load(Relaxed), self.seizer.load(Relaxed));
            if caller & (BUSY | OPEN) == 0 && seizer & THREAD == 0 {
                let may_pass = has_queued || waiter.wait.naps() >= NAPS_TO_STAND_BACK;
                if (may_pass || seizer == 0) && self.try_take_over(caller) {
                    if may_pass {
                        self.seizer.fetch_and(!QUEUED, Relaxed);
                    }
                    return Ok(Entered::Locked);
                }
            } else if caller & OPEN != 0
                && if_open == IfOpen::Seize
                && (waiter.wait.has_spun() || !self.needs_heavy_fence(caller))
            {
                return self.wait_to_seize(patience).map(|()| Entered::Seized);
            } else if waiter.wait.has_spun() {
                // A holder that locks again at once would leave no gap for a napper to find.
                self.seizer.fetch_or(QUEUED, Relaxed);
                has_queued = true;
            }
            waiter.once(self)?;
        }
    }

    /// Enters an open lock for one call. `None` if it is not open, or is stuck.
    ///
    /// # Safety
    /// If the lock is open, it was opened for the caller. That need not have been on this thread.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Option<Resumed<'_, T>> {
        let is_in = self.try_mark_busy(this_thread() | OPEN, self.has_membarrier, THREAD);
        (is_in || self.wait_to_resume()).then(|| self.guard())
    }

    #[cold]
    #[inline(never)]
    fn wait_to_resume(&self) -> bool {
        let mut waiter = Waiter::new(Patience::Endless);
        loop {
            let (caller, seizer) = (self.caller.load(Relaxed), self.seizer.load(Relaxed));
            if caller & OPEN != 0 && seizer & THREAD == 0 && self.try_take_over(caller) {
                return true;
            }
            if caller & OPEN == 0 || waiter.once(self).is_err() {
                return false;
            }
        }
    }

    /// Frees an open lock. That needs no hold on the value, and so no wait.
    ///
    /// # Safety
    /// As for [`resume`](Self::resume).
    #[inline(always)]
    pub unsafe fn close(&self) {
        let caller = self.caller.load(Relaxed);
        if caller & OPEN != 0 {
            self.caller.store(caller & THREAD, Release);
        }
    }

    /// Takes the value from under an open lock, or from calls that use plain stores. Those calls
    /// wait until the result is dropped, so the work must be brief.
    pub fn seize(&self, patience: Patience) -> Result<Seized<'_, T>, Stuck> {
        self.wait_to_seize(patience).map(|()| self.guard())
    }

    fn wait_to_seize(&self, patience: Patience) -> Result<(), Stuck> {
        if self.needs_heavy_fence(self.caller.load(Relaxed)) {
            membarrier::prepare();
        }
        let mut waiter = Waiter::new(patience);
        let take = |seizer| (seizer & THREAD == 0).then(this_thread);
        while self.seizer.fetch_update(SeqCst, Relaxed, take).is_err() {
            waiter.once(self)?;
        }
        loop {
            let is_heavy = self.needs_heavy_fence(self.caller.load(Relaxed));
            if is_heavy {
                heavy_fence()
            } else {
                fence(SeqCst)
            }
            let mut caller = self.caller.load(Acquire);
            while caller & BUSY != 0 {
                let outcome = waiter.once_for_caller(self, caller);
                outcome.inspect_err(|_| self.unseize())?;
                caller = self.caller.load(Acquire);
            }
            if is_heavy || !self.needs_heavy_fence(caller) {
                return Ok(());
            }
        }
    }

    /// A waiter that has queued does so again after its nap.
    fn unseize(&self) {
        self.seizer.swap(0, Release);
    }

    /// Whether another thread may have begun a call with a plain store that we do not see yet.
    fn needs_heavy_fence(&self, caller: usize) -> bool {
        let is_promised = std::ptr::eq(self.is_uncontended, &PROMISED);
        self.has_membarrier
            && (is_promised || caller & OPEN != 0)
            && ![0, this_thread()].contains(&(caller & THREAD))
    }

    #[inline(always)]
    fn guard<const LEAVES: usize>(&self) -> Guard<'_, T, LEAVES> {
        Guard { lock: self, value: PhantomData }
    }

    #[inline(always)]
    fn value(&self) -> *mut T {
        #[cfg(loom)]
        self.uses.set(());
        self.value.get()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IfOpen {
    Wait,
    Seize,
}

struct Waiter {
    wait: Wait,
    patience: Patience,
    /// The naps so far, when the lock was last seen with nobody inside it.
    naps_when_empty: u32,
}

impl Waiter {
    fn new(patience: Patience) -> Self {
        Self { wait: Wait::default(), patience, naps_when_empty: 0 }
    }

    /// Waits a moment for whoever is in the way.
    fn once<T>(&mut self, lock: &Lock<T>) -> Result<(), Stuck> {
        let (caller, seizer) = (lock.caller.load(Relaxed), lock.seizer.load(Relaxed));
        if seizer & THREAD == this_thread() {
            Err(Stuck)
        } else if caller & BUSY != 0 {
            self.once_for_caller(lock, caller)
        } else if seizer & THREAD != 0 {
            self.once_for(&lock.seizer, seizer, || false)
        } else {
            self.naps_when_empty = self.wait.naps();
            self.wait.once();
            Ok(())
        }
    }

    fn once_for_caller<T>(&mut self, lock: &Lock<T>, caller: usize) -> Result<(), Stuck> {
        let has_ended = || ThreadClock(lock.caller_clock.load(Relaxed)).has_ended();
        self.once_for(&lock.caller, caller, has_ended)
    }

    /// Waits a moment for the `holder` that was seen in `word`.
    fn once_for(
        &mut self,
        word: &AtomicUsize,
        holder: usize,
        has_ended: impl FnOnce() -> bool,
    ) -> Result<(), Stuck> {
        if holder & THREAD == this_thread() {
            return Err(Stuck);
        }
        let naps = self.wait.naps() - self.naps_when_empty;
        let is_overdue = naps >= NAPS_OF_LIMITED_PATIENCE || holder & OVERDUE != 0;
        // Even an abandoned holder gets one nap, or a real-time poller could keep it from its CPU.
        let most_naps = if holder & ABANDONED != 0 { 1 } else { NAPS_OF_LONG_PATIENCE };
        let (gives_up, flags) = match self.patience {
            Patience::Endless => (false, 0),
            Patience::Long => (naps >= most_naps || is_overdue && has_ended(), OVERDUE | ABANDONED),
            Patience::Limited => (is_overdue, OVERDUE),
        };
        if gives_up {
            // If the holder does go on, its unlock wipes the flags.
            let _ = word.compare_exchange(holder, holder | flags, Relaxed, Relaxed);
            return Err(Stuck);
        }
        self.wait.once();
        Ok(())
    }
}

enum Entered {
    Locked,
    Seized,
}

// How a guard leaves its lock, besides `OPEN`.
const FREE: usize = 0;
const UNSEIZED: usize = usize::MAX;

/// One call's hold on a lock, which gives its value.
#[must_use]
#[repr(transparent)]
pub struct Guard<'a, T, const LEAVES: usize = FREE> {
    lock: &'a Lock<T>,
    value: PhantomData<&'a mut T>,
}

/// The hold of one call of a batch or an extended poll.
pub type Resumed<'a, T> = Guard<'a, T, OPEN>;
pub type Seized<'a, T> = Guard<'a, T, UNSEIZED>;

impl<'a, T> Guard<'a, T> {
    /// Ends this call, and keeps other calls out until the lock is closed.
    #[inline(always)]
    pub fn keep_open(self) {
        drop(ManuallyDrop::new(self).lock.guard::<OPEN>());
    }
}

impl<'a, T> Resumed<'a, T> {
    /// Makes this the last call of the batch or the extended poll.
    #[inline(always)]
    pub fn close(self) -> Guard<'a, T> {
        ManuallyDrop::new(self).lock.guard()
    }
}

impl<T, const LEAVES: usize> Drop for Guard<'_, T, LEAVES> {
    #[inline(always)]
    fn drop(&mut self) {
        match LEAVES {
            UNSEIZED => self.lock.unseize(),
            _ => self.lock.caller.store(this_thread() | LEAVES, Release),
        }
    }
}

impl<T, const LEAVES: usize> Deref for Guard<'_, T, LEAVES> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard is made only once its thread has the lock, which keeps everyone else out.
        unsafe { &*self.lock.value() }
    }
}

impl<T, const LEAVES: usize> DerefMut for Guard<'_, T, LEAVES> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard keeps everyone else out, and is itself borrowed mutably.
        unsafe { &mut *self.lock.value() }
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
