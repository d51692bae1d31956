//! Running code one instruction at a time.
#![allow(unsafe_code)]

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{fs, mem, ptr};

const TRAP_FLAG: i32 = 1 << 8;

/// Is given the address of the next instruction, and tells whether to go on stepping.
type Observer<'a> = &'a mut dyn FnMut(*const u8) -> bool;

thread_local!(static OBSERVER: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) });

extern "C" fn after_instruction(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the context, and `step_while` lends its observer while it steps.
    unsafe {
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        if !(*OBSERVER.get().cast::<Observer>())(registers[libc::REG_RIP as usize] as *const u8) {
            registers[libc::REG_EFL as usize] &= !i64::from(TRAP_FLAG);
        }
    }
}

/// Calls `observer` before each instruction of `action`, in a signal handler, until it says false.
pub fn step_while(mut observer: Observer, action: impl FnOnce()) {
    OBSERVER.set((&raw mut observer).cast());
    // SAFETY: the handler is in place while the flag is set.
    unsafe {
        let sa_sigaction = after_instruction as *const () as usize;
        let handler = libc::sigaction { sa_sigaction, sa_flags: libc::SA_SIGINFO, ..mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGTRAP, &handler, ptr::null_mut()), 0);
        asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
        action();
        asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG);
    }
}

/// Gives `observer` the address of each instruction of `action`, in a signal handler.
pub fn step_through(observer: fn(*const u8), action: impl FnOnce()) {
    let mut to_the_end = |next| {
        observer(next);
        true
    };
    step_while(&mut to_the_end, action);
}

/// The addresses of the instructions of the provider that is loaded: ours, or else stock.
pub fn provider_code() -> Range<usize> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code_of = |file| maps.lines().find(|map| map.contains("r-xp") && map.contains(file));
    let code = code_of("/libqedr_rs.so").or_else(|| code_of("/libqedr-rdmav"));
    let mut bounds = code.unwrap().split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
    bounds.next().unwrap().unwrap()..bounds.next().unwrap().unwrap()
}

/// The provider's own, as a measure of cost that no load on the machine changes.
pub fn instructions_of(action: impl FnOnce()) -> u64 {
    let (code, mut count) = (provider_code(), 0);
    let mut observer = |next: *const u8| {
        count += u64::from(code.contains(&next.addr()));
        true
    };
    step_while(&mut observer, action);
    count
}
