//! `QEDR_RS_STATS=FILE`: a line of JSON for each process, written when it exits.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::environment::{open_to_append, untrusted_variable, write_line};
use super::log;
use crate::error::{Error, Result, require};
use crate::queue::counts::Count;

/// Absolute, as the program may change its directory, and ending in NUL.
type Path = [u8; libc::PATH_MAX as usize];

static PATH: OnceLock<Option<Path>> = OnceLock::new();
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

fn absolute(typed: &CStr) -> Result<Path> {
    let (mut directory, mut path): (Path, Path) = ([0; _], [0; _]);
    if !typed.to_bytes().starts_with(b"/") {
        // SAFETY: the buffer comes with its size.
        let found = unsafe { libc::getcwd(directory.as_mut_ptr().cast(), directory.len()) };
        require(!found.is_null(), Error::last("cannot find the current directory"))?;
    }
    let directory = CStr::from_bytes_until_nul(&directory).unwrap_or_default().to_bytes();
    let mut rest = &mut path[..];
    let parts = [directory, b"/", typed.to_bytes_with_nul()];
    let fits = parts.iter().all(|part| rest.write_all(part).is_ok());
    require(fits, Error { errno: libc::ENAMETOOLONG, reason: "cannot keep it" })?;
    Ok(path)
}

fn complain(path: &CStr, error: &Error) {
    log::complain(format_args!("QEDR_RS_STATS is {path:?}, but {error}"));
}

pub fn finish() {
    let path = PATH.get().and_then(Option::as_ref).map(|path| CStr::from_bytes_until_nul(path));
    if let Some(Ok(path)) = path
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
