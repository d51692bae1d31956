//! Variables, paths and messages.
//!
//! The standard library has all of these, but it aborts the process if an allocation fails, and a
//! provider must return ENOMEM.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::File;
use std::io::{Cursor, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::{fmt, ptr};

use crate::os::error::{Error, Result, require};

unsafe extern "C" {
    /// The C library's pointer to the last part of `argv[0]`.
    static program_invocation_short_name: *const c_char;
}

/// A copy of the value, since the program may change the variable later. An empty one is unset.
pub fn variable(name: &CStr) -> Result<Option<CString>> {
    // SAFETY: the name ends in NUL, and so does the value. As for any C library, a program must not
    // change the environment during a call.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|start| CStr::from_ptr(start)) };
    value.filter(|value| !value.is_empty()).map(|value| join(&[value])).transpose()
}

/// For a variable that names a file. A setuid program must not write where its caller says.
pub fn untrusted_variable(name: &CStr) -> Option<CString> {
    // SAFETY: `getauxval` takes any number, and only reads.
    variable(name).ok()?.filter(|_| unsafe { libc::getauxval(libc::AT_SECURE) } == 0)
}

pub fn with_program_name<T>(read: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: the pointer is NULL or to a string, which the program may shorten but never frees.
    let name = unsafe { program_invocation_short_name.as_ref().map(|name| CStr::from_ptr(name)) };
    read(name.unwrap_or_default().to_bytes())
}

/// A path that names the same file after the program has changed its directory.
pub fn absolute(typed: &CStr) -> Result<CString> {
    if typed.to_bytes().starts_with(b"/") {
        return join(&[typed]);
    }
    // SAFETY: `getcwd` allocates a string that ends in NUL, which is freed after it has been copied.
    unsafe {
        let directory = libc::getcwd(ptr::null_mut(), 0);
        require(!directory.is_null(), Error::last("cannot find the current directory"))?;
        let path = join(&[CStr::from_ptr(directory), c"/", typed]);
        libc::free(directory.cast());
        path
    }
}

fn join(parts: &[&CStr]) -> Result<CString> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(parts.iter().map(|part| part.count_bytes()).sum::<usize>() + 1)?;
    parts.iter().for_each(|part| bytes.extend(part.to_bytes()));
    CString::new(bytes).or(Err(Error::invalid("a string has a NUL inside it")))
}

/// A relative `path` starts at `directory`, or else at the current one.
pub fn open(directory: Option<&File>, path: &CStr, flags: c_int, mode: u32) -> Result<File> {
    let directory = directory.map_or(libc::AT_FDCWD, File::as_raw_fd);
    // SAFETY: the path ends in NUL.
    match unsafe { libc::openat(directory, path.as_ptr(), flags | libc::O_CLOEXEC, mode) } {
        ..0 => Err(Error::last("cannot open it")),
        // SAFETY: the descriptor is new, so nobody else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

pub fn open_to_append(path: &CStr) -> Result<File> {
    open(None, path, libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND, 0o666)
}

/// Makes one write, so that lines from different threads and processes do not mix. It cuts a long line.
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
