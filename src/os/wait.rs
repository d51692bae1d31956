//! Waiting for another thread: by spinning at first, and then by sleeping, so that a holder which
//! was preempted gets the CPU even from a real-time thread.
//!
//! A sleeper wakes by its own timer. Waking it would cost every holder a fence, to see it in time.

use super::cpu::spin_loop;

/// Tens of microseconds, which is longer than a verb holds a lock unless it is preempted.
const SPINS: u32 = if cfg!(loom) { 2 } else { 1024 };
const NAP_NANOSECONDS: u32 = 20_000;

#[derive(Default)]
pub(super) struct Wait {
    spins: u32,
}

impl Wait {
    pub fn has_spun(&self) -> bool {
        self.spins == SPINS
    }

    pub fn once(&mut self) {
        // A thread that waits is like one that came later, and loom tries that order anyway.
        #[cfg(loom)]
        loom::skip_branch();
        if self.has_spun() {
            return sleep(NAP_NANOSECONDS);
        }
        self.spins += 1;
        spin_loop();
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
