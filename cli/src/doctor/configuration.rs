//! The lines for a library's own file that put every job on the NIC.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::middleware::Host;
use crate::middleware::choices::Choices;
use crate::middleware::installation::{self, prefix_of};
use crate::nic::Nic;

pub const USE_ENV: &str = "Start the job script with `eval \"$(qedr-rs env)\"`";
pub const ALLOW_VERBS: &str =
    "Use a libfabric that has the verbs provider, and let FI_PROVIDER allow it";

#[derive(Serialize)]
pub struct Configuration {
    pub file: PathBuf,
    /// For the end of the file.
    pub lines: Vec<String>,
    /// How to do the same for one job.
    #[serde(skip)]
    shortcut: &'static str,
}

impl Configuration {
    pub fn of_open_mpi(prefix: &Path, version: &str) -> Self {
        let mut lines = vec!["pml = cm".into(), "mtl = ofi".into()];
        // Debian turns off osc/pt2pt, without which no window can span hosts.
        if version.starts_with("4.") {
            lines.push("osc = ^ucx".into());
        }
        let shortcut = "Give mpirun `--mca pml cm --mca mtl ofi`";
        Self { file: installation::open_mpi_file(prefix), lines, shortcut }
    }

    pub fn of_mpich(nics: &[Nic]) -> Self {
        let lines = settings("MPIR_CVAR_", nics).collect();
        Self { file: installation::MPICH_FILE.into(), lines, shortcut: USE_ENV }
    }

    pub fn of_ucx(prefix: &Path, nics: &[Nic]) -> Self {
        // The file may end in a section that holds only for some other CPU.
        let section = "[FastLinQ]".into();
        // UCX warns of unused variables, but not of unused lines.
        let lines = settings("UCX_", nics).filter(|line| !line.starts_with("UCX_WARN_"));
        let lines = [section].into_iter().chain(lines).collect();
        Self { file: installation::ucx_file(prefix), lines, shortcut: USE_ENV }
    }

    pub fn of_libfabric(library: &Path) -> Option<Self> {
        installation::reads_libfabric_file(library).then_some(())?;
        let file = installation::libfabric_file(&prefix_of(library)?);
        Some(Self { file, lines: vec!["FI_PROVIDER=verbs".into()], shortcut: ALLOW_VERBS })
    }

    pub fn remedy(&self) -> String {
        let (shortcut, file) = (self.shortcut, self.file.display());
        let lines: String = self.lines.iter().map(|line| format!("\n    {line}")).collect();
        format!(
            "{shortcut}, and remove any setting that says otherwise. For every job, end {file} \
             with:{lines}"
        )
    }
}

/// What `qedr-rs env` sets on a card for the library whose variables begin with `start`.
fn settings(start: &str, nics: &[Nic]) -> impl Iterator<Item = String> {
    let all = Host::cards(nics).settings(&Choices::default()).into_iter();
    all.filter(move |it| it.name.starts_with(start)).map(|it| format!("{}={}", it.name, it.value))
}
