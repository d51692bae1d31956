//! Finding a kernel that the guest can run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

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

    pub fn headers(&self) -> PathBuf {
        self.modules().join("build")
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
