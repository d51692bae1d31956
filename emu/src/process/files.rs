//! The C functions that this library exports, other than those about signals.
//!
//! Each has the contract of libc's. On x86-64 a variadic argument is passed like any other, and
//! the `64` and `__x` names are the same calls.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong};
use std::slice;

use nix::errno::Errno;

use super::{memory, next};
use crate::devices::Device;
use crate::{calls, node};

/// Stands behind every device, with the same device number.
const STAND_IN: &CStr = c"/dev/null";

fn to_c<T: From<i8>>(result: nix::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        error.set();
        T::from(-1)
    })
}

unsafe fn device_at(path: *const c_char) -> Option<Device> {
    // SAFETY: a path that is not null is a C string.
    (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }).and_then(Device::at)
}

/// Exports further names for the functions here.
macro_rules! aliases {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: both names have the same contract.
            unsafe { $call }
        }
    )*};
}

aliases! {
    open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int = open(path, flags, mode);
    __open_2(path: *const c_char, flags: c_int) -> c_int = open(path, flags, 0);
    __open64_2(path: *const c_char, flags: c_int) -> c_int = open(path, flags, 0);
    stat64(path: *const c_char, out: u64) -> c_int = stat(path, out);
    __xstat(_version: c_int, path: *const c_char, out: u64) -> c_int = stat(path, out);
    __xstat64(_version: c_int, path: *const c_char, out: u64) -> c_int = stat(path, out);
    fstat64(file: c_int, out: u64) -> c_int = fstat(file, out);
    __fxstat(_version: c_int, file: c_int, out: u64) -> c_int = fstat(file, out);
    __fxstat64(_version: c_int, file: c_int, out: u64) -> c_int = fstat(file, out);
    mmap64(hint: u64, length: usize, rights: c_int, flags: c_int, file: c_int, offset: u64) -> i64
        = mmap(hint, length, rights, flags, file, offset);
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { device_at(path).map_or_else(|| next::open(path, flags, mode), |at| to_c(at.open())) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(file: c_int) -> c_int {
    node::remove(file);
    // SAFETY: the argument is the caller's.
    unsafe { next::close(file) }
}

/// The path that the kernel is asked about in place of `path`.
unsafe fn real_path(path: *const c_char) -> *const c_char {
    // SAFETY: the argument is the caller's.
    match unsafe { device_at(path) } {
        None => path,
        Some(Device::Missing) => c"".as_ptr(),
        Some(_) => STAND_IN.as_ptr(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { next::access(real_path(path), mode) }
}

/// Makes the system call itself: each glibc has either `stat` or `__xstat` to look up, not both.
#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: u64) -> c_int {
    // SAFETY: the caller gave the path, and room for the result.
    unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, real_path(path), out, 0) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(file: c_int, out: u64) -> c_int {
    // SAFETY: the caller gave room for the result.
    unsafe {
        match node::get(file) {
            Some(_) => stat(STAND_IN.as_ptr(), out),
            None => libc::syscall(libc::SYS_fstat, file, out) as c_int,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn read(file: c_int, buffer: *mut u8, length: usize) -> isize {
    let Some(node) = node::get(file) else {
        // SAFETY: the arguments are the caller's.
        return unsafe { next::read(file, buffer, length) };
    };
    let mut event = [0; 16];
    let room = length.min(event.len());
    to_c(node.read(&mut event[..room]).and_then(|length| {
        memory::write(buffer as u64, &event[..length]).map(|()| length as isize)
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(file: c_int, buffer: *const u8, length: usize) -> isize {
    /// No command is longer.
    const MOST: usize = 4096;
    let Some(node) = node::get(file) else {
        // SAFETY: the arguments are the caller's.
        return unsafe { next::write(file, buffer, length) };
    };
    let bytes =
        if length > MOST { Err(Errno::EINVAL) } else { memory::bytes(buffer as u64, length) };
    to_c(bytes.and_then(|bytes| node.write(&bytes)).map(|length| length as isize))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: c_int, request: c_ulong, argument: u64) -> c_int {
    // Requests such as FIONBIO are for the descriptor behind the node.
    match node::get(file).map(|node| node.ioctl(request as u32, argument)) {
        // SAFETY: the arguments are the caller's.
        None | Some(Err(Errno::ENOTTY)) => unsafe { next::ioctl(file, request, argument) },
        Some(result) => to_c(result.map(|()| 0)),
    }
}

/// Makes the system call itself: allocators call this, and `dlsym` may allocate.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    hint: u64,
    length: usize,
    rights: c_int,
    flags: c_int,
    file: c_int,
    offset: u64,
) -> i64 {
    match (flags & libc::MAP_ANONYMOUS == 0).then(|| node::get(file)).flatten() {
        Some(node) => to_c(node.mmap(length, flags, offset).map(|address| address as i64)),
        None => {
            let [rights, flags, file] = [rights, flags, file].map(i64::from);
            // SAFETY: the arguments are the caller's.
            unsafe { libc::syscall(libc::SYS_mmap, hint, length, rights, flags, file, offset) }
        }
    }
}

/// With no netlink, libibverbs and librdmacm look for devices in the run's sysfs tree.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if family == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA && crate::config().is_some() {
        return to_c(Err(Errno::EPROTONOSUPPORT));
    }
    // SAFETY: no memory is involved.
    unsafe { next::socket(family, kind, protocol) }
}

/// A [`qedr_emu_api::Entry`].
#[unsafe(no_mangle)]
unsafe extern "C" fn qedr_emu_call(
    call: *const u8,
    length: usize,
    out: *mut u8,
    room: usize,
) -> isize {
    // SAFETY: each pointer comes with the length of its buffer.
    let (call, out) =
        unsafe { (slice::from_raw_parts(call, length), slice::from_raw_parts_mut(out, room)) };
    let length = calls::answer(call).and_then(|answer| {
        out.get_mut(..answer.len()).ok_or(Errno::ENOSPC)?.copy_from_slice(&answer);
        Ok(answer.len())
    });
    length.map_or_else(|error| -(error as isize), |length| length as isize)
}
