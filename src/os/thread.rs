//! Whether another thread has ended.

use std::mem::MaybeUninit;

/// A thread, by the kernel's name for its CPU clock. The kernel refuses that once the thread has ended.
#[derive(Clone, Copy)]
pub struct ThreadClock(pub libc::clockid_t);

impl ThreadClock {
    /// It makes no system call.
    pub fn of_this_thread() -> Self {
        let mut clock = libc::CLOCK_THREAD_CPUTIME_ID;
        // SAFETY: this thread is live, and `clock` is a place for the result.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        Self(clock)
    }

    pub fn has_ended(self) -> bool {
        // `io::Error` has a destructor that may unwind, for which every poll would then need code.
        // SAFETY: the kernel checks the clock and writes only the time. Each thread has its own errno.
        unsafe {
            libc::clock_gettime(self.0, MaybeUninit::uninit().as_mut_ptr()) != 0
                && *libc::__errno_location() == libc::EINVAL
        }
    }
}
