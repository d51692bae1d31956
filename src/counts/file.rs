//! The memory that counts are kept in: a process's file in `QEDR_RS_STATS_DIR`, or plain pages.
//!
//! A store to a mapped file raises SIGBUS if the disk has no room for the page. So the room is
//! reserved first, and the file is one that no other user can shorten.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::{io, ptr, slice};

use qedr_counts::{RECORD_BYTES, Record};

use crate::os::error::{Error, Result, require};

/// `FS_NOCOW_FL`, from `linux/fs.h`.
const NO_COPY_ON_WRITE: c_int = 0x0080_0000;

/// It is locked for as long as the process lives, which is how a reader knows that it does.
pub struct CountFile {
    /// The program may close any descriptor and get its number again, so each use checks it.
    file: ManuallyDrop<File>,
    identity: (u64, u64),
}

impl CountFile {
    /// Makes the file `name`, with its first `bytes` of records, or leaves nothing behind.
    pub fn create(
        directory: &CStr,
        name: &CStr,
        bytes: usize,
    ) -> Result<(Self, &'static [Record])> {
        let directory = open(libc::AT_FDCWD, directory, libc::O_PATH | libc::O_DIRECTORY)
            .map_err(failure("cannot open it"))?;
        // With `O_EXCL`, nothing that is there already is opened, and no link is followed.
        let new = open(directory.as_raw_fd(), name, libc::O_RDWR | libc::O_CREAT | libc::O_EXCL)
            .map_err(failure("cannot make a file there"))?;
        Self::prepare(&new, bytes).inspect_err(|_| {
            // SAFETY: the name ends in NUL.
            unsafe { libc::unlinkat(directory.as_raw_fd(), name.as_ptr(), 0) };
        })
    }

    fn prepare(new: &File, bytes: usize) -> Result<(Self, &'static [Record])> {
        // A copy is never 0, 1 or 2, which a daemon may have closed and still print to.
        let file = new.try_clone().map_err(failure("cannot keep a file open"))?;
        let (descriptor, mut flags) = (file.as_raw_fd(), 0);
        // SAFETY: zeros are a valid `flock`, which covers the whole file. Each call gets the type
        // that it takes.
        unsafe {
            let lock = libc::flock { l_type: libc::F_WRLCK as _, ..mem::zeroed() };
            let is_locked = libc::fcntl(descriptor, libc::F_OFD_SETLK, &raw const lock) == 0;
            require(is_locked, Error::last("cannot lock a file there"))?;
            // Btrfs and its like would need new room for each rewrite. Others refuse the flag.
            if libc::ioctl(descriptor, libc::FS_IOC_GETFLAGS, &raw mut flags) == 0 {
                flags |= NO_COPY_ON_WRITE;
                libc::ioctl(descriptor, libc::FS_IOC_SETFLAGS, &raw const flags);
            }
        }
        let identity = identity(&file).map_err(failure("cannot examine a file there"))?;
        let records = reserve_and_map(&file, 0, bytes)?;
        Ok((Self { file: ManuallyDrop::new(file), identity }, records))
    }

    /// Adds `bytes` of records at `end`, the file's length so far. Both are whole pages.
    pub fn extend(&self, end: usize, bytes: usize) -> Result<&'static [Record]> {
        let closed = Error { errno: libc::EBADF, reason: "the program has closed the file" };
        require(self.is_open(), closed)?;
        reserve_and_map(&self.file, end, bytes)
    }

    /// For a forked child, whose descriptor would keep the lock after its parent had ended.
    pub fn close_inherited(&self) {
        if self.is_open() {
            // SAFETY: the descriptor is still ours, and any later use finds that it is closed.
            unsafe { libc::close(self.file.as_raw_fd()) };
        }
    }

    fn is_open(&self) -> bool {
        identity(&self.file).is_ok_and(|identity| identity == self.identity)
    }
}

/// Whole pages of records that no file holds.
pub fn private_records(bytes: usize) -> Result<&'static [Record]> {
    map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0, bytes)
}

fn reserve_and_map(file: &File, at: usize, bytes: usize) -> Result<&'static [Record]> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call fills the struct.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    // Past the limit, the kernel would end the program with SIGXFSZ.
    let too_long = Error { errno: libc::EFBIG, reason: "`ulimit -f` leaves no room for counts" };
    require((at + bytes) as libc::rlim_t <= limit.rlim_cur, too_long)?;
    loop {
        // SAFETY: it touches no memory of ours.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), at as _, bytes as _) } {
            0 => return map(libc::MAP_SHARED, file.as_raw_fd(), at, bytes),
            libc::EINTR => {}
            errno => return Err(Error { errno, reason: "cannot reserve room for counts" }),
        }
    }
}

/// Maps whole pages for good. A forked child does not get them, so it cannot write its parent's.
fn map(flags: c_int, file: c_int, at: usize, bytes: usize) -> Result<&'static [Record]> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a mapping at an address of the kernel's choice replaces nothing. Once it is given
    // out it is never unmapped. A page is aligned for a record, and a record is atomics, for which
    // any bytes are valid. A child lacks it as it lacks the rings, and starts counts of its own.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), bytes, protection, flags, file, at as _);
        require(start != libc::MAP_FAILED, Error::last("cannot map the counts"))?;
        let is_ours_alone = libc::madvise(start, bytes, libc::MADV_DONTFORK) == 0;
        require(is_ours_alone, Error::last("madvise failed"))
            .inspect_err(|_| _ = libc::munmap(start, bytes))?;
        Ok(slice::from_raw_parts(start.cast(), bytes / RECORD_BYTES))
    }
}

fn open(directory: c_int, path: &CStr, flags: c_int) -> io::Result<File> {
    // SAFETY: the path ends in NUL.
    match unsafe { libc::openat(directory, path.as_ptr(), flags | libc::O_CLOEXEC, 0o644) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nobody else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

fn identity(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn failure(reason: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| Error { errno: error.raw_os_error().unwrap_or(libc::EIO), reason }
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::os::unix::fs::symlink;
    use std::{env, fs, process};

    use super::*;
    use crate::hw::pages::page_size;

    #[test]
    fn a_name_that_is_taken_is_neither_opened_nor_removed() {
        let directory = env::temp_dir().join(format!("qedr-rs-count-file-{}", process::id()));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("file"), "precious").unwrap();
        symlink("file", directory.join("link")).unwrap();
        symlink("absent", directory.join("dangling")).unwrap();
        let path = CString::new(directory.as_os_str().as_encoded_bytes()).unwrap();
        let errors = [c"file", c"link", c"dangling"]
            .map(|name| CountFile::create(&path, name, page_size()).err().map(|error| error.errno));
        let entries = fs::read_dir(&directory).unwrap().count();
        let text = fs::read_to_string(directory.join("file"));
        fs::remove_dir_all(directory).unwrap();
        assert_eq!(errors, [Some(libc::EEXIST); 3]);
        assert_eq!((entries, text.unwrap().as_str()), (3, "precious"));
    }
}
