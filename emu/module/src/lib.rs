//! The guest's kernel: a distribution's own, with one more module that stands in for `qed`.

mod build;
mod kernel;

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

pub use build::{SOURCE, modules};
pub use kernel::{Kernel, unpacked_kernels};

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home directory for a cache; set XDG_CACHE_HOME")?.join("qedr-rs"))
}

/// Finds a program on `PATH` or among the administrator's, or says which package has it.
pub fn program(name: &str, package: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let found = directories.map(|directory| directory.join(name)).find(|path| path.is_file());
    found.with_context(|| format!("--vm needs {name}; install the package {package}"))
}
