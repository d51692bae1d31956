//! Atomics, threads and hints. The model checker, loom, replaces the first two.

#[cfg(not(loom))]
pub use std::{hint::spin_loop, sync::atomic};

#[cfg(loom)]
pub use loom::{hint::spin_loop, sync::atomic};

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
pub fn unlikely() {}

/// Starts to load a cache line, on x86-64.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch takes any address and changes nothing, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// The address of this thread's control block, which is a multiple of 16 and not 0. No two live
/// threads have the same, but a new thread may get that of one which has ended.
#[cfg(not(loom))]
#[inline(always)]
pub fn this_thread() -> usize {
    let thread;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, the thread's control block starts with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, pure, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: by the ABI, this register holds the address.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, pure, nomem));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: `pthread_self` takes nothing and cannot fail.
    unsafe {
        // A block may be less aligned here. Each is far larger than 16 bytes, so they still differ.
        thread = libc::pthread_self() as usize & !15;
    }
    thread
}

#[cfg(loom)]
pub fn this_thread() -> usize {
    loom::thread_local!(static MARK: Box<u128> = Box::new(0));
    MARK.with(|mark| (&raw const **mark).addr())
}
