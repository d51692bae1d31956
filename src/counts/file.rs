//! The memory that counts are kept in: a process's file in `QEDR_RS_STATS_DIR`, or plain pages.
//!
//! The memory is mapped once, at the greatest length that it may reach, so a record never moves.
//! Only the start of the mapping is in use, and the file is as long as that part.
//!
//! A store to a mapped file raises SIGBUS if the disk has no room for the page. So the room is
//! reserved first, and no other user may shorten the file.

use std::ffi::{CStr, c_int};
use std::fs::{File, Permissions};
use std::mem::{self, ManuallyDrop};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{io, ptr, slice};

use qedr_counts::{RECORD_BYTES, Record};

use crate::hw::pages::page_size;
use crate::os::environment::open;
use crate::os::error::{Error, Result, require};

/// Room for all the QPs and CQs of five ports. Until it is used, it takes only address space.
const MAPPED_BYTES: usize = 16 << 20;
/// `FS_NOCOW_FL`, from `linux/fs.h`.
const NO_COPY_ON_WRITE: c_int = 0x0080_0000;

/// A file that we keep open inside someone else's program. The program may close any descriptor and
/// get its number again for a file of its own, so each use checks that the descriptor is still ours.
pub struct KeptFile {
    file: ManuallyDrop<File>,
    identity: (u64, u64),
}

impl KeptFile {
    pub fn keep(file: &File) -> Result<Self> {
        let identity = identity(file).map_err(failure("cannot examine a file there"))?;
        // A copy is never 0, 1 or 2, which a daemon may have closed and still print to.
        let file = file.try_clone().map_err(failure("cannot keep a file open"))?;
        Ok(Self { file: ManuallyDrop::new(file), identity })
    }

    pub fn get(&self) -> Result<&File> {
        let is_ours = identity(&self.file).is_ok_and(|identity| identity == self.identity);
        let closed = Error { errno: libc::EBADF, reason: "the program has closed the file" };
        require(is_ours, closed).map(|()| &*self.file)
    }

    fn close(&self) {
        // SAFETY: the descriptor is still ours, and any later `get` finds that it is closed.
        let _ = self.get().map(|file| unsafe { libc::close(file.as_raw_fd()) });
    }
}

/// An array of records that can grow. It is never unmapped.
pub struct Records {
    start: *mut Record,
    /// How much of the mapping is in use.
    bytes: AtomicUsize,
    /// It is locked for as long as the process lives, which is how a reader knows that it does.
    file: Option<KeptFile>,
}

// SAFETY: the pointer is to records, which are atomics, in a mapping that is never unmapped.
unsafe impl Send for Records {}
// SAFETY: as above.
unsafe impl Sync for Records {}

impl Records {
    pub fn in_memory() -> Result<Self> {
        Ok(Self { start: map(None)?, bytes: page_size().into(), file: None })
    }

    /// Makes the file `name`, or leaves nothing behind.
    pub fn in_file(directory: &CStr, name: &CStr) -> Result<Self> {
        let directory = open(None, directory, libc::O_PATH | libc::O_DIRECTORY, 0)?;
        // With `O_EXCL`, nothing that is there already is opened, and no link is followed.
        let new = open(Some(&directory), name, libc::O_RDWR | libc::O_CREAT | libc::O_EXCL, 0o644)
            .map_err(|error| Error { reason: "cannot make a file there", ..error })?;
        let records = prepare(&new).and_then(|()| KeptFile::keep(&new)).and_then(|file| {
            let start = map(Some(&new)).inspect_err(|_| file.close())?;
            Ok(Self { start, bytes: page_size().into(), file: Some(file) })
        });
        if records.is_err() {
            // SAFETY: the name ends in NUL.
            unsafe { libc::unlinkat(directory.as_raw_fd(), name.as_ptr(), 0) };
        }
        records
    }

    pub fn all(&self) -> &[Record] {
        // SAFETY: that many bytes are mapped, and have room on the disk. A page is aligned for a
        // record, and any bytes are valid atomics.
        unsafe { slice::from_raw_parts(self.start, self.bytes.load(Acquire) / RECORD_BYTES) }
    }

    /// Doubles the length.
    pub fn grow(&self) -> Result<()> {
        let bytes = 2 * self.bytes.load(Acquire);
        require(bytes <= MAPPED_BYTES, Error::no_memory("there are too many queues"))?;
        self.file.iter().try_for_each(|file| reserve(file.get()?, bytes))?;
        self.bytes.fetch_max(bytes, Release);
        Ok(())
    }

    /// For a forked child. Its descriptor and its mapping would each keep the file locked after the
    /// parent had ended. The queues that it inherited go on counting, in pages that nobody reads.
    pub fn leave_to_parent(&self) {
        let Some(file) = &self.file else { return };
        file.close();
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: this replaces our own mapping, which is only ever used as atomics.
        unsafe { libc::mmap(self.start.cast(), MAPPED_BYTES, READ_WRITE, flags, -1, 0) };
    }
}

/// Locks a new file, and gives it its first page.
fn prepare(new: &File) -> Result<()> {
    let (descriptor, mut flags) = (new.as_raw_fd(), 0);
    // SAFETY: zeros are a valid `flock`, which covers the whole file. Each call gets the type that
    // it takes.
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
    // A daemon's umask would hide the file from the exporter. The directory decides who may read.
    let _ = new.set_permissions(Permissions::from_mode(0o644));
    reserve(new, page_size())
}

fn reserve(file: &File, bytes: usize) -> Result<()> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call fills the struct.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    // Past the limit, the kernel would end the program with SIGXFSZ.
    let too_long = Error { errno: libc::EFBIG, reason: "`ulimit -f` leaves no room for counts" };
    require(bytes as libc::rlim_t <= limit.rlim_cur, too_long)?;
    loop {
        // SAFETY: it touches no memory of ours.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as _) } {
            0 => return Ok(()),
            libc::EINTR => {}
            errno => return Err(Error { errno, reason: "cannot reserve room for counts" }),
        }
    }
}

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

fn map(file: Option<&File>) -> Result<*mut Record> {
    let (flags, descriptor) = match file {
        Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
    };
    // SAFETY: a mapping at an address of the kernel's choice replaces nothing.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), MAPPED_BYTES, READ_WRITE, flags, descriptor, 0) };
    require(start != libc::MAP_FAILED, Error::last("cannot map the counts")).map(|()| start.cast())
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

    #[test]
    fn a_name_that_is_taken_is_neither_opened_nor_removed() {
        let directory = env::temp_dir().join(format!("qedr-rs-count-file-{}", process::id()));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("file"), "precious").unwrap();
        symlink("file", directory.join("link")).unwrap();
        symlink("absent", directory.join("dangling")).unwrap();
        let path = CString::new(directory.as_os_str().as_encoded_bytes()).unwrap();
        let errors = [c"file", c"link", c"dangling"]
            .map(|name| Records::in_file(&path, name).err().map(|error| error.errno));
        let entries = fs::read_dir(&directory).unwrap().count();
        let text = fs::read_to_string(directory.join("file"));
        fs::remove_dir_all(directory).unwrap();
        assert_eq!(errors, [Some(libc::EEXIST); 3]);
        assert_eq!((entries, text.unwrap().as_str()), (3, "precious"));
    }
}
