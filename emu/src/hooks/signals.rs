//! Shares SIGBUS and SIGSEGV with the program.
//!
//! The emulator's handler stays installed. The program's own actions are kept here, and it is given
//! every fault that is not the emulator's.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::mem::{self, offset_of};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{REG_RIP, SIG_DFL, SIG_IGN, sighandler_t, siginfo_t, ucontext_t};
use nix::errno::Errno;
use nix::sys::signal::SigSet;

use super::doorbell;
use super::masks::{or_null, without_doorbells};
use crate::process::{
    DOORBELL_SIGNAL, FAULTS, Uninterrupted, all_but_faults, change_mask, checkers, lock, memory,
};

type Action = libc::sigaction;
/// What the program wants done with each of [`FAULTS`], once the emulator has taken them over.
pub type Actions = Option<[Action; FAULTS.len()]>;

pub static PROGRAM_ACTIONS: Mutex<Actions> = Mutex::new(None);
static IS_UNDER_VALGRIND: AtomicBool = AtomicBool::new(false);

next! {
    fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int;
    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t;
}

unsafe extern "C" {
    /// The name that no sanitizer hides. One would take a NIC's work for a careless handler's.
    fn __sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int;
}

fn action(handler: sighandler_t, flags: c_int) -> Action {
    let sa_mask = *SigSet::empty().as_ref();
    Action { sa_sigaction: handler, sa_mask, sa_flags: flags, sa_restorer: None }
}

fn index_of_fault(number: c_int) -> Option<usize> {
    FAULTS.iter().position(|fault| *fault as c_int == number)
}

/// Sets the real action if `new` is one, and returns the one before.
fn install(number: c_int, new: Option<Action>) -> Action {
    let mut old = action(SIG_DFL, 0);
    // SAFETY: each pointer is null or to an action, whose handler fits its flags.
    unsafe { __sigaction(number, or_null(&new), &mut old) };
    old
}

pub fn take_over_faults() {
    let _whole = Uninterrupted::new();
    IS_UNDER_VALGRIND.store(checkers::is_under_valgrind(), Relaxed);
    // A stack overflow needs the other stack, and a fault within the handler needs NODEFER.
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER | libc::SA_RESTART;
    let ours = Action { sa_mask: all_but_faults(), ..action(enter as *const () as _, flags) };
    lock(&PROGRAM_ACTIONS)
        .get_or_insert_with(|| FAULTS.map(|fault| install(fault as c_int, Some(ours))));
}

/// Valgrind leaves the vector registers as they were, and out of the context. This puts them in.
#[unsafe(naked)]
extern "C" fn enter(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    naked_asm!(
        ".cfi_startproc",
        "cmp byte ptr [rip + {is_under_valgrind}], 0",
        "je {on_fault}",
        "mov rax, [rdx + {area}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movups [rax + {first} + 16 * \\n], xmm\\n",
        ".endr",
        "jmp {on_fault}",
        ".cfi_endproc",
        is_under_valgrind = sym IS_UNDER_VALGRIND,
        on_fault = sym on_fault,
        area = const offset_of!(ucontext_t, uc_mcontext.fpregs),
        first = const offset_of!(libc::_libc_fpstate, _xmm),
    );
}

extern "C-unwind" fn on_fault(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel made both for this handler alone.
    let (info, context) = unsafe { (&mut *info, &mut *context.cast::<ucontext_t>()) };
    let (errno, was_sent) = (Errno::last_raw(), info.si_code <= 0);
    // SAFETY: a fault has an address.
    let is_ours = !was_sent && handle(number, unsafe { info.si_addr() } as u64, context);
    Errno::set_raw(errno);
    if !is_ours {
        pass_on(number, info, context, was_sent);
    }
}

/// Deals with a fault if it is the emulator's, and tells whether it was.
fn handle(number: c_int, address: u64, context: &mut ucontext_t) -> bool {
    let instruction = &mut context.uc_mcontext.gregs[REG_RIP as usize];
    if let Some(next) = memory::recovery_point(*instruction as u64) {
        *instruction = next as i64;
        return true;
    }
    number == DOORBELL_SIGNAL as c_int && doorbell::handle(address, context)
}

/// Does what the kernel would have done without the emulator.
#[inline(never)]
fn pass_on(number: c_int, info: &mut siginfo_t, context: &mut ucontext_t, was_sent: bool) {
    let default = action(SIG_DFL, 0);
    let mut wanted = exchange(number, None);
    if wanted.sa_flags & libc::SA_RESETHAND != 0 {
        exchange(number, Some(default));
    }
    match wanted.sa_sigaction {
        SIG_IGN if was_sent => {}
        SIG_DFL | SIG_IGN => {
            // A real fault happens again on return, with its own address in the core dump.
            install(number, Some(default));
            if was_sent {
                // SAFETY: no memory is involved.
                unsafe { libc::raise(number) };
            }
        }
        // SAFETY: the set is initialised, and the program gave the address as a handler. One that
        // takes only a number ignores the rest.
        handler => unsafe {
            type Handler = extern "C-unwind" fn(c_int, &mut siginfo_t, &mut ucontext_t);
            if wanted.sa_flags & libc::SA_NODEFER == 0 {
                libc::sigaddset(&mut wanted.sa_mask, number);
            }
            change_mask(libc::SIG_SETMASK, &context.uc_sigmask);
            change_mask(libc::SIG_BLOCK, &without_doorbells(wanted.sa_mask));
            mem::transmute::<sighandler_t, Handler>(handler)(number, info, context);
        },
    }
}

/// Sets the program's action for a fault if `new` is one, and returns the action before.
fn exchange(number: c_int, new: Option<Action>) -> Action {
    let _whole = Uninterrupted::new();
    match (&mut *lock(&PROGRAM_ACTIONS), index_of_fault(number)) {
        (Some(kept), Some(index)) => {
            let before = kept[index];
            kept[index] = new.unwrap_or(before);
            before
        }
        _ => install(number, new),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: each pointer is null or to an action.
    unsafe {
        let new = new.as_ref().copied();
        if index_of_fault(number).is_none() {
            // Other handlers may ring doorbells too.
            let new = new.map(|new| Action { sa_mask: without_doorbells(new.sa_mask), ..new });
            return next::sigaction(number, or_null(&new), old);
        }
        let before = exchange(number, new);
        if !old.is_null() {
            old.write(before);
        }
    }
    0
}

aliases! {
    bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t = signal(number, handler);
    sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t
        = __sysv_signal(number, handler);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    match index_of_fault(number) {
        Some(_) => exchange(number, Some(action(handler, libc::SA_RESTART))).sa_sigaction,
        // SAFETY: the arguments are the caller's.
        None => unsafe { next::signal(number, handler) },
    }
}

/// What `signal` means in a program compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    let new = action(handler, libc::SA_RESETHAND | libc::SA_NODEFER);
    let mut old = action(libc::SIG_ERR, 0);
    // SAFETY: both pointers are to actions, and the handler is the caller's.
    unsafe { sigaction(number, &new, &mut old) };
    old.sa_sigaction
}
