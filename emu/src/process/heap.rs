//! The emulator's own heap.
//!
//! A doorbell may ring while the program is inside `malloc`. The program may also count its
//! allocations, make them fail, or keep their pages from a forked child.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Mutex;

use dlmalloc::Dlmalloc;

use super::sync::{Uninterrupted, lock};

/// Enough that few runs map memory a second time.
const GROWTH_BYTES: usize = 4 << 20;

pub static HEAP: Mutex<Dlmalloc> = Mutex::new({
    let mut heap = Dlmalloc::new();
    assert!(heap.set_granularity(GROWTH_BYTES));
    heap
});

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: `Dlmalloc`'s methods have the contracts of these, and the lock admits one at a time.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let _whole = Uninterrupted::new();
        // SAFETY: the layout is the caller's.
        unsafe { lock(&HEAP).malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let _whole = Uninterrupted::new();
        // SAFETY: the caller had the block from this heap, with this layout.
        unsafe { lock(&HEAP).free(block, layout.size(), layout.align()) }
    }
}
