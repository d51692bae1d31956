//! MPI and UCX's UCP layer, with nothing set but the choice of library. They need
//! `cargo xtask test --mpi`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use qedr_emu_api::{Counters, Stats};
use qedr_tests::{Emulated, release_directory, workspace_root};
use tempfile::TempDir;

use crate::compile::{compile_as, output_of};
use crate::manual::paste;
use crate::pair::{Pair, assert_edpm_share, assert_says, searching, take_turn};

/// These keep the libraries' own TCP connections off the host's real interfaces.
const ON_LOOPBACK: [(&str, &str); 6] = [
    ("UCX_NET_DEVICES", "qedr0:1,lo"),
    // `run` would set this, but for the line above.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    ("FI_TCP_IFACE", "lo"),
    ("FI_SOCKETS_IFACE", "lo"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("HYDRA_IFACE", "lo"),
];
const LARGEST_PACKET: u64 = 4096;
/// What `solver.c` must move between its three ranks in each part, in bytes.
const PARTS: [(&str, u64); 3] =
    [("point-to-point", 15 << 20), ("collectives", 6 * 300_000), ("one-sided", 6 << 20)];
const PING_PONG_MESSAGES: u64 = 1000;

/// An MPI, and `solver.c` as built with it.
struct Mpi {
    launcher: Vec<String>,
    solver: String,
}

fn conda(name: &str) -> PathBuf {
    workspace_root().join("target/mpi").join(name)
}

impl Mpi {
    /// `test` names the build. `choice` is what the launcher is told.
    fn new(test: &str, compiler: PathBuf, launcher: PathBuf, choice: &str) -> Self {
        let libraries = compiler.with_file_name("../lib");
        let mut compiler = Command::new(compiler);
        compiler.env("MPICH_CC", "cc").env("OMPI_CC", "cc");
        let options = ["-O2", &format!("-Wl,-rpath,{}", libraries.display())];
        let solver = compile_as(&format!("solver-{test}"), compiler, "solver.c", &options);
        let launcher = [launcher.to_str().unwrap()].into_iter().chain(choice.split_whitespace());
        Self { launcher: launcher.map(String::from).collect(), solver }
    }

    fn from_conda(test: &str, package: &str, choice: &str) -> Self {
        let bin = conda(package).join("bin");
        Self::new(test, bin.join("mpicc"), bin.join("mpiexec"), choice)
    }

    fn from_debian(test: &str, package: &str, choice: &str) -> Self {
        let [compiler, launcher] = ["mpicc", "mpiexec"].map(|x| format!("/usr/bin/{x}.{package}"));
        Self::new(test, compiler.into(), launcher.into(), choice)
    }

    /// Gives each rank a NIC, asserts that all pass, and returns their counts.
    #[track_caller]
    fn run(&self, ranks: usize, part: &str) -> Vec<Counters> {
        let (_turn, scratch) = (take_turn(), TempDir::new().unwrap());
        let each = r#"exec "$0" run --emulate --strict --stats "$STATS/$$" -- "$@""#;
        let mut job = Command::new("timeout");
        job.args(["--kill-after=5", "120"]).args(&self.launcher).args(["-n", &ranks.to_string()]);
        job.args(["sh", "-c", each]).arg(release_directory().join("qedr-rs"));
        job.args([&self.solver, part]).env("STATS", scratch.path()).envs(ON_LOOPBACK);
        let said = output_of(job.current_dir(&scratch));
        let mut lines: Vec<_> = said.lines().collect();
        lines.sort();
        let passed: Vec<_> = (0..ranks).map(|rank| format!("rank {rank} passed")).collect();
        assert_eq!(lines, passed, "{job:?}");

        let files = fs::read_dir(&scratch).unwrap().map(|entry| fs::read(entry.unwrap().path()));
        let stats = files.map(|json| serde_json::from_slice::<Stats>(&json.unwrap()).unwrap());
        stats.map(|stats| stats.counters).collect()
    }

    #[track_caller]
    fn assert_uses_rdma(&self) {
        for (part, bytes) in PARTS {
            let ranks = self.run(3, part);
            let packets: u64 = ranks.iter().map(|rank| rank.packets_sent).sum();
            assert!(packets * LARGEST_PACKET >= bytes, "{part} went another way: {ranks:#?}");
            assert!(ranks.iter().all(|rank| rank.send_wqes > 0), "{part}: {ranks:#?}");
        }
        let ranks = self.run(2, "ping-pong");
        assert_edpm_share(&self.solver, &ranks, PING_PONG_MESSAGES, 80);
    }
}

/// The tests may be root's, and the machine may have fewer cores than ranks.
const OPEN_MPI: &str = "--allow-run-as-root --oversubscribe";

macro_rules! stacks {
    ($($test:ident: $source:ident $package:literal, $choice:expr;)*) => {$(
        #[test]
        #[ignore = "needs what `cargo xtask test --mpi` installs"]
        fn $test() {
            Mpi::$source(stringify!($test), $package, &$choice).assert_uses_rdma();
        }
    )*};
}

stacks! {
    open_mpi_4_on_libfabric: from_debian "openmpi", format!("{OPEN_MPI} --mca pml cm --mca mtl ofi");
    open_mpi_5_on_libfabric: from_conda "openmpi", format!("{OPEN_MPI} --mca pml cm --mca mtl ofi");
    open_mpi_5_on_ucx: from_conda "openmpi", format!("{OPEN_MPI} --mca pml ucx");
    mpich_on_libfabric: from_conda "mpich", "-genv MPIR_CVAR_CH4_NETMOD ofi";
    mpich_on_ucx: from_conda "mpich", "-genv MPIR_CVAR_CH4_NETMOD ucx";
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn an_mpi_that_does_not_use_the_nic_still_runs() {
    // The first has been told nothing, and the second may have too old a UCX.
    // MPICH 4.0 now and then fails the one-sided part by itself, with no emulator or setting.
    for (package, choice, parts) in [("openmpi", OPEN_MPI, &PARTS[..]), ("mpich", "", &PARTS[..2])]
    {
        let mpi = Mpi::from_debian(&format!("plain-{package}"), package, choice);
        for (part, _) in parts {
            mpi.run(3, part);
        }
    }
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn tagged_messages_on_a_current_ucx() {
    let emulated = searching(Emulated::ours(), &conda("mpich").join("bin"));
    let emulated = emulated.env(ON_LOOPBACK[0].0, ON_LOOPBACK[0].1);
    // UCX must also find a GID by itself, as it does where the ports' indexes differ.
    for start in ["", "env -u UCX_IB_GID_INDEX"] {
        let line = format!("{start} ucx_perftest -p PORT -t tag_lat -s 8 -w 10 -n 300");
        let pair = Pair::run(&emulated, &line, "SERVER");
        assert_says(&pair.client, "Final:");
        pair.assert_edpm_share("tag_lat", 600, 80);
    }
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn the_manuals_first_command() {
    let _turn = take_turn();
    assert_eq!(paste("mpi.md", &ON_LOOPBACK), "3 ranks\n".repeat(3));
}
