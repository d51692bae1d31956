//! Where a process's counts go. `QEDR_RS_STATS=FILE` gets a line of JSON when the process exits,
//! and `QEDR_RS_STATS_DIR=DIR` gets a file that holds the counts themselves.

use std::ffi::{CStr, c_char};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::UNIX_EPOCH;
use std::{process, ptr};

use qedr_counts::{MAGIC, Name, Record, VERSION, header, path_hash};

use super::file::CountFile;
use super::tally::{Book, Count, Device};
use crate::hw::pages::page_size;
use crate::os::environment::{absolute, open_to_append, untrusted_variable, write_line};
use crate::os::error::{Error, Result, require};
use crate::os::heap::try_box;
use crate::os::log;

const STATS: &CStr = c"QEDR_RS_STATS";
const STATS_DIR: &CStr = c"QEDR_RS_STATS_DIR";

/// The two variables, as absolute paths, since the program may change its directory.
#[derive(Clone, Copy)]
struct Paths {
    lines: Option<&'static CStr>,
    directory: Option<&'static CStr>,
}

/// NULL, or a box that is never freed. It is no `OnceLock`, for which a child would wait for ever if
/// it was forked while another thread was filling that.
static PATHS: AtomicPtr<Paths> = AtomicPtr::new(ptr::null_mut());

/// A forked child makes its own, and never waits for a lock in its parent's.
struct Process {
    id: u32,
    book: OnceLock<Option<Book>>,
}

/// NULL, or a box that is never freed.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    /// The C library's copy of the last part of `argv[0]`.
    static program_invocation_short_name: *const c_char;
}

/// Where to count the queues of the device with this name, if the user wants counts.
pub fn device(name: &Name) -> Option<&'static Device> {
    let paths = Paths::known().or_else(Paths::learn)?;
    paths.lines.or(paths.directory)?;
    Process::this()?.book.get_or_init(|| open_book(paths)).as_ref()?.device(name)
}

/// Writes the line of `QEDR_RS_STATS`.
pub fn finish() {
    if let Some(Paths { lines: Some(path), .. }) = Paths::known()
        && let Some(process) = Process::latest().filter(|process| process.id == process::id())
        && let Some(Some(book)) = process.book.get()
    {
        match append_line(path, book) {
            Ok(()) => _ = book.header().inspect(|first| first.set(header::OWES_LINE_TO, 0)),
            Err(error) => complain(STATS, path, &error),
        }
    }
}

impl Paths {
    fn known() -> Option<Self> {
        // SAFETY: it is NULL, or a box that is never freed.
        unsafe { PATHS.load(Acquire).as_ref() }.copied()
    }

    fn learn() -> Option<Self> {
        let new = Box::leak(try_box(Self::from_environment()).ok()?);
        // If another thread was first, its copy serves.
        let _ = PATHS.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
        Self::known()
    }

    fn from_environment() -> Self {
        let read = |variable, check: fn(&CStr) -> Result<()>| {
            let typed = untrusted_variable(variable)?;
            let path = check(typed).and_then(|()| absolute(typed));
            path.inspect_err(|error| complain(variable, typed, error)).ok()
        };
        // Opened now too, so that nobody learns of a mistake only at the end of a long run.
        let lines = read(STATS, |path| open_to_append(path).map(drop));
        let directory = read(STATS_DIR, |_| {
            // SAFETY: the handler makes only calls that are allowed after a fork.
            let status = unsafe { libc::pthread_atfork(None, None, Some(leave_parent)) };
            require(status == 0, Error::OUT_OF_MEMORY)
        });
        Self { lines, directory }
    }
}

impl Process {
    /// This process's, or that of a parent.
    fn latest() -> Option<&'static Self> {
        // SAFETY: it is NULL, or a box that is never freed.
        unsafe { PROCESS.load(Acquire).as_ref() }
    }

    fn this() -> Option<&'static Self> {
        let latest = Self::latest();
        latest.filter(|latest| latest.id == process::id()).or_else(|| {
            let new = Box::leak(try_box(Self { id: process::id(), book: OnceLock::new() }).ok()?);
            let old = latest.map_or(ptr::null(), ptr::from_ref).cast_mut();
            // If another thread was first, its copy serves.
            let _ = PROCESS.compare_exchange(old, new, AcqRel, Acquire);
            Self::latest()
        })
    }
}

/// Runs in each forked child, so that it neither keeps its parent's file locked nor counts there.
extern "C" fn leave_parent() {
    if let Some(Some(book)) = Process::latest().and_then(|parent| parent.book.get()) {
        book.file().inspect(|file| file.close_inherited());
    }
    PROCESS.swap(ptr::null_mut(), AcqRel);
}

fn open_book(paths: Paths) -> Option<Book> {
    let started = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let file = paths.directory.and_then(|directory| {
        create_file(directory, started).inspect_err(|e| complain(STATS_DIR, directory, e)).ok()
    });
    if file.is_none() && paths.lines.is_none() {
        return None;
    }
    let complain = |error: &Error| {
        log::complain(format_args!("the counts leave out some queues: {error}"));
    };
    let book = Book::new(file, complain).inspect_err(complain).ok()?;
    let first = book.header()?;
    // SAFETY: the pointer is NULL or to a string, which the program may shorten but never frees.
    let program =
        unsafe { program_invocation_short_name.as_ref().map(|name| CStr::from_ptr(name)) };
    first.set_name(&qedr_counts::name(program.unwrap_or_default().to_bytes()));
    first.set(header::VERSION, VERSION);
    first.set(header::PID, process::id().into());
    first.set(header::STARTED, started);
    first.set(header::OWES_LINE_TO, paths.lines.map_or(0, |path| path_hash(path.to_bytes())));
    first.set(header::MAGIC, MAGIC);
    Some(book)
}

/// The time is in the name because a process id is used again, and in each container.
fn create_file(directory: &CStr, started: u64) -> Result<(CountFile, &'static [Record])> {
    let mut name = [0; 48];
    let _ = write!(&mut name[..], "{}-{started}.counts", process::id());
    CountFile::create(directory, CStr::from_bytes_until_nul(&name).unwrap_or_default(), page_size())
}

fn complain(variable: &CStr, path: &CStr, error: &Error) {
    let variable = variable.to_str().unwrap_or_default();
    log::complain(format_args!("{variable} is {path:?}, but {error}"));
}

fn append_line(path: &CStr, book: &Book) -> Result<()> {
    write_line(
        open_to_append(path)?.as_raw_fd(),
        format_args!(
            concat!(
                r#"{{"pid":{},"edpm":{},"ldpm":{},"sq_doorbells":{},"signals_added":{},"plain":"#,
                r#"{{"busy":{},"list":{},"too_long":{},"loopback":{},"no_window":{},"#,
                r#""unsupported":{}}}}}"#
            ),
            process::id(),
            book.total(Count::Edpm),
            book.total(Count::Ldpm),
            book.total(Count::SqDoorbells),
            book.total(Count::SignalsAdded),
            book.total(Count::Busy),
            book.total(Count::List),
            book.total(Count::TooLong),
            book.total(Count::Loopback),
            book.total(Count::NoWindow),
            book.total(Count::Unsupported),
        ),
    )
}
