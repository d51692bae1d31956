//! The lock. It owns what it guards, and it spins, because the data path makes no system call.
//!
//! A batch or an extended poll holds a lock from one call to another. Such a lock is *parked*: the
//! program decides when it is released, so nothing but the same kind of verb waits for it.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use super::cpu::atomic::AtomicUsize;
use super::cpu::atomic::Ordering::{Acquire, Relaxed, Release};
use super::cpu::{spin_loop, this_thread, unlikely};

/// A byte that is not 0 while a lock cannot be contended.
pub type Flag = std::sync::atomic::AtomicU8;

static PROCESS_HAS_ONE_THREAD: OnceLock<&Flag> = OnceLock::new();

/// Who may take a lock. While that is one thread, the lock needs no atomic instruction, which
/// costs as much as the rest of a post.
#[derive(Clone, Copy)]
pub struct Users(&'static Flag);

impl Users {
    /// # Safety
    /// `flag` is 0 from before the process has a second thread, as glibc's `__libc_single_threaded`.
    pub unsafe fn follow(flag: &'static Flag) {
        PROCESS_HAS_ONE_THREAD.get_or_init(|| flag);
    }

    pub fn any_thread() -> Self {
        static UNKNOWN: Flag = Flag::new(0);
        Self(PROCESS_HAS_ONE_THREAD.get().copied().unwrap_or(&UNKNOWN))
    }

    /// # Safety
    /// No two threads use a [`Lock`] made with this at once, or poll through a `PollLock`.
    pub unsafe fn one_thread_at_a_time() -> Self {
        Self(&PROMISED)
    }

    pub fn is_promised(self) -> bool {
        std::ptr::eq(self.0, &PROMISED)
    }
}

static PROMISED: Flag = Flag::new(1);

const FREE: usize = 0;
const HELD: usize = 1;

/// A lock apart from what it guards.
pub(super) struct LockWord {
    /// [`FREE`], [`HELD`], or the thread that parked it.
    holder: AtomicUsize,
    users: Users,
}

#[must_use]
pub(super) struct Held<'a>(&'a LockWord);

impl LockWord {
    pub fn new(users: Users) -> Self {
        Self { holder: AtomicUsize::new(FREE), users }
    }

    #[inline(always)]
    pub fn try_take(&self) -> Option<Held<'_>> {
        if self.users.0.load(Relaxed) != 0
            && let Some(held) = self.try_take_alone()
        {
            return Some(held);
        }
        self.holder.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok().then(|| Held(self))
    }

    #[inline(always)]
    fn try_take_alone(&self) -> Option<Held<'_>> {
        if self.holder.load(Acquire) != FREE {
            return None;
        }
        self.holder.store(HELD, Relaxed);
        Some(Held(self))
    }

    /// Waits for the lock, but gives up on meeting a holder that is `hopeless`.
    #[inline(always)]
    fn take_unless(&self, hopeless: impl Fn(usize) -> bool) -> Option<Held<'_>> {
        if let Some(held) = self.try_take() {
            return Some(held);
        }
        unlikely();
        loop {
            match self.holder.load(Relaxed) {
                FREE => {
                    if let Some(held) = self.try_take() {
                        return Some(held);
                    }
                }
                holder if hopeless(holder) => return None,
                _ => spin_loop(),
            }
        }
    }

    #[inline(always)]
    pub fn take(&self) -> Held<'_> {
        loop {
            if let Some(held) = self.take_unless(|_| false) {
                return held;
            }
        }
    }

    /// For a [`Held`] that was forgotten.
    #[inline(always)]
    pub fn release(&self) {
        self.holder.store(FREE, Release);
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.release();
    }
}

#[repr(C)]
pub struct Lock<T> {
    word: LockWord,
    value: UnsafeCell<T>,
    /// Written on entering and leaving, so that loom reports a race between holders.
    #[cfg(loom)]
    witness: loom::cell::Cell<()>,
}

// SAFETY: the value is reached only by the holder, and holders follow each other.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T, users: Users) -> Self {
        Self {
            word: LockWord::new(users),
            value: UnsafeCell::new(value),
            #[cfg(loom)]
            witness: loom::cell::Cell::new(()),
        }
    }

    /// `held` is this lock's own word.
    #[inline(always)]
    fn guard_with<'a>(&'a self, held: Held<'a>) -> Guard<'a, T> {
        #[cfg(loom)]
        self.witness.set(());
        Guard { lock: self, held, value: PhantomData }
    }

    /// For a lock that is never parked.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.guard_with(self.word.take())
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        Some(self.guard_with(self.word.try_take()?))
    }

    /// The same with no atomic instruction.
    ///
    /// # Safety
    /// No other thread is taking the lock.
    #[inline(always)]
    pub(super) unsafe fn try_lock_alone(&self) -> Option<Guard<'_, T>> {
        Some(self.guard_with(self.word.try_take_alone()?))
    }

    /// `None` if this thread has parked the lock, and so would wait for ever.
    #[inline(always)]
    pub fn lock_unless_mine(&self) -> Option<Guard<'_, T>> {
        Some(self.guard_with(self.word.take_unless(|holder| holder == this_thread())?))
    }

    /// Waits only for a holder that is inside a verb.
    pub fn lock_unless_parked(&self) -> Option<Guard<'_, T>> {
        Some(self.guard_with(self.word.take_unless(|holder| holder != HELD)?))
    }

    /// The value, if the lock is parked.
    ///
    /// # Safety
    /// If it is parked, the caller parked it, and has no other reference to the value.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn parked(&self) -> Option<&mut T> {
        // SAFETY: a parked lock keeps out everyone but the caller.
        (self.word.holder.load(Relaxed) > HELD).then(|| unsafe { &mut *self.value.get() })
    }

    /// Takes the lock back, if it is parked.
    ///
    /// # Safety
    /// As for [`parked`](Self::parked).
    #[inline(always)]
    pub unsafe fn unpark(&self) -> Option<Guard<'_, T>> {
        (self.word.holder.load(Relaxed) > HELD).then(|| {
            self.word.holder.store(HELD, Relaxed);
            self.guard_with(Held(&self.word))
        })
    }

    /// For a reader that knows by other means that nobody is writing.
    #[inline(always)]
    pub fn as_ptr(&self) -> *const T {
        self.value.get()
    }
}

#[must_use]
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    held: Held<'a>,
    value: PhantomData<&'a mut T>,
}

impl<T> Guard<'_, T> {
    /// Keeps the lock beyond this call, until [`Lock::unpark`].
    #[inline(always)]
    pub fn park(self) {
        self.held.0.holder.store(this_thread(), Relaxed);
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard's existence keeps everyone else from the value.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard keeps everyone else out, and is itself borrowed mutably.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(loom)]
impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.lock.witness.set(());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn elsewhere(work: impl FnOnce() -> bool + Send) -> bool {
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    #[test]
    fn a_lock_taken_with_one_thread_keeps_out_the_next() {
        static HAS_ONE_THREAD: Flag = Flag::new(1);
        let lock = Lock::new((), Users(&HAS_ONE_THREAD));
        let guard = lock.lock();
        assert!(lock.try_lock().is_none());
        HAS_ONE_THREAD.store(0, Relaxed);
        assert!(elsewhere(|| lock.try_lock().is_none()));
        drop(guard);
        assert!(elsewhere(|| lock.try_lock().is_some()));
    }

    #[test]
    fn nobody_waits_in_vain_for_a_parked_lock() {
        let lock = Lock::new((), Users::any_thread());
        lock.lock().park();
        assert!(lock.lock_unless_mine().is_none());
        assert!(elsewhere(|| lock.lock_unless_parked().is_none()));
        // SAFETY: this thread parked it.
        drop(unsafe { lock.unpark() });
        assert!(elsewhere(|| lock.lock_unless_parked().is_some()));
    }
}
