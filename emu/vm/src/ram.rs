//! The guest's RAM, which QEMU and this process both map.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use qedr_nic::Unmapped;

/// All that fits below the PCI hole, so that a bus address is an offset. Only what the guest
/// touches is allocated.
pub const RAM_BYTES: usize = 3 << 30;

pub struct Ram {
    start: NonNull<AtomicU8>,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for Ram {}

impl Ram {
    /// Also gives the file for QEMU.
    pub fn new() -> io::Result<(Self, File)> {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(RAM_BYTES as u64)?;
        let length = const { NonZeroUsize::new(RAM_BYTES).unwrap() };
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory changes.
        let start = unsafe { mmap(None, length, rights, MapFlags::MAP_SHARED, &file, 0) }?;
        Ok((Self { start: start.cast() }, file))
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<&[AtomicU8], Unmapped> {
        // SAFETY: the mapping has this length while `self` lives, and atomics allow the guest to
        // change it meanwhile.
        let all = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), RAM_BYTES) };
        all.get(address as usize..).and_then(|rest| rest.get(..length)).ok_or(Unmapped)
    }

    pub fn word(&self, address: u64) -> Result<&AtomicU64, Unmapped> {
        let word = self.bytes(address, 8)?.as_ptr().cast::<AtomicU64>();
        // SAFETY: those bytes are mapped while `self` lives, and aligned. `Ram` is not `Sync`, so
        // accesses of different sizes in this process never race.
        word.is_aligned().then(|| unsafe { &*word }).ok_or(Unmapped)
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.start.cast(), RAM_BYTES) };
    }
}
