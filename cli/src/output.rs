//! Standard output.

use std::fmt::Display;
use std::io::{self, Write};

/// Unlike `print!`, lets a reader such as `head` stop early.
pub fn print(text: impl Display) -> io::Result<()> {
    match write!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
