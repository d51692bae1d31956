//! Life inside someone else's process: its memory, threads, signals and checking tools.
//!
//! A kernel and a NIC take none of a program's heap or stack, and no tool sees what they do. These
//! modules keep it so. All of the emulator's unsafe code is here and in `hooks`.
#![allow(unsafe_code)]

pub mod checkers;
pub mod heap;
pub mod memory;
pub mod plain;
pub mod provider;
pub mod stack;
mod sync;
mod thread;
pub mod trap;

use std::fmt;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;

pub use sync::{DOORBELL_SIGNAL, FAULTS, Uninterrupted, all_but_faults, change_mask, lock};
pub use thread::{as_kernel, spawn, wait_until_readable};

/// One write, so that the lines of several processes stay whole.
pub fn complain(message: fmt::Arguments) {
    let _ = io::stderr().write_all(format!("qedr-emu: {message}\n").as_bytes());
}

pub fn errno(error: io::Error) -> Errno {
    error.try_into().unwrap_or(Errno::EIO)
}

/// Makes an open `descriptor` refer to another file. It asks the kernel itself, past our hooks.
pub fn redirect(descriptor: RawFd, to: BorrowedFd) -> nix::Result<()> {
    // SAFETY: no memory is involved, and the descriptor stays open for whoever owns it.
    unsafe {
        let flags = Errno::result(libc::syscall(libc::SYS_fcntl, descriptor, libc::F_GETFD))?;
        let flags = if flags == 0 { 0 } else { libc::O_CLOEXEC };
        Errno::result(libc::syscall(libc::SYS_dup3, to.as_raw_fd(), descriptor, flags)).map(drop)
    }
}
