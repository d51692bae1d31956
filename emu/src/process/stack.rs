//! The emulator's own stacks. The program's may be a small thread's, or a coroutine's.

use std::cell::Cell;
use std::ptr;
use std::sync::Mutex;

use super::checkers;
use super::memory::PAGE_BYTES;
use super::sync::{Uninterrupted, lock};

const STACK_BYTES: usize = 1 << 20;

/// The bottoms of the stacks that no thread is on.
pub static IDLE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    static IS_ON_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` on a stack of ours. The thread must have the program's signals blocked.
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    switch(&mut || result = work.take().map(|work| work()));
    result.expect("the work was done")
}

#[inline(never)]
fn switch(work: &mut dyn FnMut()) {
    if IS_ON_OURS.replace(true) {
        return work();
    }
    let bottom = take();
    // SAFETY: the stack is aligned, and this thread's alone until it is given back. A panic in the
    // work ends the process at psm's `extern` frame, so nothing unwinds through the switch.
    unsafe { psm::on_stack(bottom as *mut u8, STACK_BYTES - 16, work) };
    lock(&IDLE).push(bottom);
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
        bottom
    })
}
