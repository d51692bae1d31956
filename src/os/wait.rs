//! Waiting for another thread.
//!
//! A waiter spins at first, because a verb holds a lock for only nanoseconds. Then it takes short
//! naps, so that a holder which was preempted gets the CPU back, even from a real-time thread.
//!
//! A nap ends by its own timer. If a holder had to wake its waiters, every unlock would need a
//! fence to see them in time.

use super::cpu::spin_loop;

/// Tens of microseconds, which is longer than a verb holds a lock unless it is preempted.
const SPINS: u32 = if cfg!(loom) { 2 } else { 1024 };
/// The kernel adds 50 microseconds to this, unless the thread is a real-time one.
const NAP_NANOSECONDS: u32 = 20_000;

#[derive(Default)]
pub(super) struct Wait {
    rounds: u32,
}

impl Wait {
    #[cfg(all(test, not(loom)))]
    pub fn after_naps(naps: u32) -> Self {
        Self { rounds: SPINS + naps }
    }

    pub fn has_spun(&self) -> bool {
        self.rounds >= SPINS
    }

    pub fn naps(&self) -> u32 {
        self.rounds.saturating_sub(SPINS)
    }

    /// Spins once, or takes one nap.
    pub fn once(&mut self) {
        // A thread that waits is like one that came later, and loom tries that order anyway.
        #[cfg(loom)]
        loom::skip_branch();
        if self.has_spun() {
            sleep(NAP_NANOSECONDS)
        } else {
            spin_loop()
        }
        self.rounds = self.rounds.saturating_add(1);
    }
}

/// Gives a thread that spins for a lock time to take it, between two steps of a control verb.
pub fn let_others_in() {
    (0..SPINS / 32).for_each(|_| spin_loop());
}

pub(super) fn sleep(nanoseconds: u32) {
    if cfg!(loom) {
        return spin_loop();
    }
    let time = libc::timespec { tv_sec: 0, tv_nsec: nanoseconds.into() };
    // The C library's own `nanosleep` would let `pthread_cancel` end the thread inside a verb.
    // SAFETY: the time is only read, and the kernel takes NULL for the time left.
    unsafe { libc::syscall(libc::SYS_nanosleep, &time, std::ptr::null_mut::<libc::timespec>()) };
}
