//! Keeps the doorbells' signal unblocked, as a fault with its signal blocked ends the process.
//!
//! A program that blocks it still reads back the mask that it set.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use libc::{sigevent, sigset_t, sigval};
use nix::errno::Errno;
use nix::sys::signal::SigSet;

use super::next::{Arguments, Forward, to_c};
use crate::process::{DOORBELL_SIGNAL, change_mask};

const SIGNAL: c_int = DOORBELL_SIGNAL as c_int;

next! {
    fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
    fn timer_create(clock: c_int, event: *const sigevent, timer: *mut c_void) -> c_int;
}

filtered! {
    with_doorbells(0): sigsuspend;
    with_doorbells(1): pthread_attr_setsigmask_np;
    with_doorbells(3): ppoll __ppoll_chk;
    with_doorbells(4): epoll_pwait epoll_pwait2;
    with_doorbells(5): pselect;
}

thread_local! {
    static PROGRAM_BLOCKS: Cell<bool> = const { Cell::new(false) };
}

pub fn without_doorbells(mut set: sigset_t) -> sigset_t {
    // SAFETY: the set is initialised.
    unsafe { libc::sigdelset(&mut set, SIGNAL) };
    set
}

/// For a thread whose mask comes from outside the program.
pub fn unblock_doorbells() {
    change_mask(libc::SIG_UNBLOCK, SigSet::from(DOORBELL_SIGNAL).as_ref());
}

pub fn or_null<T>(value: &Option<T>) -> *const T {
    value.as_ref().map_or(ptr::null(), ptr::from_ref)
}

/// # Safety
/// The argument at `index` is null or points to a set.
unsafe fn with_doorbells(mut arguments: Arguments, index: usize, forward: Forward) -> usize {
    // SAFETY: as the caller promised, and the copy outlives the call.
    unsafe {
        let mask = (arguments[index] as *const sigset_t).as_ref().copied().map(without_doorbells);
        arguments[index] = or_null(&mask) as usize;
        forward(arguments)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_sigmask(
    how: c_int,
    new: *const sigset_t,
    old: *mut sigset_t,
) -> c_int {
    let blocked = PROGRAM_BLOCKS.get();
    // SAFETY: each pointer is null or to a set.
    unsafe {
        let new = new.as_ref().copied();
        let error = next::pthread_sigmask(how, or_null(&new.map(without_doorbells)), old);
        if error != 0 {
            return error;
        }
        if blocked && !old.is_null() {
            libc::sigaddset(old, SIGNAL);
        }
        PROGRAM_BLOCKS.set(match (how, new.map(|new| libc::sigismember(&new, SIGNAL) == 1)) {
            (libc::SIG_SETMASK, Some(named)) => named,
            (_, Some(true)) => how == libc::SIG_BLOCK,
            _ => blocked,
        });
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: both have the same contract.
    match unsafe { pthread_sigmask(how, new, old) } {
        0 => 0,
        error => to_c(Err(Errno::from_raw(error))),
    }
}

/// glibc calls a timer's function on a thread that has every signal blocked.
#[unsafe(no_mangle)]
unsafe extern "C" fn timer_create(
    clock: c_int,
    event: *const sigevent,
    timer: *mut c_void,
) -> c_int {
    type Function = unsafe extern "C-unwind" fn(sigval);
    unsafe extern "C-unwind" fn call(wanted: sigval) {
        unblock_doorbells();
        // SAFETY: the pair was leaked below, and holds the program's function and its argument.
        unsafe {
            let (function, value) = *wanted.sival_ptr.cast::<(Function, sigval)>();
            function(value);
        }
    }
    // SAFETY: the event is null or valid. With SIGEV_THREAD its union starts with a function.
    unsafe {
        let mut event = event.as_ref().copied();
        if let Some(event) = event.as_mut().filter(|event| event.sigev_notify == libc::SIGEV_THREAD)
        {
            let union = std::mem::offset_of!(sigevent, sigev_notify_thread_id);
            let function = ptr::from_mut(event).byte_add(union).cast::<Function>().replace(call);
            // A call may still be running when the timer is deleted, so this is never freed.
            let wanted = Box::into_raw(Box::new((function, event.sigev_value)));
            event.sigev_value.sival_ptr = wanted.cast();
        }
        next::timer_create(clock, or_null(&event), timer)
    }
}
