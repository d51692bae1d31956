//! The calls that take a path. The RDMA parts of `/sys` and `/dev` are the run's, not the host's.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use nix::errno::Errno;

use super::next::{Arguments, Forward, to_c};
use super::signals;
use crate::devices::Device;
use crate::process::as_kernel;

/// Stands behind every device, with the same device number.
pub const STAND_IN: &CStr = c"/dev/null";
const DEVICES: &str = "/dev/infiniband";
/// Each is at the same path below the run's directory.
const TREES: [&str; 4] =
    [DEVICES, "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/class/misc/rdma_cm"];

filtered! {
    opened(0): open open64 __open_2 __open64_2;
    opened_at(1): openat openat64 __openat_2 __openat64_2;
    named(0): fopen fopen64 freopen freopen64 opendir scandir scandir64 ftw ftw64 nftw nftw64 chdir
        stat stat64 lstat lstat64 statfs statfs64 statvfs statvfs64 access eaccess euidaccess
        readlink __readlink_chk realpath __realpath_chk canonicalize_file_name pathconf
        getxattr lgetxattr listxattr llistxattr;
    named(1): __xstat __xstat64 __lxstat __lxstat64 inotify_add_watch;
    named_at(1): fstatat fstatat64 statx faccessat readlinkat __readlinkat_chk scandirat scandirat64;
    globbed(0): glob glob64;
}

/// What a path of the emulator's leads to.
enum Target {
    Device(Device),
    File(CString),
}

/// A quick test that all other paths fail, with no allocation and no system call.
unsafe fn may_be_ours<'a>(path: usize) -> Option<&'a Path> {
    // SAFETY: a path that is not null is a C string.
    let path = (path != 0).then(|| unsafe { CStr::from_ptr(path as *const c_char) })?.to_bytes();
    let is_telling = |name: &[u8]| name.starts_with(b"infiniband") || name == b"rdma_cm";
    path.split(|byte| *byte == b'/').any(is_telling).then(|| OsStr::from_bytes(path).as_ref())
}

/// `None` for a path that is none of the emulator's business.
unsafe fn target(directory: c_int, path: usize) -> Option<Target> {
    // SAFETY: the path is the caller's.
    let (path, errno) = (unsafe { may_be_ours(path) }?, Errno::last_raw());
    let target = as_kernel(|| {
        let path = match directory {
            _ if path.is_absolute() => path.into(),
            libc::AT_FDCWD => env::current_dir().ok()?.join(path),
            _ => fs::read_link(format!("/proc/self/fd/{directory}")).ok()?.join(path),
        };
        look_up(&path)
    });
    Errno::set_raw(errno);
    target
}

fn look_up(path: &Path) -> Option<Target> {
    TREES.iter().find(|tree| path.starts_with(tree))?;
    let name = path.file_name().and_then(OsStr::to_str);
    if let Some(name) = name.filter(|_| path.parent() == Some(DEVICES.as_ref())) {
        return Device::named(name).map(Target::Device);
    }
    let mut real = PathBuf::into_os_string(crate::run::current()?.directory.clone());
    real.push(path);
    CString::new(real.into_vec()).ok().map(Target::File)
}

/// Forwards a call, with `target` for the path at `index`.
unsafe fn redirect(
    target: Option<Target>,
    mut arguments: Arguments,
    index: usize,
    forward: Forward,
) -> usize {
    match &target {
        None => {}
        Some(Target::Device(Device::Missing)) => arguments[index] = c"".as_ptr() as usize,
        Some(Target::Device(_)) => arguments[index] = STAND_IN.as_ptr() as usize,
        Some(Target::File(path)) => arguments[index] = path.as_ptr() as usize,
    }
    // SAFETY: the path outlives the call, and the rest is the caller's.
    unsafe { forward(arguments) }
}

unsafe fn open(target: Option<Target>, arguments: Arguments, index: usize, to: Forward) -> usize {
    match target {
        Some(Target::Device(device)) => {
            signals::take_over_faults();
            to_c(as_kernel(|| device.open())) as usize
        }
        // SAFETY: the arguments are the caller's.
        other => unsafe { redirect(other, arguments, index, to) },
    }
}

// In each of the filters below, the argument at `index` is a path or null. In those named `_at`,
// the one before it is the directory that it starts from.

unsafe fn named(arguments: Arguments, index: usize, forward: Forward) -> usize {
    // SAFETY: the arguments are the caller's.
    unsafe { redirect(target(libc::AT_FDCWD, arguments[index]), arguments, index, forward) }
}

unsafe fn named_at(arguments: Arguments, index: usize, forward: Forward) -> usize {
    let directory = arguments[index - 1] as c_int;
    // SAFETY: the arguments are the caller's.
    unsafe { redirect(target(directory, arguments[index]), arguments, index, forward) }
}

unsafe fn opened(arguments: Arguments, index: usize, forward: Forward) -> usize {
    // SAFETY: the arguments are the caller's.
    unsafe { open(target(libc::AT_FDCWD, arguments[index]), arguments, index, forward) }
}

unsafe fn opened_at(arguments: Arguments, index: usize, forward: Forward) -> usize {
    let directory = arguments[index - 1] as c_int;
    // SAFETY: the arguments are the caller's.
    unsafe { open(target(directory, arguments[index]), arguments, index, forward) }
}

/// `glob` goes around our functions unless it is handed them. So its results keep their names.
unsafe fn globbed(mut arguments: Arguments, index: usize, forward: Forward) -> usize {
    const FLAGS: usize = 1;
    const RESULTS: usize = 3;
    const GLOB_ALTDIRFUNC: usize = 1 << 9;
    /// Where a `glob_t` has the five functions.
    const FUNCTIONS_AT: usize = 32;
    // SAFETY: the results are a `glob_t`, whose functions have these signatures.
    unsafe {
        if arguments[FLAGS] & GLOB_ALTDIRFUNC == 0 && may_be_ours(arguments[index]).is_some() {
            arguments[FLAGS] |= GLOB_ALTDIRFUNC;
            ((arguments[RESULTS] + FUNCTIONS_AT) as *mut [*const (); 5]).write([
                libc::closedir as _,
                libc::readdir as _,
                libc::opendir as _,
                status_of::<{ libc::SYS_lstat }> as _,
                status_of::<{ libc::SYS_stat }> as _,
            ]);
        }
        forward(arguments)
    }
}

/// Makes the system call itself: each glibc has either `stat` or `__xstat` to look up, not both.
unsafe extern "C" fn status_of<const CALL: i64>(path: usize, out: usize) -> c_int {
    // SAFETY: the caller gave a path, and room for the result.
    unsafe {
        named([path, out, 0, 0, 0, 0], 0, |[path, out, ..]| libc::syscall(CALL, path, out) as usize)
            as c_int
    }
}
