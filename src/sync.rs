//! The data path's lock, and atomics that loom can replace.
//!
//! Queue state is kept in relaxed atomics, which compile to plain loads and stores. So the lock
//! guards no memory in Rust's sense, and leaving it out cannot be undefined behaviour.

use std::sync::OnceLock;
#[cfg(not(loom))]
pub use std::{hint::spin_loop, sync::Mutex, sync::MutexGuard, sync::atomic};

use atomic::AtomicBool;
use atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(loom)]
pub use loom::{hint::spin_loop, sync::Mutex, sync::MutexGuard, sync::atomic};

/// Who uses a queue. Entry points pass a constant, so the choice costs nothing per call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Threads,
    /// The caller promised one thread at a time: a thread domain, or a single-threaded CQ.
    OneThread,
}

impl Sharing {
    pub const fn new(locked: bool) -> Self {
        if locked { Self::Threads } else { Self::OneThread }
    }
}

/// Spins, because the data path makes no system call.
pub struct SpinLock {
    is_held: AtomicBool,
    process_has_one_thread: &'static Flag,
}

/// A byte that the C library keeps.
pub type Flag = std::sync::atomic::AtomicU8;

/// glibc's `__libc_single_threaded`, if it has one. It is cleared before a second thread starts, so
/// while it is set a lock needs no atomic instruction, which costs as much as the rest of a post.
pub static PROCESS_HAS_ONE_THREAD: OnceLock<&Flag> = OnceLock::new();

impl Default for SpinLock {
    fn default() -> Self {
        static UNKNOWN: Flag = Flag::new(0);
        let process_has_one_thread = PROCESS_HAS_ONE_THREAD.get().copied().unwrap_or(&UNKNOWN);
        Self { is_held: AtomicBool::new(false), process_has_one_thread }
    }
}

#[must_use]
pub struct Held<'a>(&'a SpinLock);

impl SpinLock {
    #[inline(always)]
    pub fn lock(&self, sharing: Sharing) -> Held<'_> {
        if sharing == Sharing::Threads {
            while !self.take() {
                crate::queue::unlikely();
                while self.is_held.load(Relaxed) {
                    spin_loop();
                }
            }
        }
        Held(self)
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Held<'_>> {
        if self.take() { Some(Held(self)) } else { None }
    }

    #[inline(always)]
    fn take(&self) -> bool {
        if self.process_has_one_thread.load(Relaxed) != 0 && !self.is_held.load(Relaxed) {
            self.is_held.store(true, Relaxed);
            return true;
        }
        self.is_held.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    /// Releases a lock whose [`Held`] was forgotten.
    #[inline(always)]
    pub(crate) fn unlock(&self) {
        self.is_held.store(false, Release);
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.unlock();
    }
}

/// Locks a control-path mutex. No holder leaves its data half changed, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_lock_taken_with_one_thread_keeps_out_the_next() {
        static HAS_ONE_THREAD: Flag = Flag::new(1);
        let lock = SpinLock { process_has_one_thread: &HAS_ONE_THREAD, ..SpinLock::default() };
        let is_free_elsewhere = || {
            std::thread::scope(|scope| scope.spawn(|| lock.try_lock().is_some()).join().unwrap())
        };
        let held = lock.lock(Sharing::Threads);
        assert!(lock.try_lock().is_none());
        HAS_ONE_THREAD.store(0, Relaxed);
        assert!(!is_free_elsewhere());
        drop(held);
        assert!(is_free_elsewhere());
    }
}
