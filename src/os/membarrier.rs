//! A fence in two unequal halves.
//!
//! Two threads that each store and then load need a fence between the two steps, or each may miss
//! the other's store. With the `membarrier` system call, the side that comes rarely has the kernel
//! run that fence on every CPU of the process. The side that comes often then pays nothing.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use super::cpu::atomic::fence;
use super::wait::sleep;

/// Far longer than any CPU keeps a store to itself.
const STORE_DRAIN_NANOSECONDS: u32 = 1_000_000;

fn membarrier(command: c_int) -> libc::c_long {
    // SAFETY: the call takes three integers, and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

/// False on a kernel before 4.14, and under a seccomp filter that refuses the call.
pub fn is_offered() -> bool {
    let wanted = libc::c_long::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    cfg!(loom) || membarrier(libc::MEMBARRIER_CMD_QUERY).max(0) & wanted != 0
}

/// Registers the process. That takes milliseconds, so it waits until a fence is first needed.
pub fn prepare() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(cfg!(loom));
    if !IS_REGISTERED.load(Relaxed) {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
        IS_REGISTERED.store(true, Relaxed);
    }
}

#[inline(always)]
pub fn light_fence() {
    if cfg!(loom) { fence(SeqCst) } else { compiler_fence(SeqCst) }
}

pub fn heavy_fence() {
    fence(SeqCst);
    prepare();
    if !cfg!(loom) && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0 {
        // A filter has come since the lock was made, and its users already do without a fence.
        // Several naps, as a signal can cut one short.
        (0..10).for_each(|_| sleep(STORE_DRAIN_NANOSECONDS));
    }
}
