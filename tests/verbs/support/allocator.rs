//! Counts the allocations of every library in this process, and makes one fail. The tests' own
//! allocations go round it.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ffi::{c_int, c_void};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static DOOMED: Cell<u64> = const { Cell::new(0) };
}

/// This thread's so far.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// Fails this thread's `nth` allocation from now: 1 is the next, and 0 cancels.
pub fn fail_allocation(nth: u64) {
    DOOMED.set(allocations() + nth);
}

/// Takes the place of glibc's functions.
macro_rules! counted {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),*) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            ALLOCATIONS.set(allocations() + 1);
            // SAFETY: the real function has the same contract, and errno is this thread's.
            unsafe {
                if allocations() == DOOMED.get() {
                    *libc::__errno_location() = libc::ENOMEM;
                    return std::ptr::null_mut();
                }
                $real($($argument),*)
            }
        }
    )*};
}

counted! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(block: *mut c_void, size: usize);
    memalign = __libc_memalign(alignment: usize, size: usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: the caller gives a place for the result.
    unsafe {
        *out = memalign(alignment, size);
        if (*out).is_null() { libc::ENOMEM } else { 0 }
    }
}

struct Uncounted;

#[global_allocator]
static UNCOUNTED: Uncounted = Uncounted;

// SAFETY: glibc's allocator keeps the contract.
unsafe impl GlobalAlloc for Uncounted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout's alignment is a power of two.
        unsafe { __libc_memalign(layout.align(), layout.size()).cast() }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: `alloc` made the block.
        unsafe { libc::free(block.cast()) }
    }
}
