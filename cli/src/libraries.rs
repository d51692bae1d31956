//! Where the provider and the emulator are.

pub mod lasting;

use std::borrow::Cow;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use rdma_core_sys::provider::PRIVATE_ABIS;

/// libibverbs adds `-rdmavN.so` to this.
pub const PROVIDER_STEM: &str = "libqedr_rs";

pub struct Library {
    pub file_name: &'static str,
    /// See `build.rs`.
    embedded: Option<&'static [u8]>,
}

macro_rules! library {
    ($file_name:literal) => {
        Library {
            file_name: $file_name,
            #[cfg(embedded)]
            embedded: Some(include_bytes!(concat!(env!("QEDR_RS_LIBRARIES"), "/", $file_name))),
            #[cfg(not(embedded))]
            embedded: None,
        }
    };
}

pub static PROVIDER: Library = library!("libqedr_rs.so");
pub static EMULATOR: Library = library!("libqedr_emu.so");

impl Library {
    /// The file beside this executable, as in a build, or in a package's directory for it.
    pub fn find(&self) -> Result<PathBuf> {
        let beside = env::current_exe()?.with_file_name("");
        let packaged = beside.with_file_name("lib/qedr-rs");
        let in_rpm = beside.with_file_name("lib64/qedr-rs");
        let mut places = [&beside, &packaged, &in_rpm].into_iter();
        places.find_map(|place| place.join(self.file_name).canonicalize().ok()).with_context(|| {
            format!(
                "{} is in neither {} nor {}; in a checkout, `cargo build` makes it",
                self.file_name,
                beside.display(),
                packaged.display()
            )
        })
    }

    pub fn contents(&self) -> Result<Cow<'static, [u8]>> {
        match self.embedded {
            Some(bytes) => Ok(bytes.into()),
            None => Ok(fs::read(self.find()?)?.into()),
        }
    }

    /// Makes the library appear in `directory`, and returns its path there. It is a link if the
    /// file `can_be_linked`, and otherwise a copy.
    pub fn place_in(&self, directory: &Path, can_be_linked: fn(&Path) -> bool) -> Result<PathBuf> {
        let path = directory.join(self.file_name);
        if let Some(file) = self.file()?.filter(|file| can_be_linked(file)) {
            symlink(file, &path)?;
            return Ok(path);
        }
        fs::write(&path, self.contents()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        access(&path, AccessFlags::X_OK)
            .context("the temporary directory is mounted noexec; set TMPDIR to another")?;
        Ok(path)
    }

    /// Where its contents come from, unless they are inside this executable.
    pub fn file(&self) -> Result<Option<PathBuf>> {
        self.embedded.is_none().then(|| self.find()).transpose()
    }
}

/// Gives the provider in `directory` the names that libibverbs looks for, and returns their stem.
pub fn link_provider(directory: &Path) -> io::Result<PathBuf> {
    for abi in PRIVATE_ABIS {
        symlink(PROVIDER.file_name, directory.join(format!("{PROVIDER_STEM}-rdmav{abi}.so")))?;
    }
    Ok(directory.join(PROVIDER_STEM))
}
