//! A place for the provider and its links that outlasts this command, for a job script to name.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rdma_core_sys::provider::PRIVATE_ABIS;

use super::{PROVIDER, PROVIDER_STEM, link_provider};

/// The stem of this build's links: in a package, in the `enabled` directory, or else in a copy in
/// the user's cache, which the hosts of a cluster usually share.
pub fn provider_stem(enabled: Option<PathBuf>) -> Result<PathBuf> {
    let contents = PROVIDER.contents()?;
    let packaged = PROVIDER.find().ok().and_then(|path| path.parent().map(Into::into));
    let is_usable = |directory: &PathBuf| can_be_named(directory) && holds(directory, &contents);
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

/// Each build has a directory of its own, so that an upgrade does not disturb a running job.
fn cached(contents: &[u8]) -> Result<PathBuf> {
    const ADVICE: &str = "set XDG_CACHE_HOME to another directory, or run `sudo qedr-rs enable`";
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.with_context(|| format!("there is no home directory; {ADVICE}"))?;
    let parent = cache.join("qedr-rs/providers");
    let directory = parent.join(format!("{:08x}", crc32fast::hash(contents)));
    ensure!(can_be_named(&directory), "RDMAV_DRIVERS cannot name {directory:?}; {ADVICE}");
    if holds(&directory, contents) {
        return Ok(directory);
    }
    // Many jobs may start at once, so each file is made aside and then renamed.
    let copy = || -> io::Result<()> {
        fs::create_dir_all(&directory)?;
        let new = tempfile::tempdir_in(&parent)?;
        let library = new.path().join(PROVIDER.file_name);
        fs::write(&library, contents)?;
        fs::set_permissions(&library, Permissions::from_mode(0o644))?;
        link_provider(new.path())?;
        for entry in fs::read_dir(&new)?.collect::<io::Result<Vec<_>>>()? {
            fs::rename(entry.path(), directory.join(entry.file_name()))?;
        }
        Ok(())
    };
    copy().map_err(|error| {
        anyhow::anyhow!("cannot write {}: {error}; {ADVICE}", directory.display())
    })?;
    Ok(directory)
}
