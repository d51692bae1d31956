//! How a verb's result reaches C.
//!
//! A verb that creates something returns it, or NULL with `errno` set. Any other returns 0 or a
//! positive errno. Neither a panic nor a cancellation may unwind a verb that is half done.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::os::cancellation;
use crate::os::error::{Error, Refusal, Result, require};
use crate::os::log::{self, Level};

pub const UNKNOWN_MASK: &str = "unsupported comp_mask bits";
pub const NULL_ARGUMENT: Error = Error::invalid("a required argument is NULL");

pub fn only_known(mask: impl Into<u64>, known: u32, reason: &'static str) -> Result<()> {
    require(mask.into() & !u64::from(known) == 0, Error::unsupported(reason))
}

/// Logs why `verb` failed, sets `errno`, and returns it.
#[cold]
#[inline(never)]
pub fn refused(verb: &str, error: Error) -> c_int {
    log::write(Level::Error, format_args!("{verb}: {error}"));
    set_errno(error.errno);
    error.errno
}

/// The same. Being `extern "C"` tells the compiler that it never unwinds, so the data path needs no
/// code for unwinding. With such code, a thread that was cancelled there would abort the process.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
pub extern "C" fn refused_on_data_path(verb: &str, refusal: Refusal) -> c_int {
    refused(verb, refusal.into())
}

pub fn set_errno(errno: c_int) {
    // SAFETY: each thread has its own errno.
    unsafe { *libc::__errno_location() = errno };
}

/// Keeps panics inside `work`, and `pthread_cancel` out of it.
pub fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let bug = Error { errno: libc::EIO, reason: "internal error" };
    cancellation::postponed(|| catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(bug)))
}

/// Runs a control verb that returns 0 or an errno.
pub fn status(verb: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    cancellation::point();
    status_of(verb, contain(work))
}

/// As [`status`], for a verb that lets itself be cancelled between steps that it [`contain`]s.
pub fn status_of(verb: &str, result: Result<()>) -> c_int {
    result.map_or_else(|error| refused(verb, error), |()| 0)
}

/// Runs a control verb that returns an object, or NULL and `errno`.
pub fn created<T>(verb: &str, work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    cancellation::point();
    contain(work).unwrap_or_else(|error| {
        refused(verb, error);
        std::ptr::null_mut()
    })
}
