//! The guest's first files: this executable as `init`, the modules, and the job.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use qedr_module::Kernel;

use super::job::Job;

pub const JOB: &str = "/job";
/// They are to be loaded in the order of their names.
pub const MODULES: &str = "/modules";
pub const LIBRARIES: &str = "/lib";
/// A link to the kernel's own directory of modules, among the host's files.
pub const ALL_MODULES: &str = "/all-modules";

const EXECUTABLE: &str = "/proc/self/exe";

/// A cpio archive in the `newc` format.
struct Archive {
    file: File,
    directories: BTreeSet<PathBuf>,
}

pub fn build(job: &Job, kernel: &Kernel, modules: &[PathBuf]) -> Result<File> {
    let file = memfd_create("initramfs", MFdFlags::MFD_CLOEXEC)?.into();
    let mut archive = Archive { file, directories: BTreeSet::from(["/".into()]) };
    let in_directory =
        |path: &PathBuf| Path::new(MODULES).join(path.file_name().unwrap_or_default());
    let modules = modules.iter().map(|module| (in_directory(module), module.clone()));
    for (name, source) in
        libraries()?.into_iter().chain(modules).chain([("/init".into(), EXECUTABLE.into())])
    {
        let contents =
            fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        archive.add(&name, libc::S_IFREG, &contents)?;
    }
    archive.add(JOB.as_ref(), libc::S_IFREG, &serde_json::to_vec(job)?)?;
    archive.add(
        ALL_MODULES.as_ref(),
        libc::S_IFLNK,
        kernel.modules().as_os_str().as_encoded_bytes(),
    )?;
    archive.add("TRAILER!!!".as_ref(), 0, &[])?;
    Ok(archive.file)
}

/// What this executable needs to start: each file's place in the guest, and here.
fn libraries() -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut loader = Command::new(EXECUTABLE);
    let listing = loader.env("LD_TRACE_LOADED_OBJECTS", "1").env_remove("LD_PRELOAD").output()?;
    let entry = |line: &str| {
        let names = line.trim().rsplit_once(" (0x")?.0;
        let (name, path) = names.split_once(" => ").unwrap_or((names, names));
        // The loader's own name is absolute, and the vDSO has no file.
        path.contains('/').then(|| (Path::new(LIBRARIES).join(name), path.into()))
    };
    Ok(String::from_utf8(listing.stdout)?.lines().filter_map(entry).collect())
}

impl Archive {
    fn add(&mut self, path: &Path, kind: u32, contents: &[u8]) -> io::Result<()> {
        if let Some(parent) = path.parent().filter(|parent| parent.is_absolute())
            && self.directories.insert(parent.into())
        {
            self.add(parent, libc::S_IFDIR, &[])?;
        }
        let name = [path.as_os_str().as_encoded_bytes(), &[0]].concat();
        let (mode, links) = ((kind | 0o755) as usize, 1);
        let fields = [0, mode, 0, 0, links, 0, contents.len(), 0, 0, 0, 0, name.len(), 0];
        let header = format!("070701{}", fields.map(|field| format!("{field:08x}")).concat());
        for part in [&[header.as_bytes(), &name].concat(), contents] {
            self.file.write_all(part)?;
            self.file.write_all(&[0; 3][..part.len().wrapping_neg() % 4])?;
        }
        Ok(())
    }
}
