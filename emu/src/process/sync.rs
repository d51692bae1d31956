//! Keeping other threads, and this thread's signal handlers, out of the emulator's work.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::sigset_t;
use nix::sys::signal::{SigSet, Signal};

use super::checkers::Unobserved;

/// Not SIGSEGV, so that a debugger can pass over doorbells and still stop at a bad pointer.
pub const DOORBELL_SIGNAL: Signal = Signal::SIGBUS;
/// What an access to a doorbell page or to a bad address raises.
pub const FAULTS: [Signal; 2] = [DOORBELL_SIGNAL, Signal::SIGSEGV];

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

thread_local! {
    static IS_UNINTERRUPTED: Cell<bool> = const { Cell::new(false) };
}

/// A panic ends the process, so nobody meets a poisoned lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn all_but_faults() -> sigset_t {
    let mut set = SigSet::all();
    FAULTS.into_iter().for_each(|signal| set.remove(signal));
    // A program that single-steps itself would be killed if this were blocked.
    set.remove(Signal::SIGTRAP);
    *set.as_ref()
}

/// Returns the mask before. It asks the kernel itself, past our hooks and any sanitizer's.
pub fn change_mask(how: c_int, set: &sigset_t) -> sigset_t {
    const KERNEL_SET_BYTES: usize = 8;
    let mut old = *SigSet::empty().as_ref();
    // SAFETY: both pointers are to sets, which are longer than the kernel's.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, set, &raw mut old, KERNEL_SET_BYTES) };
    old
}

/// While it lives, this thread runs no signal handler, is not cancelled and is not checked by a
/// sanitizer or Valgrind, as in a system call. One within another costs nothing.
pub struct Uninterrupted(Option<Before>);

struct Before {
    mask: sigset_t,
    cancel_state: c_int,
    unobserved: Unobserved,
}

impl Uninterrupted {
    pub fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        if IS_UNINTERRUPTED.get() {
            return Self(None);
        }
        let mut cancel_state = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
        let mask = change_mask(libc::SIG_SETMASK, &all_but_faults());
        IS_UNINTERRUPTED.set(true);
        Self(Some(Before { mask, cancel_state, unobserved: Unobserved::new() }))
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        if let Some(Before { mask, cancel_state, unobserved }) = self.0.take() {
            drop(unobserved);
            IS_UNINTERRUPTED.set(false);
            change_mask(libc::SIG_SETMASK, &mask);
            // SAFETY: the old state may be discarded.
            unsafe { pthread_setcancelstate(cancel_state, ptr::null_mut()) };
        }
    }
}
