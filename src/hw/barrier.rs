//! Barriers between the CPU and the NIC. Rust's atomics order neither write-combined stores nor,
//! on Arm, accesses as seen from outside the CPUs.

#[cfg(all(target_arch = "x86_64", not(loom)))]
mod arch {
    use std::arch::asm;
    use std::sync::atomic::{Ordering, compiler_fence};

    #[inline(always)]
    pub fn fence_doorbells() {
        // SAFETY: a fence changes no register and no memory.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub fn before_publishing() {
        compiler_fence(Ordering::Release);
    }

    #[inline(always)]
    pub fn after_ownership() {
        compiler_fence(Ordering::Acquire);
    }
}

#[cfg(all(target_arch = "aarch64", not(loom)))]
mod arch {
    use std::arch::asm;

    #[inline(always)]
    pub fn fence_doorbells() {
        // SAFETY: a barrier changes no register and no memory.
        unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub fn before_publishing() {
        // SAFETY: a barrier changes no register and no memory.
        unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) }
    }

    #[inline(always)]
    pub fn after_ownership() {
        // SAFETY: a barrier changes no register and no memory.
        unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) }
    }
}

/// On POWER these fences are `sync`, `sync` and `lwsync`. s390x is here to test byte order only:
/// its PCI stores need special instructions, so the provider does not register there.
#[cfg(all(any(target_arch = "powerpc64", target_arch = "s390x"), not(loom)))]
mod arch {
    use std::sync::atomic::{Ordering, fence};

    #[inline(always)]
    pub fn fence_doorbells() {
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn before_publishing() {
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn after_ownership() {
        fence(Ordering::Acquire);
    }
}

/// A poster's doorbell causes the CQE that a poller reads. To loom, that is a pair of fences.
#[cfg(loom)]
mod arch {
    pub fn fence_doorbells() {
        loom::sync::atomic::fence(loom::sync::atomic::Ordering::SeqCst);
    }

    pub use {fence_doorbells as after_ownership, fence_doorbells as before_publishing};
}

/// Keeps the loads of a CQE's body after the load of its toggle bit.
pub use arch::after_ownership;
/// Makes earlier stores to memory visible to the NIC before later ones.
pub use arch::before_publishing;
/// Finishes all earlier stores, to memory and to the doorbell page, before any later one.
pub use arch::fence_doorbells;
