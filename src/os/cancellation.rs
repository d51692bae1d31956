//! `pthread_cancel`. It ends a thread by unwinding it from a call such as `write`, which would
//! abort the process if the stack had a frame of ours with something to drop.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    pub fn pthread_cond_wait(
        cond: *mut libc::pthread_cond_t,
        mutex: *mut libc::pthread_mutex_t,
    ) -> c_int;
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

/// On such a kernel the stock provider's control verbs are cancellation points, and so must ours be.
pub fn note_that_commands_are_writes() {
    COMMANDS_ARE_WRITES.store(true, Relaxed);
}

/// For the start of a control verb, which owns nothing yet and has changed nothing.
#[inline(always)]
pub fn point() {
    if COMMANDS_ARE_WRITES.load(Relaxed) {
        pthread_testcancel();
    }
}
