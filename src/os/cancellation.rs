//! `pthread_cancel`, which ends a thread by unwinding it from a *cancellation point*: a call such as
//! `write` or `pthread_cond_wait`.
//!
//! Rust allows that only through frames that have nothing to drop. So a control verb postpones a
//! cancellation while it works, and allows one only where it owns nothing.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

static COMMANDS_ARE_WRITES: AtomicBool = AtomicBool::new(false);

/// Holds a cancellation back until `work` is done.
pub fn postponed<T>(work: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: the call changes only this thread's state, and `before` is a place for the old one.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut before) };
    result
}

/// An old kernel takes its commands by `write`, which makes each of stock's control verbs a
/// cancellation point. A program may count on that to stop a thread.
pub fn note_that_commands_are_writes() {
    COMMANDS_ARE_WRITES.store(true, Relaxed);
}

/// Acts on a cancellation if stock would. It comes before a control verb has changed anything.
#[inline(always)]
pub fn point() {
    if COMMANDS_ARE_WRITES.load(Relaxed) {
        pthread_testcancel();
    }
}
