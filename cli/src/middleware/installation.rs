//! Where an MPI, UCX or libfabric keeps its files.

use std::fs;
use std::path::{Path, PathBuf};

use memchr::memmem;

/// The directory that holds `bin` and `lib`, given a program or a library under one of them.
pub fn prefix_of(file: &Path) -> Option<PathBuf> {
    let is_top = |path: &&Path| ["bin", "lib", "lib64"].iter().any(|name| path.ends_with(name));
    // Debian has a level more, for the architecture.
    let top = file.ancestors().skip(1).take(2).find(is_top)?;
    top.canonicalize().ok()?.parent().map(Into::into)
}

/// Whether `library` is a release of `name`, such as `libucs`.
pub fn is_library(library: &Path, name: &str) -> bool {
    let file_name = library.file_name().unwrap_or_default().to_string_lossy();
    file_name.strip_prefix(name).is_some_and(|rest| rest.starts_with(".so"))
}

fn etc(prefix: &Path) -> PathBuf {
    if prefix == Path::new("/usr") { "/etc".into() } else { prefix.join("etc") }
}

pub fn ucx_file(prefix: &Path) -> PathBuf {
    etc(prefix).join("ucx/ucx.conf")
}

pub fn libfabric_file(prefix: &Path) -> PathBuf {
    etc(prefix).join("libfabric.conf")
}

/// Older releases of libfabric read no file.
pub fn reads_libfabric_file(library: &Path) -> bool {
    fs::read(library).is_ok_and(|bytes| memmem::find(&bytes, b"/libfabric.conf").is_some())
}

pub fn open_mpi_file(prefix: &Path) -> PathBuf {
    let debians = etc(prefix).join("openmpi");
    if debians.is_dir() { debians } else { etc(prefix) }.join("openmpi-mca-params.conf")
}

/// Every MPICH that has a file has this one, whatever its prefix. It can set any variable.
pub const MPICH_FILE: &str = "/etc/mpich.conf";
