//! The doorbell page's DPM windows, and who may write a burst into each.
//!
//! The words of a burst do not name their queue, so a thread owns a window from the header to the
//! last fence. Claiming one costs an atomic instruction, so the first threads each keep theirs, up
//! to half of the windows. The last window is never kept or reserved.

use std::ptr::NonNull;

use qedr_hsi::DPM_WINDOW_STRIDE;

use super::cpu::atomic::AtomicUsize;
use super::cpu::atomic::Ordering::Relaxed;
use super::cpu::this_thread;
use super::heap::Shared;
use super::lock::{Held, LockWord, Users};
use super::pages::Pages;
use crate::error::Result;

/// The NIC collects only about 8 bursts at a time.
const MAX_WINDOWS: usize = 16;

/// A cache line each, or threads in different windows would slow each other.
#[repr(align(64))]
struct Ownership {
    lock: LockWord,
    /// The thread that holds the lock for good, or 0.
    keeper: AtomicUsize,
}

/// Write-combining and write-only. All the queues of a context share its registers.
pub struct DoorbellPage {
    pages: Pages,
    count: usize,
    windows: [Ownership; MAX_WINDOWS],
}

impl DoorbellPage {
    pub fn new(pages: Pages, windows: usize) -> Result<Shared<Self>> {
        let count = windows.min(pages.bytes() / DPM_WINDOW_STRIDE).clamp(1, MAX_WINDOWS);
        let free =
            |_| Ownership { lock: LockWord::new(Users::any_thread()), keeper: AtomicUsize::new(0) };
        Shared::new(Self { pages, count, windows: std::array::from_fn(free) })
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// The window that `thread` keeps, or may keep from now on.
    fn keep_window(&self, thread: usize) -> Option<usize> {
        let mut windows = self.windows.iter().take(self.count / 2);
        windows.clone().position(|window| window.keeper.load(Relaxed) == thread).or_else(|| {
            windows.position(|window| {
                let is_free = window.keeper.load(Relaxed) == 0;
                let Some(held) = is_free.then(|| window.lock.try_take()).flatten() else {
                    return false;
                };
                std::mem::forget(held);
                window.keeper.store(thread, Relaxed);
                true
            })
        })
    }

    /// The highest free window below `end`.
    fn claim(&self, end: usize) -> Option<(usize, Held<'_>)> {
        let mut windows = self.windows.iter().enumerate().take(end).rev();
        windows.find_map(|(index, window)| Some((index, window.lock.try_take()?)))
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
        let (index, held) = page.claim(page.count - 1)?;
        std::mem::forget(held);
        Some(Self { page: page.clone(), index })
    }
}

impl Drop for ReservedWindow {
    fn drop(&mut self) {
        if let Some(window) = self.page.windows.get(self.index) {
            window.lock.release();
        }
    }
}

/// The sole right to [`DPM_WINDOW_STRIDE`] aligned, mapped bytes, for one burst.
pub struct Window<'a> {
    pub(super) start: NonNull<u64>,
    _held: Option<Held<'a>>,
}

/// One send queue's way to a window.
pub struct Windows {
    /// A window that needs no claim, if it is reserved or `keeper` is the caller.
    known: NonNull<u64>,
    keeper: usize,
    reserved: Option<Shared<ReservedWindow>>,
    page: Shared<DoorbellPage>,
}

// SAFETY: `known` points into a page that this keeps alive, and `open` checks whose it is.
unsafe impl Send for Windows {}

impl Windows {
    pub fn new(page: &Shared<DoorbellPage>, reserved: Option<Shared<ReservedWindow>>) -> Self {
        let known = reserved.as_ref().map(|window| window.page.address(window.index));
        Self { known: known.unwrap_or(page.address(0)), keeper: 0, reserved, page: page.clone() }
    }

    #[inline(always)]
    fn is_known(&self) -> bool {
        self.keeper == this_thread() || self.reserved.is_some()
    }

    /// The window, if it needs no claim.
    #[inline(always)]
    pub fn open_known(&mut self) -> Option<Window<'_>> {
        self.is_known().then_some(Window { start: self.known, _held: None })
    }

    /// Never waits: without a window the caller rings the plain doorbell.
    #[inline(always)]
    pub fn open(&mut self) -> Option<Window<'_>> {
        if self.is_known() {
            return self.open_known();
        }
        let (start, held) = self.find();
        Some(Window { start: start?, _held: held })
    }

    /// A pair is returned in registers.
    #[cold]
    #[inline(never)]
    fn find(&mut self) -> (Option<NonNull<u64>>, Option<Held<'_>>) {
        let page = &*self.page;
        if let Some(index) = page.keep_window(this_thread()) {
            (self.known, self.keeper) = (page.address(index), this_thread());
            return (Some(self.known), None);
        }
        page.claim(page.count).map(|(index, held)| (page.address(index), held)).unzip()
    }
}
