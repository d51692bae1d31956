//! Variables and messages, without the standard library's allocations, which abort if they fail.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::io::{Cursor, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use crate::os::error::{Error, Result, require};

/// An empty variable counts as unset.
pub fn variable(name: &CStr) -> Option<&CStr> {
    // SAFETY: the name ends in NUL, and so does the value. As for any C library, a program must not
    // change the environment during a call, and no caller keeps the value beyond one.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|start| CStr::from_ptr(start)) };
    value.filter(|value| !value.is_empty())
}

/// A setuid program must not write to a file that its caller names.
pub fn untrusted_variable(name: &CStr) -> Option<&CStr> {
    // SAFETY: `getauxval` takes any number, and only reads.
    variable(name).filter(|_| unsafe { libc::getauxval(libc::AT_SECURE) } == 0)
}

/// On the heap and never freed, as a thread's stack may have no room for a path.
pub fn absolute(typed: &CStr) -> Result<&'static CStr> {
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

pub fn open_to_append(path: &CStr) -> Result<OwnedFd> {
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND | libc::O_CLOEXEC;
    // SAFETY: the path ends in NUL.
    let file = unsafe { libc::open(path.as_ptr(), flags, 0o666) };
    require(file >= 0, Error::last("cannot open it"))?;
    // SAFETY: the descriptor is new, so nobody else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(file) })
}

/// One write, so that lines from different threads and processes do not mix. A long one is cut.
pub fn write_line(file: c_int, line: fmt::Arguments) -> Result<()> {
    const LONGEST: usize = 1023;
    let mut buffer = [b'\n'; LONGEST + 1];
    let mut text = Cursor::new(&mut buffer[..LONGEST]);
    let _ = text.write_fmt(line);
    let length = text.position() as usize + 1;
    // SAFETY: the text and its newline are inside the buffer.
    let written = unsafe { libc::write(file, buffer.as_ptr().cast(), length) };
    require(written.cast_unsigned() == length, Error::last("cannot write it"))
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut text = [0_u8; 128];
        // SAFETY: the buffer comes with its size.
        unsafe { libc::strerror_r(self.errno, text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).ok().and_then(|text| text.to_str().ok());
        write!(out, "{}: {} (os error {})", self.reason, text.unwrap_or_default(), self.errno)
    }
}
