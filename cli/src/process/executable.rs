//! The programs that a command line names, and what they are linked with.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use memchr::memmem;
use object::{Object, ObjectSection, ReadCache};

/// A launcher and its options come before the program. Later words are the program's own input.
const MOST_WORDS: usize = 64;

pub struct Executable {
    /// With links resolved.
    pub path: PathBuf,
    /// The shared libraries that it starts with.
    pub libraries: Vec<PathBuf>,
}

impl Executable {
    /// Not only the first word, which is often `mpirun`, `env` or `timeout`.
    pub fn all_in(command: &[OsString]) -> Vec<Self> {
        let paths = command.iter().take(MOST_WORDS).filter_map(find);
        paths
            .map(|path| Self { libraries: linked_libraries(&path).unwrap_or_default(), path })
            .collect()
    }

    /// Such a libibverbs has no code to load a provider. Its symbols may have been stripped, so
    /// this looks for a warning that every release has.
    pub fn has_static_libibverbs(&self) -> bool {
        let constants = section(&self.path, ".rodata").unwrap_or_default();
        // In two parts, or this program would find the text in itself.
        let mut warnings = memmem::find_iter(&constants, "RLIMIT_MEMLOCK is ");
        warnings.any(|at| {
            constants[..at]
                .strip_suffix(b" Warning: ")
                .is_some_and(|start| start.ends_with(b"libibverbs:"))
        })
    }
}

/// The file that a shell would run, with links resolved.
pub fn find(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    which::which(name).ok()?.canonicalize().ok()
}

fn section(path: &Path, name: &str) -> Option<Vec<u8>> {
    let file = ReadCache::new(File::open(path).ok()?);
    Some(object::File::parse(&file).ok()?.section_by_name(name)?.data().ok()?.into())
}

/// Asks our own dynamic loader, which runs none of the program's code.
fn linked_libraries(program: &Path) -> Option<Vec<PathBuf>> {
    section(program, ".interp")?;
    let loader = section("/proc/self/exe".as_ref(), ".interp")?;
    let mut loader = Command::new(OsStr::from_bytes(loader.strip_suffix(&[0])?));
    let list = loader.arg("--list").arg(program).stdin(Stdio::null()).output().ok()?.stdout;
    // As in "libmpi.so.40 => /usr/lib/libmpi.so.40 (0x00007f0000000000)".
    let path_in = |line: &str| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into());
    Some(String::from_utf8_lossy(&list).lines().filter_map(path_in).collect())
}
