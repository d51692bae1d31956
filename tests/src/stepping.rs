//! Running code one instruction at a time.
#![allow(unsafe_code)]

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::{fs, mem, ptr};

thread_local!(static OBSERVER: Cell<fn(*const u8)> = const { Cell::new(|_| {}) });

extern "C" fn after_instruction(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the context.
    let registers = unsafe { (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    OBSERVER.get()(registers[libc::REG_RIP as usize] as *const u8);
}

/// Gives `observer` the address of each instruction of `action`, in a signal handler.
pub fn step_through(observer: fn(*const u8), action: impl FnOnce()) {
    const TRAP_FLAG: i32 = 1 << 8;
    OBSERVER.set(observer);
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

/// The provider's own, as a measure of cost that no load on the machine changes.
pub fn instructions_of(action: impl FnOnce()) -> u64 {
    thread_local! {
        static CODE: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
        static COUNT: Cell<u64> = const { Cell::new(0) };
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code = maps.lines().find(|map| map.contains("r-xp") && map.ends_with("libqedr_rs.so"));
    let mut bounds = code.unwrap().split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
    CODE.set((bounds.next().unwrap().unwrap(), bounds.next().unwrap().unwrap()));
    let count = |next: *const u8| {
        let (start, end) = CODE.get();
        COUNT.set(COUNT.get() + u64::from((start..end).contains(&next.addr())));
    };
    step_through(count, action);
    COUNT.take()
}
