//! DPM windows, and who may write a burst into each.
//!
//! The words of a burst do not name their queue, so a thread owns a window from the header to the
//! last fence. Claiming one costs an atomic instruction, so the first threads each keep theirs, up
//! to half of the windows. The last window is never kept or reserved.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use qedr_hsi::DPM_WINDOW_STRIDE;

use super::Burst;
use crate::dma::Pages;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicPtr, AtomicUsize};
use crate::sync::{Held, Sharing, SpinLock};

/// The NIC collects only about 8 bursts at a time.
const MAX_WINDOWS: usize = 16;

/// Never 0, and no two live threads have the same. A new thread may get an ended one's.
#[inline(always)]
fn this_thread() -> usize {
    let thread;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, the thread's control block starts with its own address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, pure, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: no preconditions.
    unsafe {
        thread = libc::pthread_self() as usize;
    }
    thread
}

/// A cache line each, or threads in different windows would slow each other.
#[derive(Default)]
#[repr(align(64))]
struct Window {
    lock: SpinLock,
    /// The thread that holds the lock for good, or 0.
    keeper: AtomicUsize,
}

pub struct DoorbellPage {
    pages: Pages,
    windows: Box<[Window]>,
}

impl DoorbellPage {
    pub fn new(pages: Pages, windows: usize) -> Arc<Self> {
        let count = windows.min(pages.bytes() / DPM_WINDOW_STRIDE).clamp(1, MAX_WINDOWS);
        Arc::new(Self { pages, windows: (0..count).map(|_| Window::default()).collect() })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// Takes a window out of common use.
    pub fn reserve_window(self: &Arc<Self>) -> Option<ReservedWindow> {
        let (index, held) = (0..self.windows.len() - 1).rev().find_map(|at| self.claim(at))?;
        std::mem::forget(held);
        Some(ReservedWindow { page: self.clone(), index })
    }

    /// The window that `thread` keeps, or may keep from now on.
    fn keep_window(&self, thread: usize) -> Option<usize> {
        let mut windows = self.windows.iter().take(self.windows.len() / 2);
        windows.clone().position(|window| window.keeper.load(Relaxed) == thread).or_else(|| {
            windows.position(|window| {
                let is_free = window.keeper.load(Relaxed) == 0;
                let Some(held) = is_free.then(|| window.lock.try_lock()).flatten() else {
                    return false;
                };
                std::mem::forget(held);
                window.keeper.store(thread, Relaxed);
                true
            })
        })
    }

    fn claim(&self, index: usize) -> Option<(usize, Held<'_>)> {
        Some((index, self.windows.get(index)?.lock.try_lock()?))
    }

    /// `index` is that of one of `windows`.
    fn address(&self, index: usize) -> NonNull<u64> {
        // SAFETY: `new` allowed no more windows than fit the pages, and any page holds window 0.
        unsafe { self.pages.start().add(index * DPM_WINDOW_STRIDE) }.cast()
    }
}

/// A window that belongs to one thread domain.
pub struct ReservedWindow {
    page: Arc<DoorbellPage>,
    index: usize,
}

impl Drop for ReservedWindow {
    fn drop(&mut self) {
        if let Some(window) = self.page.windows.get(self.index) {
            window.lock.unlock();
        }
    }
}

/// One send queue's way to a window. The queue's lock guards it.
pub struct Windows {
    /// A window of `page` that needs no claim, if it is reserved or `keeper` is the caller.
    known: AtomicPtr<u64>,
    keeper: AtomicUsize,
    reserved: Option<Arc<ReservedWindow>>,
    page: Arc<DoorbellPage>,
}

impl Windows {
    pub fn new(page: &Arc<DoorbellPage>, reserved: Option<Arc<ReservedWindow>>) -> Self {
        let known = reserved.as_ref().map(|window| window.page.address(window.index));
        let known = AtomicPtr::new(known.unwrap_or(page.address(0)).as_ptr());
        Self { known, keeper: AtomicUsize::new(0), reserved, page: page.clone() }
    }

    /// Never waits: without a window the caller rings the plain doorbell.
    #[inline(always)]
    pub fn open(&self, sharing: Sharing) -> Option<Burst<'_>> {
        let is_known = sharing == Sharing::OneThread && self.reserved.is_some()
            || self.keeper.load(Relaxed) == this_thread();
        let (window, held) = if is_known { (self.known.load(Relaxed), None) } else { self.find() };
        // SAFETY: the window is one of a page that `self` keeps alive.
        (is_known || !window.is_null())
            .then(|| unsafe { Burst::new(NonNull::new_unchecked(window), held) })
    }

    /// Null if none is free. A pair is returned in registers.
    #[cold]
    #[inline(never)]
    fn find(&self) -> (*mut u64, Option<Held<'_>>) {
        let (page, thread) = (&*self.page, this_thread());
        if self.reserved.is_none()
            && let Some(index) = page.keep_window(thread)
        {
            self.known.store(page.address(index).as_ptr(), Relaxed);
            self.keeper.store(thread, Relaxed);
            return (page.address(index).as_ptr(), None);
        }
        let claimed = (0..page.windows.len()).rev().find_map(|index| page.claim(index));
        claimed.map_or((ptr::null_mut(), None), |(index, held)| {
            (page.address(index).as_ptr(), Some(held))
        })
    }
}
