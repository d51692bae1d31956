//! Life inside someone else's process: its libc calls, signals, memory, threads and forks.
//!
//! All of the emulator's unsafe code is here.
#![allow(unsafe_code)]

mod files;
mod fork;
mod interface;
pub mod memory;
mod next;
pub mod plain;
pub mod provider;
pub mod signals;
mod store;
pub mod trap;

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Barrier};
use std::{panic, ptr, thread};

use nix::Result;
use nix::errno::Errno;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    // Cancelling a thread unwinds out of this call.
    fn recv(socket: c_int, buffer: *mut u8, length: usize, flags: c_int) -> isize;
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    next::resolve_all();
    signals::unblock_faults();
    fork::watch();
    if !cfg!(test) {
        // Thread cancellation has to unwind through our frames, so a panic cannot be caught.
        panic::set_hook(Box::new(|panic| {
            eprintln!("qedr-emu: {panic}");
            std::process::abort();
        }));
    }
}

/// While it lives, this thread runs no signal handler and is not cancelled, as in a system call.
pub struct Uninterrupted {
    mask: libc::sigset_t,
    cancel_state: c_int,
}

impl Uninterrupted {
    pub fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut cancel_state = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
        Self { mask: signals::set_mask(&signals::all_but_faults()), cancel_state }
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        signals::set_mask(&self.mask);
        // SAFETY: the old state may be discarded.
        unsafe { pthread_setcancelstate(self.cancel_state, ptr::null_mut()) };
    }
}

/// Starts a thread that takes none of the program's signals, and waits until it runs.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    let _inherited = Uninterrupted::new();
    let started = Arc::new(Barrier::new(2));
    let in_thread = Arc::clone(&started);
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        ask_for_short_slices();
        in_thread.wait();
        work();
    });
    thread.expect("the emulator cannot start a thread");
    started.wait();
}

/// From Linux 6.12, such a thread preempts one that polls a CQ as soon as it wakes.
fn ask_for_short_slices() {
    // SAFETY: zeros are valid attributes, and each call is given the structure's size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0);
        attributes.sched_runtime = 100_000;
        libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
    }
}

/// Waits as the kernel does: it honours `O_NONBLOCK`, `SA_RESTART` and `pthread_cancel`.
pub fn wait_until_readable(socket: BorrowedFd) -> Result<()> {
    // SAFETY: the buffer is one writable byte.
    Errno::result(unsafe { recv(socket.as_raw_fd(), &mut 0, 1, libc::MSG_PEEK) }).map(drop)
}
