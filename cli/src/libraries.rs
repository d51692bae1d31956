//! Where the provider and the emulator are.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};

/// The private ABI numbers of the libibverbs releases that the provider serves.
pub const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];

#[derive(Clone, Copy)]
pub struct Library {
    pub file_name: &'static str,
}

pub const PROVIDER: Library = Library { file_name: "libqedr_rs.so" };
pub const EMULATOR: Library = Library { file_name: "libqedr_emu.so" };

impl Library {
    /// The file beside this executable, as in a build, or in `../lib/qedr-rs`, as in a package.
    fn find(self) -> Result<PathBuf> {
        let beside = env::current_exe()?.with_file_name("");
        let packaged = beside.with_file_name("lib/qedr-rs");
        let mut places = [&beside, &packaged].into_iter();
        places.find_map(|place| place.join(self.file_name).canonicalize().ok()).with_context(|| {
            format!(
                "{} is in neither {} nor {}; in a checkout, `cargo build` makes it",
                self.file_name,
                beside.display(),
                packaged.display()
            )
        })
    }

    /// Makes the library appear in `directory`, and returns its path there.
    pub fn place_in(self, directory: &Path) -> Result<PathBuf> {
        let path = directory.join(self.file_name);
        symlink(self.find()?, &path)?;
        Ok(path)
    }
}

/// Gives the provider in `directory` the names that libibverbs looks for, and returns their stem.
pub fn link_provider(directory: &Path) -> io::Result<PathBuf> {
    for abi in PRIVATE_ABIS {
        symlink(PROVIDER.file_name, directory.join(format!("libqedr_rs-rdmav{abi}.so")))?;
    }
    Ok(directory.join("libqedr_rs"))
}
