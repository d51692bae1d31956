//! Messages for those who ask with `VERBS_LOG_LEVEL` and `VERBS_LOG_FILE`.
//!
//! libibverbs has a logger that reads the same variables. We do not use it, because it is missing
//! before release 37, and in most builds it prints nothing unless a file is named.

use std::fmt;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use super::cancellation;
use super::environment::{open_to_append, untrusted_variable, write_line};

/// The values of `VERBS_LOG_LEVEL` at which messages start to appear.
#[derive(Clone, Copy)]
pub enum Level {
    Error = 1,
    Info = 3,
}

struct Log {
    level: u32,
    file: Option<File>,
}

static LOG: OnceLock<Log> = OnceLock::new();

/// Reads the variables now, so that the data path never has to.
pub fn start() {
    LOG.get_or_init(|| {
        let level = untrusted_variable(c"VERBS_LOG_LEVEL");
        let level = level.and_then(|level| level.to_str().ok()?.trim().parse().ok()).unwrap_or(0);
        let path = untrusted_variable(c"VERBS_LOG_FILE").filter(|_| level > 0);
        Log { level, file: path.and_then(|path| open_to_append(&path).ok()) }
    });
}

pub fn write(level: Level, message: fmt::Arguments) {
    if let Some(log) = LOG.get().filter(|log| log.level >= level as u32) {
        emit(log.file.as_ref(), message);
    }
}

/// For a mistake in one of our own variables, which is reported whatever the level.
pub fn complain(message: fmt::Arguments) {
    emit(None, message);
}

fn emit(file: Option<&File>, message: fmt::Arguments) {
    let file = file.map_or(libc::STDERR_FILENO, AsRawFd::as_raw_fd);
    let _ = cancellation::postponed(|| write_line(file, format_args!("qedr-rs: {message}")));
}
