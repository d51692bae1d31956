//! Shares SIGSEGV with the program.
//!
//! The emulator's handler stays installed and the signal stays unblocked. The program's own action
//! and mask are kept here, and it is given every fault that is not the emulator's.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{mem, ptr};

use libc::{SIG_DFL, SIG_IGN, SIGSEGV, sighandler_t, siginfo_t, sigset_t, ucontext_t};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};

use super::{Uninterrupted, next, trap};
use crate::lock;

type Action = libc::sigaction;

/// What the program wants done with SIGSEGV, once the emulator has taken it over.
pub static PROGRAM_ACTION: Mutex<Option<Action>> = Mutex::new(None);

thread_local! {
    static PROGRAM_BLOCKS: Cell<bool> = const { Cell::new(false) };
}

fn action(handler: sighandler_t, flags: c_int, mask: sigset_t) -> Action {
    Action { sa_sigaction: handler, sa_mask: mask, sa_flags: flags, sa_restorer: None }
}

fn no_signals() -> sigset_t {
    *SigSet::empty().as_ref()
}

pub fn all_but_faults() -> sigset_t {
    without_faults(*SigSet::all().as_ref())
}

fn without_faults(mut set: sigset_t) -> sigset_t {
    // SAFETY: the set is initialised.
    unsafe { libc::sigdelset(&mut set, SIGSEGV) };
    set
}

fn change_mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut old = no_signals();
    // SAFETY: both pointers are to sets.
    unsafe { next::pthread_sigmask(how, set, &mut old) };
    old
}

/// Returns the mask before.
pub fn set_mask(mask: &sigset_t) -> sigset_t {
    change_mask(libc::SIG_SETMASK, mask)
}

/// The mask is inherited from whatever started the program.
pub fn unblock_faults() {
    change_mask(libc::SIG_UNBLOCK, SigSet::from(Signal::SIGSEGV).as_ref());
}

/// Returns the action before.
fn install(new: &Action) -> Action {
    let mut old = *new;
    // SAFETY: both pointers are to actions, and the handler fits its flags.
    unsafe { next::sigaction(SIGSEGV, new, &mut old) };
    old
}

pub fn take_over_faults() {
    let _whole = Uninterrupted::new();
    // A stack overflow needs the other stack, and a fault within the handler needs NODEFER.
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER | libc::SA_RESTART;
    let ours = action(on_fault as *const () as sighandler_t, flags, all_but_faults());
    lock(&PROGRAM_ACTION).get_or_insert_with(|| install(&ours));
}

extern "C-unwind" fn on_fault(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel made both for this handler alone.
    let (info, context) = unsafe { (&mut *info, &mut *context.cast::<ucontext_t>()) };
    let (errno, was_sent) = (Errno::last_raw(), info.si_code <= 0);
    // SAFETY: a fault has an address.
    let is_ours = !was_sent && trap::handle(unsafe { info.si_addr() } as u64, context);
    Errno::set_raw(errno);
    if !is_ours {
        pass_on(info, context, was_sent);
    }
}

/// Does what the kernel would have done without the emulator.
fn pass_on(info: &mut siginfo_t, context: &mut ucontext_t, was_sent: bool) {
    let default = action(SIG_DFL, 0, no_signals());
    let mut slot = lock(&PROGRAM_ACTION);
    let wanted = slot.unwrap_or(default);
    if wanted.sa_flags & libc::SA_RESETHAND != 0 {
        *slot = Some(default);
    }
    drop(slot);
    match wanted.sa_sigaction {
        SIG_IGN if was_sent => {}
        SIG_DFL | SIG_IGN => {
            // A real fault happens again on return, with its own address in the core dump.
            install(&default);
            if was_sent {
                let _ = nix::sys::signal::raise(Signal::SIGSEGV);
            }
        }
        handler => {
            type Handler = extern "C-unwind" fn(c_int, &mut siginfo_t, &mut ucontext_t);
            set_mask(&context.uc_sigmask);
            change_mask(libc::SIG_BLOCK, &without_faults(wanted.sa_mask));
            // SAFETY: the program gave it as a handler. One that takes only a number ignores the rest.
            unsafe { mem::transmute::<sighandler_t, Handler>(handler)(SIGSEGV, info, context) };
        }
    }
}

/// Sets the program's action for SIGSEGV if `new` is one, and returns the action before.
fn exchange(new: Option<Action>) -> Action {
    let _whole = Uninterrupted::new();
    match &mut *lock(&PROGRAM_ACTION) {
        Some(kept) => mem::replace(kept, new.unwrap_or(*kept)),
        None => {
            let mut old = action(SIG_DFL, 0, no_signals());
            // SAFETY: the new action is the program's, or null.
            unsafe { next::sigaction(SIGSEGV, or_null(&new), &mut old) };
            old
        }
    }
}

fn or_null<T>(value: &Option<T>) -> *const T {
    value.as_ref().map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: each pointer is null or to an action.
    unsafe {
        let new = new.as_ref().copied();
        if number != SIGSEGV {
            // Other handlers may ring doorbells too.
            let new = new.map(|new| Action { sa_mask: without_faults(new.sa_mask), ..new });
            return next::sigaction(number, or_null(&new), old);
        }
        let before = exchange(new);
        if !old.is_null() {
            old.write(before);
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    match number {
        SIGSEGV => exchange(Some(action(handler, libc::SA_RESTART, no_signals()))).sa_sigaction,
        // SAFETY: the arguments are the caller's.
        _ => unsafe { next::signal(number, handler) },
    }
}

/// What `signal` means in a program compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    let new = action(handler, libc::SA_RESETHAND | libc::SA_NODEFER, no_signals());
    let mut old = action(libc::SIG_ERR, 0, no_signals());
    // SAFETY: both pointers are to actions, and the handler is the caller's.
    unsafe { sigaction(number, &new, &mut old) };
    old.sa_sigaction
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
        let error = next::pthread_sigmask(how, or_null(&new.map(without_faults)), old);
        if error != 0 {
            return error;
        }
        if blocked && !old.is_null() {
            libc::sigaddset(old, SIGSEGV);
        }
        PROGRAM_BLOCKS.set(match (how, new.map(|new| libc::sigismember(&new, SIGSEGV) == 1)) {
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
        error => {
            Errno::set_raw(error);
            -1
        }
    }
}
