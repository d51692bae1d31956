//! Standard output, standard error and the files that options name.
//!
//! `println!` and `eprintln!` panic if they cannot write.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;

/// Writes `text` to standard output. A reader such as `head` may stop early: that is no failure.
pub fn print(text: impl Display) -> io::Result<()> {
    print_if_read(text).map(drop)
}

/// As [`print`], for output that goes on for ever. Returns whether anyone still reads it.
pub fn print_if_read(text: impl Display) -> io::Result<bool> {
    has_reader(write!(io::stdout(), "{text}"))
}

/// Ends a write to standard output that gave `written`. Returns whether anyone still reads it.
pub fn has_reader(written: io::Result<()>) -> io::Result<bool> {
    match written.and_then(|()| io::stdout().flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot write the output: {error}")))
        }
    }
}

/// Writes `line` and a newline to standard error. If that fails, there is nobody left to tell.
pub fn complain(line: impl Display) {
    // One write, so that the lines of several processes do not mix.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Whether an option's `path` stands for standard output.
pub fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// Opens the file that an option names, and empties it.
pub fn create(path: &Path) -> anyhow::Result<File> {
    if is_standard(path) {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    let mut options = File::options();
    // Appending, so that /dev/stdout does not overwrite what the command printed.
    options.write(true).create(true).truncate(true).custom_flags(libc::O_APPEND);
    options.open(path).with_context(|| format!("cannot write {}", path.display()))
}

/// As [`create`], for a format that other output would spoil. If it takes standard output, what
/// would have gone there goes to standard error.
pub fn create_binary(path: &Path) -> anyhow::Result<File> {
    let file = create(path)?;
    if is_standard(path) {
        nix::unistd::dup2_stdout(io::stderr())?;
    }
    Ok(file)
}

/// Another user's program must not be able to send commands to this terminal.
pub fn printable(name: &str) -> String {
    name.replace(char::is_control, "?")
}
