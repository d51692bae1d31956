//! The one owner of mapped memory.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};

use crate::os::error::{Error, Result};

pub fn page_size() -> usize {
    // SAFETY: `sysconf` takes any name, and touches no memory of ours.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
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
        let pages = Self::map(bytes, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)?;
        // After a fork, copy-on-write could move us to new pages while the NIC keeps the old.
        // SAFETY: the range is the mapping just made.
        match unsafe {
            libc::madvise(pages.start.as_ptr().cast(), pages.bytes, libc::MADV_DONTFORK)
        } {
            0 => Ok(pages),
            _ => Err(Error::last("madvise failed")),
        }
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
