//! The emulator's own stacks. The program's may be a small thread's, or a coroutine's.

use std::arch::global_asm;
use std::cell::Cell;
use std::ptr;
use std::sync::Mutex;

use super::checkers;
use super::memory::PAGE_BYTES;
use super::sync::{Uninterrupted, lock};

const STACK_BYTES: usize = 1 << 20;

/// The tops of the stacks that no thread is on.
pub static IDLE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    static IS_ON_OURS: Cell<bool> = const { Cell::new(false) };
}

// The frame is described, so that a backtrace goes on into the program's stack.
global_asm!(
    ".globl qedr_emu_call_on",
    ".hidden qedr_emu_call_on",
    "qedr_emu_call_on:",
    ".cfi_startproc",
    "    push rbp",
    ".cfi_def_cfa_offset 16",
    ".cfi_offset rbp, -16",
    "    mov rbp, rsp",
    ".cfi_def_cfa_register rbp",
    "    mov rsp, rdx",
    "    call rsi",
    "    mov rsp, rbp",
    "    pop rbp",
    ".cfi_def_cfa rsp, 8",
    "    ret",
    ".cfi_endproc",
);

unsafe extern "C" {
    fn qedr_emu_call_on(argument: *mut (), function: extern "C" fn(*mut ()), top: usize);
}

/// Runs `work` on a stack of ours. The thread must have the program's signals blocked.
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    switch(&mut || result = work.take().map(|work| work()));
    result.expect("the work was done")
}

#[inline(never)]
fn switch(mut work: &mut dyn FnMut()) {
    extern "C" fn enter(work: *mut ()) {
        // SAFETY: it is the reference below, which outlives this call.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    if IS_ON_OURS.replace(true) {
        return work();
    }
    let top = take();
    // SAFETY: the stack is aligned, and this thread's alone until it is given back.
    unsafe { qedr_emu_call_on((&raw mut work).cast(), enter, top) };
    lock(&IDLE).push(top);
    IS_ON_OURS.set(false);
}

fn take() -> usize {
    let _whole = Uninterrupted::new();
    let idle = lock(&IDLE).pop();
    idle.unwrap_or_else(|| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: the kernel chooses the address, and the guard page is in the new mapping.
        let bottom = unsafe {
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            let bottom = libc::mmap(ptr::null_mut(), STACK_BYTES, rights, flags, -1, 0);
            assert!(bottom != libc::MAP_FAILED, "the emulator has no memory for a stack");
            libc::mprotect(bottom, PAGE_BYTES as usize, libc::PROT_NONE);
            bottom as usize
        };
        checkers::announce_stack(bottom..bottom + STACK_BYTES);
        bottom + STACK_BYTES - 16
    })
}
