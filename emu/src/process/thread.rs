//! Where the emulator's work runs: on threads of its own, and on the program's.

use std::ffi::{CString, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::{Arc, Barrier};

use nix::Result;
use nix::errno::Errno;

use super::sync::Uninterrupted;
use super::{checkers, stack};

unsafe extern "C-unwind" {
    // Cancelling a thread unwinds out of this call.
    fn recv(socket: c_int, buffer: *mut u8, length: usize, flags: c_int) -> isize;
}

/// Runs `work` as a system call runs: [`Uninterrupted`], and on a stack that is not the caller's.
pub fn as_kernel<T>(work: impl FnOnce() -> T) -> T {
    let _whole = Uninterrupted::new();
    stack::run(work)
}

/// Starts a thread that takes none of the program's signals, and waits until it runs.
///
/// `std::thread` would need the dynamic loader's lock, which a library's constructor holds.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    type Life = Box<dyn FnOnce() + Send>;
    extern "C" fn live(life: *mut c_void) -> *mut c_void {
        let _for_life = checkers::Unordered::new();
        // SAFETY: `spawn` gave up this box for this one call.
        stack::run(unsafe { *Box::from_raw(life.cast::<Life>()) });
        ptr::null_mut()
    }
    let _inherited = Uninterrupted::new();
    let name = CString::new(name).expect("a thread's name is text");
    let started = Arc::new(Barrier::new(2));
    let in_thread = Arc::clone(&started);
    let life: Life = Box::new(move || {
        let _ = nix::sys::prctl::set_name(&name);
        ask_for_short_slices();
        checkers::keep_thread_reachable();
        in_thread.wait();
        work();
    });
    let mut thread = 0;
    // SAFETY: `live` takes the box, and the thread's id is used only once it has been written.
    unsafe {
        let life = Box::into_raw(Box::new(life)).cast();
        let error = libc::pthread_create(&mut thread, ptr::null(), live, life);
        assert!(error == 0, "the emulator cannot start a thread: {}", Errno::from_raw(error));
        libc::pthread_detach(thread);
    }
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
