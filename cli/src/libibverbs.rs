//! Facts about the libibverbs that programs load here.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rdma_core_sys::provider::PRIVATE_ABIS;
use serde::Serialize;

#[derive(Serialize)]
pub struct Libibverbs {
    pub path: PathBuf,
    /// Of rdma-core, such as `44.0`.
    pub release: Option<String>,
    pub private_abi: Option<u32>,
    /// Whether the provider serves that ABI.
    pub supported: bool,
    /// Where the `.driver` files are.
    pub config_directory: Option<PathBuf>,
}

impl Libibverbs {
    pub fn find() -> Result<Self> {
        let path = qedr_client::library()?.path()?;
        // No function gives these settings of its build, but each is a string in the file.
        let file = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let strings = || file.split(|&byte| byte == 0);
        let private_abi = strings().find_map(|string| {
            str::from_utf8(string.strip_prefix(b"IBVERBS_PRIVATE_")?).ok()?.parse().ok()
        });
        let config_directory = strings().find(|string| string.ends_with(b"/libibverbs.d"));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self {
            // As in libibverbs.so.1.14.44.0.
            release: name.splitn(5, '.').nth(4).map(Into::into),
            private_abi,
            supported: private_abi.is_some_and(|abi| PRIVATE_ABIS.contains(&abi)),
            config_directory: config_directory.map(|string| OsStr::from_bytes(string).into()),
            path,
        })
    }

    pub fn ensure_supported(&self) -> Result<()> {
        ensure!(self.supported, "qedr-rs does not know this libibverbs ({})", self.describe());
        Ok(())
    }

    pub fn describe(&self) -> String {
        let release = self.release.as_deref().unwrap_or("of unknown release");
        format!("rdma-core {release}, {}", self.path.display())
    }
}
