//! The running processes that use a FastLinQ. A process keeps the provider that it loaded, whatever
//! is enabled, disabled or upgraded afterwards.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use qedr_emu_api::config::DIRECTORY_VARIABLE;
use serde::Serialize;

use crate::libraries::PROVIDER;
use crate::nic::Nic;
use crate::provider::{DRIVER_VARIABLES, Provider};
use crate::{counts, output};

const STOCK_STEM: &str = "libqedr-rdmav";

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    program: String,
    /// Those that it has open.
    devices: BTreeSet<String>,
    /// The library that serves them. `None` if that cannot be told.
    provider: Option<PathBuf>,
    /// Why it should be restarted.
    pub restart: Option<Restart>,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[strum(to_string = "a qedr-rs that has since been replaced or removed")]
    Replaced,
    #[strum(to_string = "another build of qedr-rs than this command's")]
    OtherBuild,
    #[strum(to_string = "the stock provider, though qedr-rs is enabled")]
    Enabled,
    #[strum(to_string = "qedr-rs, though it is no longer enabled")]
    Disabled,
}

/// A file in a process's memory.
struct Mapped<'a> {
    path: &'a Path,
    is_deleted: bool,
}

/// What a process's environment says of its provider.
#[derive(PartialEq)]
enum Choice {
    Of(Provider),
    None,
    /// It has overwritten its environment, as a daemon does to set its title.
    Unknown,
}

/// Those that this user may examine. Root may examine all. `enabled` is the directory of the
/// provider that `enable` has made the default, if any.
pub fn using(nics: &[Nic], enabled: Option<&Path>) -> Vec<Process> {
    let nodes = nics.iter().filter_map(|nic| Some((nic.node().ok()?, nic.name.as_str())));
    let nodes: Vec<_> = nodes.collect();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let others = ids.filter(|&pid| pid != process::id());
    others.filter_map(|pid| Process::examine(pid, &nodes, enabled)).collect()
}

impl Process {
    /// `None` if it uses none of the `nodes`, and has no outdated provider for when it does.
    fn examine(pid: u32, nodes: &[(PathBuf, &str)], enabled: Option<&Path>) -> Option<Self> {
        let is_enabled = enabled.is_some();
        let directory = PathBuf::from(format!("/proc/{pid}"));
        let maps = fs::read(directory.join("maps")).ok()?;
        let files: Vec<_> = maps.split(|&byte| byte == b'\n').filter_map(Mapped::on).collect();
        // Each run has emulated NICs of its own.
        let run = env::var_os(DIRECTORY_VARIABLE).filter(|_| qedr_emu_api::is_emulated());
        let run = run.and_then(|run| fs::canonicalize(run).ok());
        if run.as_ref().is_some_and(|run| !files.iter().any(|file| file.path.starts_with(run))) {
            return None;
        }
        // Both providers map the doorbells when they open a device.
        let is_open = |node: &Path| {
            let emulated = format!("/memfd:{}", node.display());
            let doorbells = if run.is_some() { emulated.as_ref() } else { node };
            files.iter().any(|file| file.path == doorbells)
        };
        let open = nodes.iter().filter(|(node, _)| is_open(node));
        let devices: BTreeSet<_> = open.map(|(_, name)| name.to_string()).collect();

        // A process has a second build only if a variable named it, and then that one came first.
        let builds = files.iter().filter(|file| Provider::of(file.path) == Provider::Ours);
        let ours = builds.min_by_key(|file| file.path.parent() == enabled);
        let stock = files.iter().find(|file| {
            file.path.file_name().is_some_and(|it| it.as_bytes().starts_with(STOCK_STEM.as_bytes()))
        });
        // libibverbs loads every provider that it knows, and the first one gets the device.
        let choice = Choice::of(&directory);
        let served = match (ours, stock, &choice) {
            (None, _, _) | (_, Some(_), Choice::Of(Provider::Stock)) => stock,
            (_, Some(_), Choice::Unknown) if is_enabled => None,
            _ => ours,
        };
        let is_ours = served.is_some_and(|file| Provider::of(file.path) == Provider::Ours);
        let restart = match ours.filter(|_| is_ours || served.is_none()) {
            Some(file) if file.is_deleted => Some(Restart::Replaced),
            Some(file) if is_other_build(&directory, file.path) => Some(Restart::OtherBuild),
            Some(_) => (!is_enabled && choice == Choice::None).then_some(Restart::Disabled),
            None => (is_enabled && choice != Choice::Of(Provider::Stock) && !devices.is_empty())
                .then_some(Restart::Enabled),
        };
        let is_of_interest = !devices.is_empty() || restart.is_some() && !nodes.is_empty();
        let program = fs::read(directory.join("comm")).ok().filter(|_| is_of_interest)?;
        let program = String::from_utf8_lossy(&program).trim_end().into();
        let provider = served.map(|file| file.path.to_string_lossy().into_owned().into());
        Some(Self { pid, program, devices, provider, restart })
    }

    /// Its line in `doctor`'s text.
    pub fn describe(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let devices = Vec::from_iter(self.devices.iter().map(String::as_str)).join(",");
        let devices = if devices.is_empty() { "no device yet" } else { &devices };
        let provider = match &self.provider {
            Some(path) => format!("{}, {}", Provider::of(path), path.display()),
            None => "qedr-rs, unless RDMAV_DRIVERS chose stock".into(),
        };
        writeln!(out, "  {self} on {devices}: {}", output::printable(&provider))
    }
}

impl Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ({})", output::printable(&self.program), self.pid)
    }
}

impl<'a> Mapped<'a> {
    /// The file that a line of `maps` names, if any. No earlier field has a slash.
    fn on(line: &'a [u8]) -> Option<Self> {
        let name = &line[line.iter().position(|&byte| byte == b'/')?..];
        let deleted = name.strip_suffix(b" (deleted)");
        let path = OsStr::from_bytes(deleted.unwrap_or(name)).as_ref();
        Some(Self { path, is_deleted: deleted.is_some() })
    }
}

impl Choice {
    fn of(process: &Path) -> Self {
        let Ok(bytes) = fs::read(process.join("environ")) else { return Self::Unknown };
        let text = String::from_utf8_lossy(&bytes);
        let variables = text.split_terminator('\0').map(|entry| entry.split_once('='));
        let value_of = |wanted| variables.clone().flatten().find(|(name, _)| *name == wanted);
        match DRIVER_VARIABLES.into_iter().find_map(value_of) {
            Some((_, list)) => Provider::first_in(list).map_or(Self::None, Self::Of),
            None if variables.clone().all(|entry| entry.is_some()) => Self::None,
            None => Self::Unknown,
        }
    }
}

/// The path is the process's own, which in a container is not ours.
fn is_other_build(process: &Path, library: &Path) -> bool {
    let compare = || -> anyhow::Result<bool> {
        let (ours, mut theirs) = (PROVIDER.contents()?, Vec::new());
        let path = process.join("root").join(library.strip_prefix("/")?);
        counts::file::open_untrusted(&path)?
            .take(ours.len() as u64 + 1)
            .read_to_end(&mut theirs)?;
        Ok(*ours != theirs)
    };
    compare().unwrap_or(false)
}
