//! Where a process's counts go. `QEDR_RS_STATS=FILE` gets a line of JSON when the process exits,
//! and `QEDR_RS_STATS_DIR=DIR` gets a file that holds the counts themselves.
//!
//! A daemon may fork, change its directory and drop root at any time. So the variables are read
//! once, a forked child uses what its parent read, and each process has counts of its own.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process;
use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use qedr_counts::{Count, MAGIC, Name, VERSION, header, path_hash};

use super::file::{KeptFile, Records};
use super::tally::{DeviceCounts, ProcessCounts};
use crate::os::environment::{self, absolute, open_to_append, untrusted_variable, write_line};
use crate::os::error::{Error, Result};
use crate::os::log;
use crate::os::per_process::PerProcess;

const STATS: &CStr = c"QEDR_RS_STATS";
const STATS_DIR: &CStr = c"QEDR_RS_STATS_DIR";

static COUNTING: PerProcess<Counting> = PerProcess::empty();

struct Counting {
    /// What an ancestor read, if one did.
    inherited: Option<&'static Destinations>,
    own: OnceLock<Destinations>,
    counts: OnceLock<Option<ProcessCounts>>,
}

/// What the two variables name, by absolute paths.
struct Destinations {
    /// The file is kept open, because a process that has dropped root may be unable to open it again.
    lines: Option<(CString, KeptFile)>,
    directory: Option<CString>,
}

/// Where to count the queues of the device with this name, if the user wants counts.
pub fn device(name: &Name) -> Option<DeviceCounts> {
    let counting = COUNTING.get_or_make(Counting::after).ok()?;
    let to = counting.inherited.unwrap_or_else(|| counting.own.get_or_init(Destinations::read));
    counting.counts.get_or_init(|| start(to)).as_ref()?.device(name)
}

/// Writes the line of `QEDR_RS_STATS`.
pub fn finish() {
    if let Some(counting) = COUNTING.get()
        && let Some(Destinations { lines: Some((path, kept)), .. }) = counting.destinations()
        && let Some(Some(counts)) = counting.counts.get()
    {
        match append_line(path, kept, counts) {
            Ok(()) => _ = counts.header().inspect(|first| first.set(header::OWES_LINE_TO, 0)),
            Err(error) => complain(STATS, path, &error),
        }
    }
}

/// For a forked child to call before the fork is counted, so that it does not use its parent's file.
pub fn leave_parent() {
    if let Some(Some(counts)) = COUNTING.get().and_then(|parent| parent.counts.get()) {
        counts.records.leave_to_parent();
    }
}

impl Counting {
    fn after(ancestor: Option<&'static Self>) -> Self {
        let inherited = ancestor.and_then(Self::destinations);
        Self { inherited, own: OnceLock::new(), counts: OnceLock::new() }
    }

    fn destinations(&'static self) -> Option<&'static Destinations> {
        self.inherited.or(self.own.get())
    }
}

impl Destinations {
    fn read() -> Self {
        // Opening the file now also means that nobody learns of a mistake only after a long run.
        let keep = |path: CString| Ok((KeptFile::keep(&open_to_append(&path)?)?, path));
        let lines = path_in(STATS, keep).map(|(file, path)| (path, file));
        Self { lines, directory: path_in(STATS_DIR, Ok) }
    }
}

/// What `open` makes of the path in a variable, if that is set.
fn path_in<T>(variable: &CStr, open: impl FnOnce(CString) -> Result<T>) -> Option<T> {
    let typed = untrusted_variable(variable)?;
    absolute(&typed).and_then(open).inspect_err(|error| complain(variable, &typed, error)).ok()
}

fn start(Destinations { lines, directory }: &Destinations) -> Option<ProcessCounts> {
    let started = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let lines = lines.as_ref().map(|(path, _)| path);
    let in_file = directory.as_ref().and_then(|directory| {
        create_file(directory, started).inspect_err(|it| complain(STATS_DIR, directory, it)).ok()
    });
    let in_memory = || {
        lines.and_then(|path| Records::in_memory().inspect_err(|it| complain(STATS, path, it)).ok())
    };
    let counts = ProcessCounts::new(in_file.or_else(in_memory)?);
    let first = counts.header()?;
    first.set_name(&environment::with_program_name(qedr_counts::name));
    first.set(header::VERSION, VERSION);
    first.set(header::PID, process::id().into());
    first.set(header::STARTED, started);
    first.set(header::OWES_LINE_TO, lines.map_or(0, |path| path_hash(path.to_bytes())));
    first.set(header::MAGIC, MAGIC);
    Some(counts)
}

/// The name has the time in it, because a process id is used again, and in each container.
fn create_file(directory: &CStr, started: u64) -> Result<Records> {
    let mut name = [0; 48];
    let _ = write!(&mut name[..], "{}-{started}.counts", process::id());
    Records::in_file(directory, CStr::from_bytes_until_nul(&name).unwrap_or_default())
}

fn complain(variable: &CStr, path: &CStr, error: &Error) {
    let variable = variable.to_str().unwrap_or_default();
    log::complain(format_args!("{variable} is {path:?}, but {error}"));
}

fn append_line(path: &CStr, kept: &KeptFile, counts: &ProcessCounts) -> Result<()> {
    // The path comes first, in case the file has been rotated.
    let reopened = open_to_append(path);
    let file = reopened.as_ref().or_else(|error| kept.get().or(Err(*error)))?;
    write_line(
        file.as_raw_fd(),
        format_args!(
            concat!(
                r#"{{"pid":{},"edpm":{},"ldpm":{},"sq_doorbells":{},"signals_added":{},"#,
                r#""small_not_inline":{},"plain":{{"busy":{},"list":{},"too_long":{},"#,
                r#""loopback":{},"no_window":{},"unsupported":{}}}}}"#
            ),
            process::id(),
            counts.total(Count::Edpm),
            counts.total(Count::Ldpm),
            counts.total(Count::SqDoorbells),
            counts.total(Count::SignalsAdded),
            counts.total(Count::SmallNotInline),
            counts.total(Count::Busy),
            counts.total(Count::List),
            counts.total(Count::TooLong),
            counts.total(Count::Loopback),
            counts.total(Count::NoWindow),
            counts.total(Count::Unsupported),
        ),
    )
}
