//! The doorbell page's DPM windows, and who may write a burst into each.
//!
//! A burst is several stores, of which only the first names its queue. If two threads wrote into
//! one window at once, the NIC could join halves of two bursts (`qed_db_rec_flush_queue`, in Linux's
//! `qed/qed_int.c`, guards against just that). So the page has a window for each CPU
//! (`qed_hw_init_dpi_size`), and a thread owns one from a burst's first store to its last fence.
//!
//! Claiming a window costs an atomic instruction. So the first threads each keep theirs, up to half
//! of the windows. The last window is never kept or reserved.

use std::ptr::NonNull;

use qedr_hsi::DPM_WINDOW_STRIDE;

use super::pages::Pages;
use crate::os::cpu::atomic::AtomicUsize;
use crate::os::cpu::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::os::cpu::this_thread;
use crate::os::error::Result;
use crate::os::heap::Shared;

/// The NIC collects only about 8 bursts at a time.
const MAX_WINDOWS: usize = 16;

const FREE: usize = 0;
/// For one burst, or by a thread domain.
const CLAIMED: usize = 1;

/// [`FREE`], [`CLAIMED`], or the thread that keeps the window. A cache line each, or threads in
/// different windows would slow each other.
#[repr(align(64))]
struct Owner(AtomicUsize);

impl Owner {
    fn try_become(&self, owner: usize) -> bool {
        self.0.load(Relaxed) == FREE
            && self.0.compare_exchange(FREE, owner, Acquire, Relaxed).is_ok()
    }
}

/// Frees a window on drop.
struct WindowClaim<'a>(&'a Owner);

impl Drop for WindowClaim<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(FREE, Release);
    }
}

/// Write-combining and write-only. All the queues of a context share its registers.
pub struct DoorbellPage {
    pages: Pages,
    count: usize,
    windows: [Owner; MAX_WINDOWS],
}

impl DoorbellPage {
    pub fn new(pages: Pages, windows: usize) -> Result<Shared<Self>> {
        let count = windows.min(pages.bytes() / DPM_WINDOW_STRIDE).clamp(1, MAX_WINDOWS);
        let free = |_| Owner(AtomicUsize::new(FREE));
        Shared::new(Self { pages, count, windows: std::array::from_fn(free) })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// The window that `thread` keeps, or may keep from now on.
    fn keep_window(&self, thread: usize) -> Option<usize> {
        let mut windows = self.windows.iter().take(self.count / 2);
        let kept = windows.clone().position(|window| window.0.load(Relaxed) == thread);
        kept.or_else(|| windows.position(|window| window.try_become(thread)))
    }

    /// The highest free window below `end`.
    fn claim(&self, end: usize) -> Option<(usize, WindowClaim<'_>)> {
        let mut windows = self.windows.iter().enumerate().take(end).rev();
        let (index, window) = windows.find(|(_, window)| window.try_become(CLAIMED))?;
        Some((index, WindowClaim(window)))
    }

    fn address(&self, index: usize) -> NonNull<u64> {
        // SAFETY: `new` counted no more windows than fit the pages, and any page holds window 0.
        unsafe { self.pages.start().add(index.min(self.count - 1) * DPM_WINDOW_STRIDE) }.cast()
    }
}

/// A window that belongs to one thread domain.
pub struct ReservedWindow {
    page: Shared<DoorbellPage>,
    index: usize,
}

impl ReservedWindow {
    /// Takes a window out of common use, if one can be spared.
    pub fn new(page: &Shared<DoorbellPage>) -> Option<Self> {
        let (index, claim) = page.claim(page.count - 1)?;
        std::mem::forget(claim);
        Some(Self { page: page.clone(), index })
    }
}

impl Drop for ReservedWindow {
    fn drop(&mut self) {
        drop(self.page.windows.get(self.index).map(WindowClaim));
    }
}

/// The sole right to [`DPM_WINDOW_STRIDE`] aligned, mapped bytes, for one burst.
pub struct Window<'a> {
    pub(super) start: NonNull<u64>,
    _claim: Option<WindowClaim<'a>>,
}

/// One send queue's way to a window.
pub struct Windows {
    /// A window that needs no claim, if `keeper` is the caller.
    known: NonNull<u64>,
    keeper: usize,
    reserved: Option<Shared<ReservedWindow>>,
    page: Shared<DoorbellPage>,
}

// SAFETY: `known` points into a page that this keeps alive, and `open` checks whose it is.
unsafe impl Send for Windows {}

impl Windows {
    pub fn common(page: &Shared<DoorbellPage>) -> Self {
        Self { known: page.address(0), keeper: 0, reserved: None, page: page.clone() }
    }

    /// # Safety
    /// The queues that share `window` take turns to post.
    pub unsafe fn reserved(window: &Shared<ReservedWindow>) -> Self {
        Self { reserved: Some(window.clone()), ..Self::common(&window.page) }
    }

    /// Never waits: without a window the caller rings the plain doorbell.
    #[inline(always)]
    pub fn open(&mut self) -> Option<Window<'_>> {
        if self.keeper == this_thread() {
            return Some(Window { start: self.known, _claim: None });
        }
        let (start, claim) = self.find();
        Some(Window { start: start?, _claim: claim })
    }

    /// Finds a window for this thread: its thread domain's, one that it keeps, or else one claimed for this burst.
    #[cold]
    #[inline(never)]
    fn find(&mut self) -> (Option<NonNull<u64>>, Option<WindowClaim<'_>>) {
        let page = &*self.page;
        let reserved = self.reserved.as_ref().map(|window| window.index);
        if let Some(index) = reserved.or_else(|| page.keep_window(this_thread())) {
            (self.known, self.keeper) = (page.address(index), this_thread());
            return (Some(self.known), None);
        }
        page.claim(page.count).map(|(index, claim)| (page.address(index), claim)).unzip()
    }
}
