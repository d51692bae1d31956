//! The temporary directory of a session, from which its programs load libraries.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use tempfile::TempDir;

use crate::access;

/// Who runs in a session.
#[derive(Clone, Copy, PartialEq)]
pub enum Users {
    OnlyThis,
    /// Root starts the programs, and they may drop to any other user.
    Any,
}

pub struct Directory {
    pub top: TempDir,
    /// Where the files are. Only the session's processes know its name, as nobody can list `top`.
    pub inner: PathBuf,
    users: Users,
}

impl Directory {
    /// No other user can enter it before [`Self::admit`].
    pub fn new(users: Users) -> Result<Self> {
        let parent = parent(users);
        let make = || -> io::Result<_> {
            let private = Permissions::from_mode(0o700);
            let mut builder = tempfile::Builder::new();
            let top = builder.prefix("qedr-rs-").permissions(private).tempdir_in(&parent)?;
            // The hasher has its keys from the kernel's random source.
            let inner = top.path().join(format!("{:016x}", RandomState::new().hash_one(())));
            fs::create_dir(&inner)?;
            Ok(Self { top, inner, users })
        };
        make().with_context(|| format!("cannot make a directory in {}", parent.display()))
    }

    /// Lets the session's users read what is there now.
    pub fn admit(&self) -> io::Result<()> {
        if self.users == Users::Any {
            access::publish(&self.inner)?;
            access::set_mode(self.top.path(), 0o711)?;
        }
        Ok(())
    }

    /// Lets the session's users write to a file or directory. Nothing is ever loaded from one.
    pub fn let_write(&self, path: &Path) -> io::Result<()> {
        match self.users {
            Users::OnlyThis => Ok(()),
            Users::Any => access::set_mode(path, if path.is_dir() { 0o777 } else { 0o666 }),
        }
    }
}

/// `TMPDIR`, unless the session's programs could not use it, or not safely.
fn parent(users: Users) -> PathBuf {
    // `LD_PRELOAD` and `RDMAV_DRIVERS` have no quoting, and libibverbs keeps paths in short buffers.
    let is_plain = |path: &str| {
        path.starts_with('/') && path.len() <= 128 && !path.contains([' ', '\t', ':', ';', '$'])
    };
    let holds_libraries = |path: &Path| {
        let forbidding = FsFlags::ST_NOEXEC | FsFlags::ST_RDONLY;
        statvfs(path).is_ok_and(|mount| !mount.flags().intersects(forbidding))
    };
    let suits = |path: &PathBuf| match users {
        _ if !path.to_str().is_some_and(is_plain) => false,
        Users::OnlyThis => access::is_guarded(path),
        Users::Any => access::suits_any_user(path) && holds_libraries(path),
    };
    let for_root = (users == Users::Any).then(|| "/var/cache".into());
    let mut places = [env::temp_dir(), "/tmp".into()].into_iter().chain(for_root);
    places.find(suits).unwrap_or_else(|| "/tmp".into())
}
