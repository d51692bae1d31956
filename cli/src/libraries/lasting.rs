//! A place for the provider and its links that outlasts this command, for a job script to name.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::stat::{Mode, umask};
use rdma_core_sys::provider::PRIVATE_ABIS;

use super::{PROVIDER, PROVIDER_STEM, link_provider};
use crate::access;

/// The stem of this build's links: in a package, in the `enabled` directory, or else in a copy in
/// the user's cache, which the hosts of a cluster usually share. Root's cache is `/var/cache`.
pub fn provider_stem(enabled: Option<PathBuf>) -> Result<PathBuf> {
    let contents = PROVIDER.contents()?;
    let packaged = PROVIDER.find().ok().and_then(|path| path.parent().map(Into::into));
    let is_usable = |directory: &PathBuf| {
        can_be_named(directory)
            && holds(directory, &contents)
            && (!access::is_root() || is_safe(directory))
    };
    let directory = match packaged.into_iter().chain(enabled).find(is_usable) {
        Some(directory) => directory,
        None => cached(&contents)?,
    };
    Ok(directory.join(PROVIDER_STEM))
}

/// libibverbs splits its list at `:` and `;`, and `eval` without quotes keeps only lone spaces.
fn can_be_named(directory: &Path) -> bool {
    let is_plain = |path: &str| !path.contains([':', ';', '\t', '\n']) && !path.contains("  ");
    directory.is_absolute() && directory.to_str().is_some_and(is_plain)
}

fn holds(directory: &Path, contents: &[u8]) -> bool {
    let has_link = |abi| directory.join(format!("{PROVIDER_STEM}-rdmav{abi}.so")).exists();
    PRIVATE_ABIS.iter().all(has_link)
        && fs::read(directory.join(PROVIDER.file_name)).is_ok_and(|file| file == contents)
}

/// Root's programs may drop root, so they need a place that every user can read.
fn is_safe(directory: &Path) -> bool {
    let library = directory.join(PROVIDER.file_name);
    if access::is_root() { access::suits_any_user(&library) } else { access::is_guarded(&library) }
}

/// Each build has a directory of its own, so that an upgrade does not disturb a running job.
fn cached(contents: &[u8]) -> Result<PathBuf> {
    const ADVICE: &str = "set XDG_CACHE_HOME to another directory, or run `sudo qedr-rs enable`";
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = match access::is_root() {
        true => Some("/var/cache".into()),
        false => env::home_dir().map(|home| home.join(".cache")),
    };
    let name = format!("qedr-rs/providers/{:08x}", crc32fast::hash(contents));
    let mut places = chosen.into_iter().chain(usual).map(|cache| cache.join(&name));
    let directory = places.find(|directory| is_safe(directory)).with_context(|| {
        format!("there is no cache directory that other users cannot change; {ADVICE}")
    })?;
    ensure!(can_be_named(&directory), "RDMAV_DRIVERS cannot name {directory:?}; {ADVICE}");
    if !holds(&directory, contents) {
        copy(contents, &directory)
            .map_err(|error| anyhow!("cannot write {}: {error}; {ADVICE}", directory.display()))?;
    }
    // Someone else may have been first to make it, in a directory such as /tmp.
    ensure!(is_safe(&directory), "another user can change {}; {ADVICE}", directory.display());
    Ok(directory)
}

/// Many jobs may start at once, so each file is made aside and then renamed.
fn copy(contents: &[u8], directory: &Path) -> io::Result<()> {
    // This command has one thread, and makes no other file.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    fs::create_dir_all(directory)?;
    let new = tempfile::tempdir_in(directory)?;
    fs::write(new.path().join(PROVIDER.file_name), contents)?;
    link_provider(new.path())?;
    for entry in fs::read_dir(&new)?.collect::<io::Result<Vec<_>>>()? {
        fs::rename(entry.path(), directory.join(entry.file_name()))?;
    }
    Ok(())
}
