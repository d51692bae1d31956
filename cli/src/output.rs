//! Standard output and standard error. `println!` and `eprintln!` panic if they cannot write.

use std::fmt::Display;
use std::io::{self, Write};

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
