//! `QEDR_RS_STATS=FILE`: a line of JSON for each process, written when it exits.

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{process, ptr};

use super::environment::{open_to_append, untrusted_variable, write_line};
use super::log;
use crate::error::{Error, Result, require};
use crate::queue::counts::Count;

/// Absolute, as the program may change its directory.
static PATH: OnceLock<Option<&CStr>> = OnceLock::new();
/// The process whose counts these are. A forked child has a copy of its parent's.
static COUNTING_FOR: AtomicU32 = AtomicU32::new(0);

/// Whether sends are to be counted. If so, this process will write a line.
pub fn start() -> bool {
    let path = PATH.get_or_init(|| {
        let typed = untrusted_variable(c"QEDR_RS_STATS")?;
        // Opened now too, so that nobody learns of a mistake only at the end of a long run.
        let path = open_to_append(typed).and_then(|_| absolute(typed));
        path.inspect_err(|error| complain(typed, error)).ok()
    });
    if path.is_some() && ![0, process::id()].contains(&COUNTING_FOR.swap(process::id(), Relaxed)) {
        Count::clear_all();
    }
    path.is_some()
}

/// On the heap and never freed, as a thread's stack may have no room for a path.
fn absolute(typed: &CStr) -> Result<&'static CStr> {
    let path;
    // SAFETY: every string ends in NUL. libc allocates both results, and only `directory` is freed.
    unsafe {
        if typed.to_bytes().starts_with(b"/") {
            path = libc::strdup(typed.as_ptr());
        } else {
            let directory = libc::getcwd(ptr::null_mut(), 0);
            require(!directory.is_null(), Error::last("cannot find the current directory"))?;
            let size = libc::strlen(directory) + 1 + typed.to_bytes_with_nul().len();
            path = libc::malloc(size).cast::<libc::c_char>();
            if !path.is_null() {
                libc::snprintf(path, size, c"%s/%s".as_ptr(), directory, typed.as_ptr());
            }
            libc::free(directory.cast());
        }
        require(!path.is_null(), Error { errno: libc::ENOMEM, reason: "cannot keep it" })?;
        Ok(CStr::from_ptr(path))
    }
}

fn complain(path: &CStr, error: &Error) {
    log::complain(format_args!("QEDR_RS_STATS is {path:?}, but {error}"));
}

pub fn finish() {
    if let Some(&Some(path)) = PATH.get()
        && COUNTING_FOR.load(Relaxed) == process::id()
        && let Err(error) = append_line(path)
    {
        complain(path, &error);
    }
}

fn append_line(path: &CStr) -> Result<()> {
    write_line(
        open_to_append(path)?.as_raw_fd(),
        format_args!(
            concat!(
                r#"{{"pid":{},"edpm":{},"ldpm":{},"sq_doorbells":{},"signals_added":{},"plain":"#,
                r#"{{"busy":{},"list":{},"too_long":{},"loopback":{},"no_window":{},"#,
                r#""unsupported":{}}}}}"#
            ),
            process::id(),
            Count::Edpm.total(),
            Count::Ldpm.total(),
            Count::SqDoorbells.total(),
            Count::SignalsAdded.total(),
            Count::Busy.total(),
            Count::List.total(),
            Count::TooLong.total(),
            Count::Loopback.total(),
            Count::NoWindow.total(),
            Count::Unsupported.total(),
        ),
    )
}
