//! The directory and the environment that put a command on one provider.

mod directory;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use qedr_emu_api::config::DIRECTORY_VARIABLE;
use qedr_emu_api::sysfs;

use self::directory::{Directory, Users};
use crate::emulation::{self, Emulation};
use crate::libraries::{self, EMULATOR, PROVIDER};
use crate::process::keeper::{Belongings, Keeper};
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::{access, passes};

pub struct Session {
    environment: Vec<(&'static str, OsString)>,
    pub emulation: Option<Emulation>,
    directory: Directory,
    /// Removes the directory in our place, once the command's daemons have ended.
    keeper: Option<Keeper>,
}

impl Session {
    /// For this program's own helpers.
    pub fn new(provider: Provider, emulate: Option<&emulation::Options>) -> Result<Self> {
        Self::for_users(Users::OnlyThis, provider, emulate)
    }

    /// For a user's command, which may drop root.
    pub fn for_command(provider: Provider, emulate: Option<&emulation::Options>) -> Result<Self> {
        let users = if access::is_root() { Users::Any } else { Users::OnlyThis };
        Self::for_users(users, provider, emulate)
    }

    fn for_users(
        users: Users,
        provider: Provider,
        emulate: Option<&emulation::Options>,
    ) -> Result<Self> {
        let directory = Directory::new(users)?;
        let path = &*directory.inner;
        let can_be_linked: fn(&Path) -> bool =
            if users == Users::Any { access::suits_any_user } else { |_| true };
        PROVIDER.place_in(path, can_be_linked)?;
        let driver = match provider {
            Provider::Ours => libraries::link_provider(path)?,
            // Named outright, so that it wins even where ours is enabled.
            Provider::Stock => PathBuf::from("qedr"),
        };
        let mut environment = vec![first_in("RDMAV_DRIVERS", driver)];
        let mut emulation = None;
        if let Some(options) = emulate {
            environment.push(last_in("LD_PRELOAD", &EMULATOR.place_in(path, can_be_linked)?));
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
        directory.admit()?;
        let mut written = emulation.iter().flat_map(Emulation::written_paths);
        written.try_for_each(|path| directory.let_write(&path))?;
        drop(written);
        Ok(Self { environment, emulation, directory, keeper: None })
    }

    /// It is deleted with the session.
    pub fn directory(&self) -> &Path {
        &self.directory.inner
    }

    /// Lets the session's processes write to `path`, which is in its directory, as any user.
    pub fn let_write(&self, path: &Path) -> io::Result<()> {
        self.directory.let_write(path)
    }

    /// The file that the user knows, if `library` is the session's copy of the provider.
    pub fn original_of(&self, library: &Path) -> PathBuf {
        let copy = self.directory().join(PROVIDER.file_name).canonicalize();
        let original = PROVIDER.file().ok().flatten();
        original.filter(|_| copy.is_ok_and(|copy| copy == library)).unwrap_or(library.into())
    }

    /// Runs `command` to its end. What it leaves running keeps the provider, and any emulated NIC.
    pub fn run(&mut self, supervisor: &Supervisor, command: &mut Command) -> Result<Ending> {
        let descriptors = self.emulation.iter().flat_map(Emulation::descriptors).collect();
        let belongings = Belongings { directory: self.directory.top.path(), descriptors };
        let (ending, keeper) = supervisor.run_kept(command, &belongings)?;
        self.directory.top.disable_cleanup(keeper.is_some());
        self.keeper = keeper;
        Ok(ending)
    }

    /// Whether the command has left processes running.
    pub fn has_daemons(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.environment.iter().cloned());
        command
    }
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
