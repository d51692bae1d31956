//! The C boundary.
//!
//! Every `unsafe fn` here has the contract of the verb that it implements: objects are live and
//! were made by this provider, and other pointers are valid for what the verb does with them.
//! Safety comments call that "the verb's contract".
#![allow(clippy::missing_safety_doc)]

mod control;
pub mod data;
mod loader;
pub mod object;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Result};
use crate::log::{self, Level};

/// Logs why `verb` failed, sets `errno`, and returns it.
#[cold]
#[inline(never)]
fn refused(verb: &str, error: Error) -> c_int {
    log::write(Level::Error, format_args!("{verb}: {error}"));
    set_errno(error.errno);
    error.errno
}

fn set_errno(errno: c_int) {
    // SAFETY: each thread has its own errno.
    unsafe { *libc::__errno_location() = errno };
}

fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let bug = Error { errno: libc::EIO, reason: "internal error" };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(bug))
}

/// Runs a control verb that returns 0 or an errno.
fn status(verb: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    contain(work).map_or_else(|error| refused(verb, error), |()| 0)
}

/// Runs a control verb that returns an object, or NULL and `errno`.
fn created<T>(verb: &str, work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    contain(work).unwrap_or_else(|error| {
        refused(verb, error);
        std::ptr::null_mut()
    })
}
