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
        // SAFETY: the kernel checks the clock, and writes only the time.
        let result = unsafe { libc::clock_gettime(self.0, MaybeUninit::uninit().as_mut_ptr()) };
        result != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
    }
}
