//! The one owner of mapped memory.

use std::ffi::{CStr, c_int};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::error::{Error, Result};

pub fn page_size() -> usize {
    // SAFETY: `sysconf` takes any name, and touches no memory of ours.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether `fork` gives the child copies of the pages that are pinned for a device, as it does from
/// Linux 5.12 on (`copy_present_page`, in `mm/memory.c`).
///
/// An older kernel leaves private pages copy-on-write. The parent's next store to a ring would move
/// it to a new page, while the NIC kept the old one. Shared pages are never copied, so rings are
/// shared there. Either way a child has every ring mapped, as it has with the stock provider.
fn copies_pinned_pages() -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        // SAFETY: zeros are a valid `utsname`, and each name ends in NUL whether or not it is filled.
        let is_recent = unsafe {
            let mut names = std::mem::zeroed();
            libc::uname(&mut names);
            let release = CStr::from_ptr(names.release.as_ptr()).to_str().unwrap_or_default();
            release.split('.').map_while(|number| number.parse::<u32>().ok()).ge([5, 12])
        };
        ANSWER.store(is_recent.into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// One or more whole pages. They are reached by raw pointers only, as the NIC uses them too.
pub struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, and `Pages` itself never touches its contents.
unsafe impl Send for Pages {}
// SAFETY: `&Pages` gives out only raw pointers.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `bytes` of zeros.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let sharing = if copies_pinned_pages() { libc::MAP_PRIVATE } else { libc::MAP_SHARED };
        Self::map(bytes, protection, sharing | libc::MAP_ANONYMOUS, -1, 0)
    }

    /// What the kernel offers under `key`. Write-only, because early kernels refuse `PROT_READ`.
    pub(crate) fn from_kernel(device: RawFd, key: u64, bytes: usize) -> Result<Self> {
        Self::map(bytes, libc::PROT_WRITE, libc::MAP_SHARED, device, key as libc::off_t)
    }

    fn map(bytes: usize, protection: c_int, flags: c_int, fd: RawFd, at: i64) -> Result<Self> {
        let bytes = bytes.next_multiple_of(page_size());
        // SAFETY: a mapping at an address of the kernel's choice replaces nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, at) };
        match NonNull::new(start.cast()) {
            Some(mapped) if start != libc::MAP_FAILED => Ok(Self { start: mapped, bytes }),
            _ => Err(Error::last("mmap failed")),
        }
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The start, as the kernel takes it.
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The `T` at `offset`, if that is aligned and inside.
    pub fn field<T>(&self, offset: usize) -> Option<NonNull<T>> {
        let fits = offset.is_multiple_of(align_of::<T>())
            && offset.checked_add(size_of::<T>())? <= self.bytes;
        // SAFETY: the offset is inside the mapping.
        fits.then(|| unsafe { self.start.add(offset) }.cast())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: every pointer into the mapping lives in a struct that owns or borrows `self`.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
