//! What the user and the administrator have already told MPI, UCX and libfabric.
//!
//! A variable beats each of these libraries' files, so one of ours must not be set against them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::formats::{self, OPEN_MPI_PREFIX};
use super::installation::{self, is_library, prefix_of};
use crate::process::executable::{self, Executable};

/// An installation that a job may use has one of these on `PATH`.
const TOOLS: [&str; 4] = ["mpiexec", "mpirun", "ucx_info", "fi_info"];

pub struct Choice {
    /// As a variable would be named.
    pub name: String,
    pub value: String,
    pub file: Option<PathBuf>,
}

#[derive(Default)]
pub struct Choices {
    /// The strongest first.
    all: Vec<Choice>,
    pub links_mpich_with_libfabric: bool,
}

impl Choices {
    /// For a command with these `arguments` and `executables`; a job script has none yet.
    pub fn read(arguments: &[&OsStr], executables: &[Executable]) -> Self {
        let variables = env::vars_os().map(|(name, value)| Choice {
            name: name.to_string_lossy().into(),
            value: value.to_string_lossy().into(),
            file: None,
        });
        let mut all: Vec<_> = in_arguments(arguments).into_iter().chain(variables).collect();
        for file in ucx_files(executables) {
            all.extend(in_file(&file, formats::ucx));
        }
        let links = |wanted: &dyn Fn(&PathBuf) -> bool| {
            executables.iter().any(|program| program.libraries.iter().any(wanted))
        };
        let has_old_libfabric = links(&|library| {
            is_library(library, "libfabric") && !installation::reads_libfabric_file(library)
        });
        for prefix in prefixes("libfabric", executables).into_iter().filter(|_| !has_old_libfabric)
        {
            all.extend(in_file(&installation::libfabric_file(&prefix), formats::libfabric));
        }
        for file in open_mpi_files(executables) {
            all.extend(in_file(&file, formats::open_mpi));
        }
        let is_mpich = |library: &PathBuf| {
            library.ends_with("libmpi.so.12") || is_library(library, "libmpich")
        };
        if links(&is_mpich) || !links(&|library| is_library(library, "libmpi")) {
            all.extend(in_file(installation::MPICH_FILE.as_ref(), formats::mpich));
        }
        let has_libfabric = links(&|library| is_library(library, "libfabric"));
        Self { all, links_mpich_with_libfabric: links(&is_mpich) && has_libfabric }
    }

    pub fn of(&self, names: &[&str]) -> Option<&Choice> {
        self.all.iter().find(|choice| names.contains(&choice.name.as_str()))
    }
}

/// As `env` takes them, `NAME=VALUE`, as MPICH does, `-genv NAME VALUE`, and as Open MPI does.
fn in_arguments(arguments: &[&OsStr]) -> Vec<Choice> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let joined = words.iter().filter_map(|word| word.split_once('='));
    let apart = words.windows(3).filter(|words| ["-genv", "-env"].contains(&words[0]));
    let pairs = joined.chain(apart.map(|words| (words[1], words[2])));
    let pairs = pairs.map(|(name, value)| (name.into(), value.into()));
    let pairs = pairs.chain(formats::open_mpi_options(&words));
    pairs.map(|(name, value)| Choice { name, value, file: None }).collect()
}

fn in_file(path: &Path, format: fn(&str) -> formats::Pairs) -> Vec<Choice> {
    let bytes = if path.is_file() { fs::read(path).unwrap_or_default() } else { Vec::new() };
    let pairs = format(&String::from_utf8_lossy(&bytes)).into_iter();
    pairs.map(|(name, value)| Choice { name, value, file: Some(path.into()) }).collect()
}

/// The installation of `library` that the command is linked with. If it has none it may load one
/// later, as Python and Open MPI 4 do, so this gives every installation that is within its reach.
fn prefixes(library: &str, executables: &[Executable]) -> Vec<PathBuf> {
    let linked = |name| {
        let all = executables.iter().flat_map(|program| &program.libraries);
        all.filter(move |path| is_library(path, name)).cloned()
    };
    let mut files: Vec<_> = linked(library).collect();
    if files.is_empty() {
        files.extend(linked("libmpi"));
        files.extend(executables.iter().map(|program| program.path.clone()));
        files.extend(TOOLS.into_iter().filter_map(executable::find));
        let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        files.extend(env::split_paths(&searched).map(|directory| directory.join(library)));
    }
    let mut prefixes: Vec<_> = files.iter().filter_map(|file| prefix_of(file)).collect();
    prefixes.dedup();
    prefixes
}

fn ucx_files(executables: &[Executable]) -> Vec<PathBuf> {
    let own = [Some(".".into()), env::var_os("UCX_CONFIG_DIR"), env::var_os("HOME")];
    let own = own.into_iter().flatten().map(|directory| Path::new(&directory).join("ucx.conf"));
    // Older releases read the second.
    let installed =
        |prefix: PathBuf| [installation::ucx_file(&prefix), prefix.join("etc/ucx.conf")];
    own.chain(prefixes("libucs", executables).into_iter().flat_map(installed)).collect()
}

fn open_mpi_files(executables: &[Executable]) -> Vec<PathBuf> {
    let lists = ["mca_base_param_files", "mca_param_files"]
        .map(|name| env::var(format!("{OPEN_MPI_PREFIX}{name}")).unwrap_or_default());
    let listed = lists.iter().flat_map(|list| list.split([',', ':'])).map(PathBuf::from);
    let own = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let installed = prefixes("libmpi", executables);
    listed.chain(own).chain(installed.iter().map(|it| installation::open_mpi_file(it))).collect()
}
