//! Finds the provider that is calling.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::thread::as_kernel;

/// The library on this thread's stack that called libibverbs.
pub fn on_stack() -> Option<PathBuf> {
    as_kernel(search_stack)
}

fn search_stack() -> Option<PathBuf> {
    let mut frames = [std::ptr::null_mut(); 64];
    // SAFETY: the array has that length.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let libraries = frames[..depth as usize].iter().filter_map(|frame| library_of(*frame));
    let is_libibverbs = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libibverbs"))
    };
    let mut callers = libraries.skip_while(|path| !is_libibverbs(path));
    callers.find(|path| !is_libibverbs(path))?.canonicalize().ok()
}

fn library_of(code: *mut c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and after a success its name is a C string.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(code, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
