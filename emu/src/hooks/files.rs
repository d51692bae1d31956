//! The calls on descriptors.

use std::ffi::{c_int, c_uint, c_ulong};
use std::slice;

use nix::errno::Errno;

use super::next::to_c;
use super::paths::STAND_IN;
use crate::process::{Uninterrupted, memory};
use crate::{calls, node};

next! {
    fn close(file: c_int) -> c_int;
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int;
    fn closefrom(first: c_int) -> c_int;
    fn dup(file: c_int) -> c_int;
    fn dup2(file: c_int, copy: c_int) -> c_int;
    fn dup3(file: c_int, copy: c_int, flags: c_int) -> c_int;
    fn fcntl(file: c_int, command: c_int, argument: u64) -> c_int;
    fn read(file: c_int, buffer: *mut u8, length: usize) -> isize;
    fn __read_chk(file: c_int, buffer: *mut u8, length: usize, room: usize) -> isize;
    fn write(file: c_int, buffer: *const u8, length: usize) -> isize;
    fn ioctl(file: c_int, request: c_ulong, argument: u64) -> c_int;
    fn mmap(hint: u64, length: usize, rights: c_int, flags: c_int, file: c_int, offset: u64) -> i64;
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
}

aliases! {
    fcntl64(file: c_int, command: c_int, argument: u64) -> c_int = fcntl(file, command, argument);
    fstat64(file: c_int, out: u64) -> c_int = fstat(file, out);
    __fxstat(_version: c_int, file: c_int, out: u64) -> c_int = fstat(file, out);
    __fxstat64(_version: c_int, file: c_int, out: u64) -> c_int = fstat(file, out);
    mmap64(hint: u64, length: usize, rights: c_int, flags: c_int, file: c_int, offset: u64) -> i64
        = mmap(hint, length, rights, flags, file, offset);
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(file: c_int) -> c_int {
    node::remove(file);
    // SAFETY: the argument is the caller's.
    unsafe { next::close(file) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int {
    if flags == 0 {
        node::remove_all(first..=last);
    }
    // SAFETY: the arguments are the caller's.
    unsafe { next::close_range(first, last, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn closefrom(first: c_int) {
    node::remove_all(first.max(0) as u32..=u32::MAX);
    // SAFETY: the argument is the caller's.
    unsafe { next::closefrom(first) };
}

/// Takes and gives the result of a call that duplicates `file`.
fn duplicated(file: c_int, copy: c_int) -> c_int {
    if copy >= 0 && copy != file {
        node::duplicate(file, copy);
    }
    copy
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup(file: c_int) -> c_int {
    // SAFETY: the argument is the caller's.
    duplicated(file, unsafe { next::dup(file) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup2(file: c_int, copy: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    duplicated(file, unsafe { next::dup2(file, copy) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup3(file: c_int, copy: c_int, flags: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    duplicated(file, unsafe { next::dup3(file, copy, flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl(file: c_int, command: c_int, argument: u64) -> c_int {
    // SAFETY: the arguments are the caller's.
    let result = unsafe { next::fcntl(file, command, argument) };
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(file, result),
        _ => result,
    }
}

/// Makes the system call itself: each glibc has either `fstat` or `__fxstat` to look up, not both.
#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(file: c_int, out: u64) -> c_int {
    // SAFETY: the caller gave room for the result.
    unsafe {
        match node::get(file) {
            Some(_) => libc::syscall(libc::SYS_stat, STAND_IN.as_ptr(), out) as c_int,
            None => libc::syscall(libc::SYS_fstat, file, out) as c_int,
        }
    }
}

/// What `read` becomes with `_FORTIFY_SOURCE`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __read_chk(
    file: c_int,
    buffer: *mut u8,
    length: usize,
    room: usize,
) -> isize {
    // SAFETY: the arguments are the caller's.
    unsafe {
        match length <= room && node::get(file).is_some() {
            true => read(file, buffer, length),
            false => next::__read_chk(file, buffer, length, room),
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
        let _whole = Uninterrupted::new();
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
    let bytes = {
        let _whole = Uninterrupted::new();
        if length > MOST { Err(Errno::EINVAL) } else { memory::bytes(buffer as u64, length) }
    };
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
        // SAFETY: the arguments are the caller's.
        None if next::is_resolved() => unsafe {
            next::mmap(hint, length, rights, flags, file, offset)
        },
        // Allocators call this early, and `dlsym` may allocate.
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
    if family == libc::AF_NETLINK
        && protocol == libc::NETLINK_RDMA
        && crate::run::config().is_some()
    {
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
