//! Finding a kernel that the guest can run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const QEDR_DIRECTORY: &str = "kernel/drivers/infiniband/hw/qedr";

/// A kernel with `qedr.ko` and headers.
#[derive(Debug)]
pub struct Kernel {
    /// `/`, or where its packages were unpacked.
    pub root: PathBuf,
    pub release: String,
}

/// The directory in which each entry is the root of a kernel's unpacked packages.
pub fn unpacked_kernels() -> Result<PathBuf> {
    Ok(crate::cache()?.join("kernels"))
}

impl Kernel {
    /// The newest one that is installed, or else the newest that was unpacked.
    pub fn find() -> Result<Self> {
        let unpacked = || Self::newest(entries(&unpacked_kernels().ok()?));
        Self::newest(["/".into()]).or_else(unpacked).context(
            "--vm needs a readable kernel with qedr.ko and its headers; install linux-image-amd64 \
             and linux-headers-amd64, or unpack them with `cargo xtask kernel` in a checkout",
        )
    }

    fn newest(roots: impl IntoIterator<Item = PathBuf>) -> Option<Self> {
        let in_root = |root: PathBuf| {
            entries(&root.join("lib/modules")).filter_map(move |directory| {
                Some(Self { root: root.clone(), release: directory.file_name()?.to_str()?.into() })
            })
        };
        roots.into_iter().flat_map(in_root).filter(Self::is_whole).max_by_key(Self::version)
    }

    fn is_whole(&self) -> bool {
        File::open(self.image()).is_ok()
            && self.qedr().is_some()
            && self.headers().join("Makefile").exists()
    }

    fn version(&self) -> Vec<u32> {
        self.release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect()
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }

    fn headers(&self) -> PathBuf {
        self.modules().join("build")
    }

    /// The headers, by a path that make can take. Kbuild follows links, so where the cache's name
    /// has a space or the like, that is a copy in `scratch`.
    pub fn headers_for_make(&self, scratch: &Path) -> Result<PathBuf> {
        let headers = self.headers().canonicalize()?;
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._+-".contains(byte);
        if self.root == Path::new("/")
            || headers.as_os_str().as_encoded_bytes().iter().all(is_plain)
        {
            return Ok(headers);
        }
        let tools = entries(&self.root.join("usr/lib"))
            .filter_map(|path| Some(Path::new("usr/lib").join(path.file_name()?)))
            .filter(|path| path.to_string_lossy().contains("linux-"));
        let mut copy = Command::new("cp");
        copy.args(["--recursive", "--parents", "usr/src"]).args(tools).arg(scratch);
        let status = copy.current_dir(&self.root).status()?;
        ensure!(status.success(), "cannot copy the kernel's headers to {}", scratch.display());
        Ok(scratch.join(headers.strip_prefix(self.root.canonicalize()?)?))
    }

    /// It may be compressed.
    pub fn qedr(&self) -> Option<PathBuf> {
        entries(&self.modules().join(QEDR_DIRECTORY)).next()
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
#[test]
fn the_newest_kernel_with_every_part_is_chosen() {
    let root = tempfile::tempdir().unwrap();
    let parts = ["boot/vmlinuz-R", "lib/modules/R/build/Makefile", "lib/modules/R/Q/qedr.ko.xz"];
    for (release, missing) in [("6.1.0-9", 9), ("6.1.0-10", 9), ("6.2", 0), ("6.3", 1), ("6.4", 2)]
    {
        for (_, part) in parts.iter().enumerate().filter(|(index, _)| *index != missing) {
            let path = root.path().join(part.replace('R', release).replace('Q', QEDR_DIRECTORY));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
    }
    assert_eq!(Kernel::newest([root.path().into()]).unwrap().release, "6.1.0-10");
}
