//! The private directory and the environment that put a command on one provider.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use qedr_emu_api::config::DIRECTORY_VARIABLE;
use qedr_emu_api::sysfs;
use tempfile::TempDir;

use crate::emulation::{self, Emulation};
use crate::libraries::{self, EMULATOR, PROVIDER};
use crate::passes;
use crate::provider::Provider;

pub struct Session {
    environment: Vec<(&'static str, OsString)>,
    pub emulation: Option<Emulation>,
    directory: TempDir,
}

impl Session {
    pub fn new(provider: Provider, emulate: Option<&emulation::Options>) -> Result<Self> {
        let directory = private_directory()?;
        let path = directory.path();
        PROVIDER.place_in(path)?;
        let driver = match provider {
            Provider::Ours => libraries::link_provider(path)?,
            // Named outright, so that it wins even where ours is enabled.
            Provider::Stock => PathBuf::from("qedr"),
        };
        let mut environment = vec![first_in("RDMAV_DRIVERS", driver)];
        let mut emulation = None;
        if let Some(options) = emulate {
            environment.push(last_in("LD_PRELOAD", &EMULATOR.place_in(path)?));
            // For a program whose own default options take the place of the emulator's.
            environment.push(first_in("ASAN_OPTIONS", "verify_asan_link_order=0"));
            // The NIC's thread must not stop a program from using a NIC in a forked child.
            environment.push(first_in("TSAN_OPTIONS", "die_after_fork=0"));
            environment.push((DIRECTORY_VARIABLE, path.into()));
            environment.push((sysfs::VARIABLE, sysfs::root(path).into()));
            let doorbells = passes::setting_for_model(&options.quirks);
            environment.extend(doorbells.map(|it| (it.name, it.value.into())));
            emulation = Some(Emulation::prepare(path, provider, options)?);
        }
        Ok(Self { environment, emulation, directory })
    }

    /// It is deleted with the session.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.environment.iter().cloned());
        command
    }
}

/// `LD_PRELOAD` and `RDMAV_DRIVERS` have no quoting and libibverbs keeps paths in short buffers,
/// so a `TMPDIR` that they cannot carry is passed over.
fn private_directory() -> Result<TempDir> {
    let is_plain = |path: &str| {
        path.starts_with('/') && path.len() <= 128 && !path.contains([' ', '\t', ':', ';', '$'])
    };
    let parent = Some(env::temp_dir()).filter(|path| path.to_str().is_some_and(is_plain));
    let parent = parent.unwrap_or_else(|| "/tmp".into());
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let directory =
        tempfile::Builder::new().prefix("qedr-rs-").permissions(private).tempdir_in(&parent);
    directory.with_context(|| format!("cannot make a directory in {}", parent.display()))
}

fn inherited(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|list| !list.is_empty())
}

fn first_in(variable: &'static str, entry: impl Into<OsString>) -> (&'static str, OsString) {
    let entries: Vec<_> = [entry.into()].into_iter().chain(inherited(variable)).collect();
    (variable, entries.join(OsStr::new(":")))
}

/// Sanitizer runtimes insist on being the first preloaded library.
fn last_in(variable: &'static str, entry: &Path) -> (&'static str, OsString) {
    let entries: Vec<_> = inherited(variable).into_iter().chain([entry.into()]).collect();
    (variable, entries.join(OsStr::new(":")))
}
