//! The program's memory, as a kernel or a NIC reaches it: a bad address is an error, not a crash.
//!
//! The addresses are ones that the program gave to the device, so no Rust value lives there.
//! The caller must be `Uninterrupted`, as the program may have blocked the signal of a fault.

use std::arch::global_asm;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use nix::Result;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::ftruncate;

use super::checkers;

pub const PAGE_BYTES: u64 = 4096;

// None of these touches the stack, so a fault in one can resume at `qedr_emu_failed`.
global_asm!(
    ".macro routine name",
    ".globl \\name",
    ".hidden \\name",
    "\\name:",
    ".endm",
    "routine qedr_emu_copy",
    "    mov rcx, rdx",
    "    rep movsb",
    "    mov eax, 1",
    "    ret",
    "routine qedr_emu_copy_word",
    "    mov rax, [rsi]",
    "    mov [rdi], rax",
    "    mov eax, 1",
    "    ret",
    "routine qedr_emu_exchange",
    "    mov rax, [rsi]",
    "    lock cmpxchg [rdi], rdx",
    "    mov [rsi], rax",
    "    mov eax, 1",
    "    ret",
    "routine qedr_emu_failed",
    "    xor eax, eax",
    "    ret",
);

unsafe extern "C" {
    fn qedr_emu_copy(to: *mut u8, from: *const u8, length: usize) -> bool;
    fn qedr_emu_copy_word(to: *mut u8, from: *const u8) -> bool;
    fn qedr_emu_exchange(at: *mut u8, old: *mut u64, new: u64) -> bool;
    fn qedr_emu_failed() -> bool;
}

/// Where to go on after a fault at `instruction`, if it is one of ours.
pub fn recovery_point(instruction: u64) -> Option<u64> {
    let (first, failed) = (qedr_emu_copy as *const () as u64, qedr_emu_failed as *const () as u64);
    (first..failed).contains(&instruction).then_some(failed)
}

fn check(succeeded: bool) -> Result<()> {
    succeeded.then_some(()).ok_or(Errno::EFAULT)
}

/// After an error, the bytes before the bad address have been read.
pub fn read(address: u64, into: &mut [u8]) -> Result<()> {
    // SAFETY: `into` has that length, and a fault is caught.
    let succeeded = unsafe { qedr_emu_copy(into.as_mut_ptr(), address as _, into.len()) };
    checkers::mark_initialised(into.as_ptr().addr(), into.len());
    check(succeeded)
}

pub fn bytes(address: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    read(address, &mut bytes).map(|()| bytes)
}

/// The last byte becomes visible last, which programs that poll their buffers rely on.
pub fn write(address: u64, from: &[u8]) -> Result<()> {
    let (most, last) = from.split_at(from.len().saturating_sub(1));
    write_value(address, most, most.len())?;
    write_value(address.wrapping_add(most.len() as u64), last, last.len())
}

/// Writes as much of `value` as fits in `room` bytes.
pub fn write_value<T: ?Sized>(address: u64, value: &T, room: usize) -> Result<()> {
    let length = room.min(size_of_val(value));
    // SAFETY: `value` has that length, and a fault is caught.
    check(unsafe { qedr_emu_copy(address as _, ptr::from_ref(value).cast(), length) })?;
    checkers::mark_initialised(address as usize, length);
    Ok(())
}

pub fn load(address: u64) -> Result<[u8; 8]> {
    let mut word = [0; 8];
    // SAFETY: `word` has eight bytes, and a fault is caught.
    check(unsafe { qedr_emu_copy_word(word.as_mut_ptr(), address as _) }).map(|()| word)
}

pub fn store(address: u64, word: [u8; 8]) -> Result<()> {
    // SAFETY: `word` has eight bytes, and a fault is caught.
    check(unsafe { qedr_emu_copy_word(address as _, word.as_ptr()) })
}

/// Returns what was there.
pub fn compare_exchange(address: u64, mut old: u64, new: u64) -> Result<u64> {
    // SAFETY: `old` is a word, and a fault is caught.
    check(unsafe { qedr_emu_exchange(address as _, &mut old, new) }).map(|()| old)
}

/// Touches every page, and so fails where pinning them would.
pub fn pin(address: u64, length: u64, writable: bool) -> Result<()> {
    let end = address.checked_add(length).filter(|_| length != 0).ok_or(Errno::EFAULT)?;
    (address - address % PAGE_BYTES..end).step_by(PAGE_BYTES as usize).try_for_each(|page| {
        if writable { compare_exchange(page, 0, 0).map(drop) } else { load(page).map(drop) }
    })
}

/// After `ibv_fork_init`, libibverbs keeps a region's pages from a child, with whatever shares the
/// first and the last. If that is a `FILE`, glibc's `fork` crashes in a process that has threads,
/// and the threads may be only ours.
pub fn leave_edges_to_children(address: u64, length: u64) {
    for edge in [address, address.wrapping_add(length)] {
        let page = edge - edge % PAGE_BYTES;
        if page != edge {
            // SAFETY: this advice changes no memory of this process.
            unsafe { libc::madvise(page as _, PAGE_BYTES as usize, libc::MADV_DOFORK) };
        }
    }
}

fn map(length: usize, rights: i32, flags: i32, file: i32) -> Result<NonNull<libc::c_void>> {
    // SAFETY: the kernel chooses the address, so no existing memory changes.
    let address = unsafe { libc::mmap(ptr::null_mut(), length, rights, flags, file, 0) };
    NonNull::new(address).filter(|_| address != libc::MAP_FAILED).ok_or_else(Errno::last)
}

/// Zeroed pages, for the program to unmap.
pub fn map_pages(length: usize) -> Result<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    map(length, libc::PROT_READ | libc::PROT_WRITE, flags, -1).map(|start| start.as_ptr() as u64)
}

/// Pages that raise SIGBUS. As on a card, `/proc/PID/maps` shows the NIC's node for them.
pub fn map_doorbells(length: usize, nic: usize) -> Result<u64> {
    let empty = memfd_create(&*format!("/dev/infiniband/uverbs{nic}"), MFdFlags::MFD_CLOEXEC)?;
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    map(length, rights, libc::MAP_SHARED, empty.as_raw_fd()).map(|start| start.as_ptr() as u64)
}

/// Counters that are the contents of `file`, and so outlive a process that is killed.
pub fn map_counters<const N: usize>(file: &File) -> Result<&'static [AtomicU64; N]> {
    let length = size_of::<[AtomicU64; N]>();
    ftruncate(file, length as i64)?;
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is aligned, long enough and never unmapped, and any bytes are counters.
    Ok(unsafe { map(length, rights, libc::MAP_SHARED, file.as_raw_fd())?.cast().as_ref() })
}
