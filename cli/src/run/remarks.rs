//! What `run` says when a job does not use the NIC or the provider, which nothing else would tell.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::middleware::NO_LOCAL;
use crate::output;
use crate::process::executable::Executable;

/// For each launcher: the variables with a process's rank, the job's size, and its size on this host.
const RANK_VARIABLES: [[&str; 3]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"],
];
const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
/// With each rank, MPICH on UCX exchanges up to this many messages that only set up or end a QP.
const SET_UP_SENDS: u64 = 4;

/// A command that is a rank of an MPI job, or the launcher of one.
pub struct Job {
    rank: Option<u64>,
    spans_hosts: bool,
    /// How many ranks there are, if MPICH's launcher has put all of them on shared memory.
    sharing_memory: Option<u64>,
}

fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok()?.trim().parse().ok()
}

impl Job {
    pub fn of(command: &Command) -> Option<Self> {
        Self::launched_by(command.get_program()).or_else(|| Self::of_rank(command))
    }

    pub fn launched_by(program: &OsStr) -> Option<Self> {
        // Debian has mpirun.openmpi and mpirun.mpich.
        let name = Path::new(program).file_stem()?.to_str()?;
        LAUNCHERS.contains(&name).then_some(Self {
            rank: None,
            spans_hosts: false,
            sharing_memory: None,
        })
    }

    fn of_rank(command: &Command) -> Option<Self> {
        let by_mpi = RANK_VARIABLES.iter().find_map(|[rank, size, local_size]| {
            Some((number(rank)?, number(size)? > number(local_size)?))
        });
        // A batch script has a rank too, but no step.
        let by_slurm = || Some((number("SLURM_PROCID")?, number("SLURM_STEP_NUM_NODES")? > 1));
        let by_another = || Some((number("PMIX_RANK").or_else(|| number("PMI_RANK"))?, false));
        let (rank, spans_hosts) = by_mpi.or_else(by_slurm).or_else(by_another)?;
        let is_set = |name: &&str| {
            env::var_os(name).is_some() || command.get_envs().any(|(set, _)| set == *name)
        };
        let shares_memory = |&size: &u64| size > 1 && !spans_hosts && !NO_LOCAL.iter().any(is_set);
        let sharing_memory = number("MPI_LOCALNRANKS").filter(shares_memory);
        Some(Self { rank: Some(rank), spans_hosts, sharing_memory })
    }

    pub fn spans_hosts(&self) -> bool {
        self.spans_hosts
    }

    /// Says one line if the `sends` that the job's end finds show that it went another way.
    pub fn remark_on(&self, sends: u64) {
        let who = self.rank.map_or("the job".into(), |rank| format!("rank {rank}"));
        let advice = match self.sharing_memory {
            Some(size) if sends <= SET_UP_SENDS.saturating_mul(size) => {
                "to keep MPICH from shared memory, add `-genv MPIR_CVAR_NOLOCAL 1`"
            }
            _ if sends == 0 => "`qedr-rs doctor` shows which transport your MPI gets",
            _ => return,
        };
        let what = if sends == 0 { "nothing" } else { "next to nothing" };
        output::complain(format_args!("qedr-rs: {who} sent {what} on the NIC; {advice}"));
    }
}

/// How often the provider told a card of a send, by the `lines` of its counts.
pub fn doorbells_in(lines: &[u8]) -> Result<u64> {
    #[derive(Deserialize)]
    struct Line {
        edpm: u64,
        ldpm: u64,
        sq_doorbells: u64,
    }
    let lines = serde_json::Deserializer::from_slice(lines).into_iter::<Line>();
    let each = lines.map(|line| line.map(|line| line.edpm + line.ldpm + line.sq_doorbells));
    each.sum::<Result<_, _>>().context("cannot read the provider's counts")
}

pub fn warn_of_static_libibverbs(executables: &[Executable]) {
    if let Some(program) = executables.iter().find(|program| program.has_static_libibverbs()) {
        output::complain(format_args!(
            "qedr-rs: {} has libibverbs linked statically, so no provider can be loaded into it",
            program.path.display()
        ));
    }
}
