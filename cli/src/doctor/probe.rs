//! Starting a library or its tool for a moment, to see what it chooses.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, ptr};

use anyhow::{Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::middleware::installation::is_library;
use crate::process::{Ending, Supervisor};
use crate::session::Session;

/// The hidden option of `doctor` that calls [`start_mpi`].
pub const MPI_OPTION: &str = "start-mpi";
pub const LIMIT: Duration = Duration::from_secs(20);
/// With these, an MPI that is started inside a job would try to join it.
const JOB_VARIABLES: [&str; 6] =
    ["PMI_", "PMIX_", "SLURM_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_"];

/// What a program said, and the libraries that it loaded.
pub struct Probe {
    lines: Vec<String>,
    libraries: Vec<PathBuf>,
    /// How it ended, unless it succeeded.
    pub failure: Option<String>,
}

impl Probe {
    pub fn of(supervisor: &Supervisor, command: &mut Command) -> Result<Self> {
        let mut output = File::from(memfd_create("probe", MFdFlags::MFD_CLOEXEC)?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        // The dynamic loader then names each library, including those that are opened later.
        command.env("LD_DEBUG", "files").env_remove("LD_DEBUG_OUTPUT");
        // libfabric loads PSM, which would leave a file here after a crash.
        command.env("IPATH_NO_BACKTRACE", "1").env("HFI_NO_BACKTRACE", "1");
        let ending = supervisor.run_within(command, Some(LIMIT));
        supervisor.stop_if_interrupted()?;
        let failure = match ending {
            Ok(Ending::SUCCESS) => None,
            Ok(ending) => Some(ending.to_string()),
            Err(error) => Some(format!("{error:#}")),
        };
        let mut bytes = Vec::new();
        output.rewind()?;
        output.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let loaded = text.lines().filter_map(|line| line.split_once("\tcalling init: "));
        let is_the_loaders = |line: &&str| {
            line.split_once(":\t").is_some_and(|(pid, _)| pid.trim().parse::<u32>().is_ok())
        };
        Ok(Self {
            libraries: loaded.map(|(_, path)| path.into()).collect(),
            lines: text.lines().filter(|line| !is_the_loaders(line)).map(Into::into).collect(),
            failure,
        })
    }

    /// Starts and ends an MPI job of one process, in which the library says what it selects.
    pub fn of_mpi(supervisor: &Supervisor, session: &Session, library: &Path) -> Result<Self> {
        let mut command = session.command(env::current_exe()?);
        command.args(["doctor", &format!("--{MPI_OPTION}")]).arg(library);
        for (name, _) in env::vars_os() {
            if JOB_VARIABLES
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.envs([
            ("OMPI_MCA_ess_singleton_isolated", "1"),
            ("OMPI_MCA_pml_base_verbose", "10"),
            ("OMPI_MCA_opal_common_ofi_verbose", "1"),
            ("MPIR_CVAR_DEBUG_SUMMARY", "1"),
        ]);
        Self::of(supervisor, &mut command)
    }

    pub fn library(&self, name: &str) -> Option<PathBuf> {
        self.libraries.iter().find(|path| is_library(path, name))?.canonicalize().ok()
    }

    /// The rest of each line that has `label`.
    pub fn all_after(&self, label: &str) -> impl Iterator<Item = &str> {
        self.lines.iter().filter_map(move |line| Some(line.split_once(label)?.1.trim()))
    }

    pub fn word_after(&self, label: &str) -> Option<&str> {
        self.all_after(label).next()?.split_whitespace().next()
    }

    /// How it failed, with the first error that it named.
    pub fn error(&self) -> Option<String> {
        let labels = [" ERROR ", "qedr-rs: ", "fi_getinfo: "];
        let cause = labels.iter().find_map(|label| self.all_after(label).next());
        // UCX's tool reports an error and still succeeds.
        let ending =
            self.failure.as_deref().or(self.all_after("<Failed").next().map(|_| "failed"))?;
        Some(cause.map_or(ending.into(), |cause| format!("{ending}: {cause}")))
    }
}

/// The life of the process that [`Probe::of_mpi`] starts.
#[allow(unsafe_code)]
pub fn start_mpi(library: &Path) -> Result<Ending> {
    type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
    type Finalize = unsafe extern "C" fn() -> c_int;
    // SAFETY: this process exists only to run the library's code. The MPI standard gives both
    // signatures and allows null arguments, and the library is never unloaded.
    unsafe {
        let mpi = Box::leak(Box::new(Library::open(Some(library), RTLD_LAZY | RTLD_GLOBAL)?));
        let status = mpi.get::<Init>(b"MPI_Init")?(ptr::null_mut(), ptr::null_mut());
        ensure!(status == 0, "MPI_Init gave {status}");
        mpi.get::<Finalize>(b"MPI_Finalize")?();
    }
    Ok(Ending::SUCCESS)
}
