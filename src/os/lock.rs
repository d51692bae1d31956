//! The lock. It owns what it guards, and there are three ways in:
//!
//! | For | By | Waits for |
//! |---|---|---|
//! | One call | [`lock`](Lock::lock) | Any holder |
//! | A batch or an extended poll, which stays *open* between its calls | [`keep_open`](Guard::keep_open), then [`resume`](Lock::resume) | A control verb |
//! | A control verb | [`seize`](Lock::seize) | A call that is under way, never the program |
//!
//! A call marks the lock busy and then checks that it is not seized. A control verb marks it seized
//! and then checks that it is not busy. So one of them sees the other. Where a call's mark is a
//! plain store, the control verb pays for the fence that both need: see [`membarrier`].
//!
//! Nothing here depends on which OS thread is calling.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use super::cpu::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::cpu::atomic::{AtomicU8, fence};
use super::cpu::unlikely;
use super::membarrier::{self, heavy_fence, light_fence};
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
    /// Calls on a [`Lock`] that is made with this take turns. Control verbs may come at any time.
    pub unsafe fn one_thread_at_a_time() -> Self {
        match membarrier::is_offered() {
            true => Self { is_uncontended: &PROMISED, has_membarrier: true },
            false => Self::any_thread(),
        }
    }

    /// The same, for a lock that is expected to be kept open. Its later calls then need no fence.
    pub fn extended(self) -> Self {
        Self { has_membarrier: self.has_membarrier || membarrier::is_offered(), ..self }
    }
}

// The values of `Lock::state`.
const FREE: u8 = 0;
const BUSY: u8 = 1;
const OPEN: u8 = 2;

// The bits of `Lock::control`.
const SEIZED: u8 = 1;
const NO_MEMBARRIER: u8 = 2;

#[repr(C)]
pub struct Lock<T> {
    state: AtomicU8,
    /// Only control verbs write it.
    control: AtomicU8,
    is_uncontended: &'static Flag,
    value: UnsafeCell<T>,
    /// Written at each use of the value, so that loom reports a race between holders.
    #[cfg(loom)]
    witness: loom::cell::Cell<()>,
}

// SAFETY: the value is reached only by the holder, and holders follow each other.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T, mode: LockMode) -> Self {
        Self {
            state: AtomicU8::new(FREE),
            control: AtomicU8::new(if mode.has_membarrier { 0 } else { NO_MEMBARRIER }),
            is_uncontended: mode.is_uncontended,
            value: UnsafeCell::new(value),
            #[cfg(loom)]
            witness: loom::cell::Cell::new(()),
        }
    }

    /// Makes no call, so a verb that fails over to [`lock`](Self::lock) saves no register.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.is_uncontended.load(Relaxed) == 0 {
            self.state.compare_exchange(FREE, BUSY, SeqCst, Relaxed).ok()?;
        } else if self.state.load(Acquire) == FREE {
            self.state.store(BUSY, Relaxed);
        } else {
            unlikely();
            return None;
        }
        light_fence();
        let guard = Guard(self, PhantomData);
        if self.control.load(SeqCst) & SEIZED != 0 {
            unlikely();
            return None;
        }
        Some(guard)
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            self.wait_until_free(false);
        }
    }

    /// As [`lock`](Self::lock), but gives up if the lock stays open for longer than a brief spin.
    pub fn lock_unless_open(&self) -> Option<Guard<'_, T>> {
        loop {
            if let Some(guard) = self.try_lock() {
                return Some(guard);
            }
            self.wait_until_free(true).then_some(())?;
        }
    }

    #[cold]
    #[inline(never)]
    fn wait_until_free(&self, gives_up_if_open: bool) -> bool {
        let mut wait = Wait::default();
        loop {
            match self.state.load(Relaxed) {
                FREE if !self.is_seized() => return true,
                OPEN if gives_up_if_open && wait.has_spun() => return false,
                _ => wait.once(),
            }
        }
    }

    fn is_seized(&self) -> bool {
        self.control.load(Acquire) & SEIZED != 0
    }

    /// As [`resume`](Self::resume), if that needs no wait and no fence.
    ///
    /// # Safety
    /// As for `resume`.
    #[inline(always)]
    pub unsafe fn try_resume(&self) -> Option<Resumed<'_, T>> {
        let resumed = self.mark_busy()?;
        light_fence();
        if self.control.load(Acquire) != 0 {
            unlikely();
            return None;
        }
        Some(resumed)
    }

    /// Enters an open lock for one call. `None` if it is not open.
    ///
    /// # Safety
    /// If the lock is open, the caller opened it, and is in no other call on it.
    pub unsafe fn resume(&self) -> Option<Resumed<'_, T>> {
        // SAFETY: the caller makes the same promise.
        if let Some(resumed) = unsafe { self.try_resume() } {
            return Some(resumed);
        }
        let mut wait = Wait::default();
        loop {
            let resumed = self.mark_busy()?;
            fence(SeqCst);
            if !self.is_seized() {
                return Some(resumed);
            }
            drop(resumed);
            while self.is_seized() {
                wait.once();
            }
        }
    }

    /// Frees an open lock. That needs no hold on the value, and so no wait.
    ///
    /// # Safety
    /// As for [`resume`](Self::resume).
    #[inline(always)]
    pub unsafe fn close(&self) {
        if self.state.load(Relaxed) == OPEN {
            self.state.store(FREE, Release);
        }
    }

    /// The result gives no right to the value until the caller has seen that it is not seized.
    #[inline(always)]
    fn mark_busy(&self) -> Option<Resumed<'_, T>> {
        if self.state.load(Relaxed) != OPEN {
            unlikely();
            return None;
        }
        self.state.store(BUSY, Relaxed);
        Some(Guard(self, PhantomData))
    }

    /// For a control verb. Later calls wait until the result is dropped, so it must be brief.
    pub fn seize(&self) -> Seized<'_, T> {
        let is_promised = std::ptr::eq(self.is_uncontended, &PROMISED);
        let has_membarrier = self.control.load(Relaxed) & NO_MEMBARRIER == 0;
        let needs_fence = |state| has_membarrier && (is_promised || state == OPEN);
        if needs_fence(self.state.load(Relaxed)) {
            membarrier::prepare();
        }
        let mut wait = Wait::default();
        while self.is_seized() || self.control.fetch_or(SEIZED, SeqCst) & SEIZED != 0 {
            wait.once();
        }
        fence(SeqCst);
        let mut is_fenced = false;
        loop {
            match self.state.load(Acquire) {
                BUSY => wait.once(),
                // A call may be under way whose plain store has not reached this CPU.
                state if needs_fence(state) && !is_fenced => {
                    heavy_fence();
                    is_fenced = true;
                }
                _ => return Seized(self, PhantomData),
            }
        }
    }

    #[inline(always)]
    fn value(&self) -> *mut T {
        #[cfg(loom)]
        self.witness.set(());
        self.value.get()
    }
}

/// One call's hold on a lock, which it leaves in the state `THEN`.
#[must_use]
pub struct Guard<'a, T, const THEN: u8 = FREE>(&'a Lock<T>, PhantomData<&'a mut T>);

/// The hold of one call of a batch or an extended poll.
pub type Resumed<'a, T> = Guard<'a, T, OPEN>;

impl<'a, T, const THEN: u8> Guard<'a, T, THEN> {
    #[inline(always)]
    fn then<const INSTEAD: u8>(self) -> Guard<'a, T, INSTEAD> {
        let lock = self.0;
        mem::forget(self);
        Guard(lock, PhantomData)
    }

    /// Other calls stay out after this one, until a later one [`close`](Self::close)s the lock.
    #[inline(always)]
    pub fn keep_open(self) -> Resumed<'a, T> {
        self.then()
    }

    #[inline(always)]
    pub fn close(self) -> Guard<'a, T> {
        self.then()
    }
}

impl<T, const THEN: u8> Drop for Guard<'_, T, THEN> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.state.store(THEN, Release);
    }
}

/// A control verb's hold on a lock.
#[must_use]
pub struct Seized<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Drop for Seized<'_, T> {
    fn drop(&mut self) {
        self.0.control.fetch_and(!SEIZED, Release);
    }
}

macro_rules! gives_the_value {
    ($hold:ty $(, $then:ident)?) => {
        impl<T $(, const $then: u8)?> Deref for $hold {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: a hold that has left this module keeps everyone else from the value.
                unsafe { &*self.0.value() }
            }
        }

        impl<T $(, const $then: u8)?> DerefMut for $hold {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: the hold keeps everyone else out, and is itself borrowed mutably.
                unsafe { &mut *self.0.value() }
            }
        }
    };
}

gives_the_value!(Guard<'_, T, THEN>, THEN);
gives_the_value!(Seized<'_, T>);

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread::scope;

    use super::*;

    fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
        scope(|scope| scope.spawn(work).join().unwrap())
    }

    #[test]
    fn a_lock_taken_with_one_thread_keeps_out_the_next() {
        static HAS_ONE_THREAD: Flag = Flag::new(1);
        let mode = LockMode { is_uncontended: &HAS_ONE_THREAD, has_membarrier: false };
        let lock = Lock::new((), mode);
        let guard = lock.lock();
        assert!(lock.try_lock().is_none());
        HAS_ONE_THREAD.store(0, Relaxed);
        assert!(elsewhere(|| lock.try_lock().is_none()));
        drop(guard);
        assert!(elsewhere(|| lock.try_lock().is_some()));
    }

    #[test]
    fn an_open_lock_admits_control_verbs_and_its_owner_on_any_thread() {
        for mode in [LockMode::any_thread(), LockMode::any_thread().extended()] {
            let lock = Lock::new(0, mode);
            drop(lock.lock().keep_open());
            assert!(lock.lock_unless_open().is_none());
            *lock.seize() += 1;
            // SAFETY: the test opened it, and makes one call at a time.
            assert_eq!(elsewhere(|| *unsafe { lock.resume() }.unwrap().close()), 1);
            assert!(lock.try_lock().is_some());
        }
    }

    #[test]
    fn no_update_is_lost_between_plain_calls_and_control_verbs() {
        const CONTROLS: u64 = 300;
        // SAFETY: only one thread makes calls.
        let lock = Lock::new([0_u64; 2], unsafe { LockMode::one_thread_at_a_time() });
        let add = |counts: &mut [u64; 2], own: usize| {
            counts[own] += 1;
            *counts = std::hint::black_box(*counts);
        };
        let mut calls = 0;
        scope(|scope| {
            let control = scope.spawn(|| (0..CONTROLS).for_each(|_| add(&mut lock.seize(), 0)));
            while !control.is_finished() {
                add(&mut lock.lock(), 1);
                calls += 1;
            }
        });
        assert_eq!(*lock.lock(), [CONTROLS, calls]);
    }
}
