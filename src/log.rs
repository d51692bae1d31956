//! Messages for those who ask with `VERBS_LOG_LEVEL` and `VERBS_LOG_FILE`.
//!
//! libibverbs' own logger is missing before release 37, and silent in most builds without a file.

use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::{env, fmt};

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
        let level = env::var("VERBS_LOG_LEVEL").ok().and_then(|level| level.trim().parse().ok());
        let level = level.unwrap_or(0);
        let path = env::var_os("VERBS_LOG_FILE").filter(|_| level > 0);
        let file = path.and_then(|path| File::options().append(true).create(true).open(path).ok());
        Log { level, file }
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
    // One write, so that lines from different threads do not mix.
    let line = format!("qedr-rs: {message}\n");
    let _ = match file {
        Some(mut file) => file.write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
}
