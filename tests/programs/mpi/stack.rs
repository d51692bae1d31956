//! The stacks of `docs/mpi.md`, and running a job on one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Mutex;

use qedr_emu_api::{Counters, Stats};
use qedr_tests::compile::compile_as;
use qedr_tests::{Provider, release_directory, workspace_root};
use tempfile::TempDir;

use crate::pair::take_turn;

/// These keep the libraries' own TCP connections off the host's real interfaces.
pub const ON_LOOPBACK: [(&str, &str); 8] = [
    ("UCX_NET_DEVICES", "qedr0:1,lo"),
    // `run` would set this, but for the line above.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    ("FI_TCP_IFACE", "lo"),
    ("FI_SOCKETS_IFACE", "lo"),
    ("FI_UDP_IFACE", "lo"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("HYDRA_IFACE", "lo"),
];

/// The tests may be root's, and the machine may have fewer free cores than ranks.
pub const ANY_MACHINE: [(&str, &str); 7] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Package {
    Debian(&'static str),
    Conda(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Stack {
    pub package: Package,
    /// The launcher's options that choose the transport, and any that a test adds.
    pub choice: &'static str,
    pub extra: &'static str,
    /// Without one, the ranks run with no NIC and no setting of ours.
    pub provider: Option<Provider>,
    pub seconds: u32,
}

const fn stack(package: Package, choice: &'static str) -> Stack {
    Stack { package, choice, extra: "", provider: Some(Provider::Ours), seconds: 300 }
}

const BY_LIBFABRIC: &str = "--mca pml cm --mca mtl ofi";
pub const OPEN_MPI_4_UNTOLD: Stack = stack(Package::Debian("openmpi"), "");
pub const OPEN_MPI_4_ON_LIBFABRIC: Stack = stack(Package::Debian("openmpi"), BY_LIBFABRIC);
pub const OPEN_MPI_5_ON_LIBFABRIC: Stack = stack(Package::Conda("openmpi"), BY_LIBFABRIC);
pub const OPEN_MPI_5_ON_UCX: Stack = stack(Package::Conda("openmpi"), "--mca pml ucx");
pub const DEBIANS_MPICH: Stack = stack(Package::Debian("mpich"), "");
pub const MPICH_ON_LIBFABRIC: Stack =
    stack(Package::Conda("mpich"), "-genv MPIR_CVAR_CH4_NETMOD ofi");
pub const MPICH_ON_UCX: Stack =
    stack(Package::Conda("mpich"), "-genv MPIR_CVAR_CH4_NETMOD ucx -genv MPIR_CVAR_NOLOCAL 1");

/// Makes a function, which takes a [`Stack`], a test of each.
macro_rules! on_each_stack {
    ($test:ident) => {
        mod $test {
            $crate::mpi::stack::on_each_stack!($test:
                open_mpi_4_on_libfabric OPEN_MPI_4_ON_LIBFABRIC,
                open_mpi_5_on_libfabric OPEN_MPI_5_ON_LIBFABRIC,
                open_mpi_5_on_ucx OPEN_MPI_5_ON_UCX,
                mpich_on_libfabric MPICH_ON_LIBFABRIC,
                mpich_on_ucx MPICH_ON_UCX
            );
        }
    };
    ($test:ident: $($name:ident $stack:ident),*) => {$(
        #[test]
        #[ignore = "needs what `cargo xtask test --mpi` installs"]
        fn $name() {
            super::$test($crate::mpi::stack::$stack);
        }
    )*};
}
pub(crate) use on_each_stack;

pub fn conda(name: &str) -> PathBuf {
    workspace_root().join("target/mpi").join(name)
}

impl Package {
    pub fn program(self, name: &str) -> PathBuf {
        match self {
            Self::Debian(package) => format!("/usr/bin/{name}.{package}").into(),
            Self::Conda(package) => conda(package).join("bin").join(name),
        }
    }

    /// The path of `solver.c` as built with this MPI.
    pub fn solver(self) -> String {
        static BUILT: Mutex<BTreeMap<Package, String>> = Mutex::new(BTreeMap::new());
        let build = || {
            let mut compiler = Command::new(self.program("mpicc"));
            compiler.env("MPICH_CC", "cc").env("OMPI_CC", "cc");
            let libraries = self.program("mpicc").with_file_name("../lib");
            let options = ["-O2", &format!("-Wl,-rpath,{}", libraries.display())];
            let name = match self {
                Self::Debian(package) => format!("solver-debian-{package}"),
                Self::Conda(package) => format!("solver-conda-{package}"),
            };
            compile_as(&name, compiler, "solver.c", &options)
        };
        BUILT.lock().unwrap().entry(self).or_insert_with(build).clone()
    }
}

#[derive(Debug)]
#[must_use]
pub struct Job {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// Of each rank's NIC, in no order.
    pub ranks: Vec<Stats>,
    size: usize,
    command: String,
}

impl Stack {
    /// Gives each rank a NIC of its own, and runs `command` in `directory`.
    pub fn run(self, size: usize, directory: &Path, command: &[&str]) -> Job {
        let (_turn, counts) = (take_turn(), TempDir::new().unwrap());
        let mut job = Command::new("timeout");
        job.args(["--kill-after=5", &self.seconds.to_string()])
            .arg(self.package.program("mpiexec"));
        job.args(self.choice.split_whitespace()).args(self.extra.split_whitespace());
        job.args(["-n", &size.to_string()]);
        if let Some(provider) = self.provider {
            let stock = if provider == Provider::Stock { "--stock" } else { "" };
            let each =
                format!(r#"exec "$0" run --emulate --strict {stock} --stats "$STATS/$$" -- "$@""#);
            job.args(["sh", "-c", &each]).arg(release_directory().join("qedr-rs"));
        }
        job.args(command).env("STATS", counts.path()).envs(ON_LOOPBACK).envs(ANY_MACHINE);
        // A job that is killed leaves its files.
        let temporary = TempDir::new().unwrap();
        job.env("TMPDIR", temporary.path()).current_dir(directory).stdin(Stdio::null());
        let output = job.output().unwrap();
        let files = fs::read_dir(&counts).unwrap().map(|entry| fs::read(entry.unwrap().path()));
        let job = Job {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            ranks: files.filter_map(|json| serde_json::from_slice(&json.unwrap()).ok()).collect(),
            size,
            command: format!("{job:?}"),
        };
        println!("{self:?}, {}: {}", command.last().expect("it has a program"), job.shares());
        job
    }

    /// Runs the `parts` of `solver.c`, which are separated by spaces.
    pub fn solve(self, size: usize, parts: &str) -> Job {
        let solver = self.package.solver();
        let command = Vec::from_iter([solver.as_str()].into_iter().chain(parts.split(' ')));
        let job = self.run(size, TempDir::new().unwrap().path(), &command);
        if job.status.success() {
            let passed = |rank| job.stdout.contains(&format!("rank {rank} passed"));
            assert!((0..size).all(passed), "{job:#?}");
        }
        job
    }
}

impl Job {
    /// The figures of `docs/performance.md`.
    fn shares(&self) -> String {
        let sum = |count: fn(&Counters) -> u64| -> u64 {
            self.ranks.iter().map(|rank| count(&rank.counters)).sum()
        };
        let (edpm, ldpm, sends) = (sum(|it| it.edpm), sum(|it| it.ldpm), sum(|it| it.send_wqes));
        format!("{edpm} by EDPM and {ldpm} by LDPM, of {sends} sends by {} ranks", self.ranks.len())
    }

    #[track_caller]
    pub fn passed(self) -> Self {
        let Self { command, status, stdout, stderr, .. } = &self;
        assert!(status.success(), "{command}: {status}\n{stdout}{stderr}");
        self
    }

    /// Asserts that every rank sent by our provider, and gives their counts.
    #[track_caller]
    pub fn passed_on_nic(self) -> Vec<Counters> {
        let job = self.passed();
        let has_sent = |rank: &&Stats| {
            let is_ours = rank.provider.as_ref().is_some_and(|it| it.ends_with("/libqedr_rs.so"));
            is_ours && rank.counters.send_wqes > 0
        };
        assert_eq!(job.ranks.iter().filter(has_sent).count(), job.size, "{job:#?}");
        assert!(!job.stderr.contains("qedr-rs: "), "{job:#?}");
        job.ranks.into_iter().map(|rank| rank.counters).collect()
    }
}
