//! From `doctor`'s advice to a batch script, on a machine whose card an emulated NIC plays.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use qedr_emu_api::Stats;
use qedr_tests::release_directory;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::PING_PONG_MESSAGES;
use super::stack::{ANY_MACHINE, ON_LOOPBACK, OPEN_MPI_4_UNTOLD, Package, Stack, conda};
use crate::manual::blocks;
use crate::pair::take_turn;

/// The outer run keeps its provider and settings to itself, but for those that the emulator needs.
const ON_A_CARD: &str = r#"unset RDMAV_DRIVERS UCX_TLS UCX_RC_VERBS_TX_MIN_SGE UCX_IB_GID_INDEX \
    MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS"#;

/// Runs `script` in `home`, with the programs of `package` on PATH.
fn on_a_card(package: Package, home: &Path, script: &str) -> (Output, Stats) {
    let _turn = take_turn();
    let programs = package.program("mpirun").with_file_name("");
    let path = [release_directory(), &programs, "/usr/bin".as_ref(), "/bin".as_ref()];
    let mut run = Command::new("timeout");
    run.args(["--kill-after=5", "300", "qedr-rs", "run", "--emulate", "--stats", "stats.json"]);
    run.args(["sh", "-ec", &format!("{ON_A_CARD}\n{script}")]).stdin(Stdio::null());
    run.env_clear().env("PATH", std::env::join_paths(path).unwrap()).env("HOME", home);
    // Root would otherwise use the machine's cache.
    run.env("XDG_CACHE_HOME", home.join(".cache"));
    let output = run.envs(ON_LOOPBACK).envs(ANY_MACHINE).current_dir(home).output().unwrap();
    (output, serde_json::from_slice(&fs::read(home.join("stats.json")).unwrap()).unwrap())
}

fn doctor(package: Package, home: &Path, start: &str) -> Value {
    let (output, _) = on_a_card(package, home, &format!("{start}\nqedr-rs doctor --json"));
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"))
}

/// The codes of the problems that are about the first stack, which is the MPI.
fn problems_of_mpi(findings: &Value) -> Vec<&str> {
    let name = findings["middleware"][0]["name"].as_str().unwrap();
    let all = findings["problems"].as_array().unwrap().iter();
    let own = all.filter(|found| found["problem"].as_str().unwrap().starts_with(name));
    own.map(|found| found["code"].as_str().unwrap()).collect()
}

/// Writes the MPI's file, with `doctor`'s lines at its end, to `copy`.
fn follow_advice(findings: &Value, copy: &Path) {
    let advice = &findings["middleware"][0]["configuration"];
    let mut text = fs::read_to_string(advice["file"].as_str().unwrap()).unwrap();
    for line in advice["lines"].as_array().unwrap() {
        text += &format!("{}\n", line.as_str().unwrap());
    }
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    fs::write(copy, text).unwrap();
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn the_manuals_batch_script_uses_the_nic_and_this_provider() {
    let script = blocks("mpi.md").into_iter().find(|block| block.contains("#SBATCH")).unwrap();
    // Slurm would give the size.
    let script = script.replace("./solver", "-n 2 ./solver ping-pong");
    for package in [Package::Debian("openmpi"), Package::Conda("openmpi")] {
        let home = TempDir::new().unwrap();
        symlink(package.solver(), home.path().join("solver")).unwrap();
        let (output, stats) = on_a_card(package, home.path(), &script);
        assert!(output.status.success(), "{output:#?}");
        assert!(stats.provider.is_some_and(|path| path.ends_with("/libqedr_rs.so")), "{package:?}");
        assert!(
            stats.counters.send_wqes >= PING_PONG_MESSAGES,
            "{package:?}: {:#?}",
            stats.counters
        );
    }
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn doctors_lines_put_debians_mpirun_on_the_nic() {
    let (package, home) = (OPEN_MPI_4_UNTOLD.package, TempDir::new().unwrap());
    let findings = doctor(package, home.path(), "");
    assert_eq!(problems_of_mpi(&findings), ["middleware_off_nic"], "{findings:#}");

    let copy = home.path().join(".openmpi/mca-params.conf");
    follow_advice(&findings, &copy);
    let findings = doctor(package, home.path(), "");
    assert_eq!(problems_of_mpi(&findings), [""; 0], "{findings:#}");
    assert_eq!(findings["middleware"][0]["transport"], "libfabric's verbs;ofi_rxm");

    // As between hosts, where no window can be made without those lines.
    let home = format!("HOME={}", home.path().display());
    let apart = Stack { extra: "--mca btl self,tcp", ..OPEN_MPI_4_UNTOLD };
    let solver = package.solver();
    apart.run(3, copy.parent().unwrap(), &["env", &home, &solver, "one-sided"]).passed_on_nic();
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn doctor_follows_an_mpi_to_its_own_ucx_and_libibverbs() {
    let (package, home) = (Package::Conda("mpich"), TempDir::new().unwrap());
    let text = |findings: &Value, key| findings["middleware"][0][key].as_str().unwrap().to_owned();
    let findings = doctor(package, home.path(), "");
    assert_eq!(problems_of_mpi(&findings), ["middleware_fails"], "{findings:#}");
    assert!(
        Path::new(&text(&findings, "libibverbs"))
            .starts_with(conda("mpich").canonicalize().unwrap())
    );
    assert!(text(&findings, "provider").contains("/libqedr-rdmav"), "{findings:#}");

    let use_env = r#"eval "$(qedr-rs env)""#;
    let after_env = doctor(package, home.path(), use_env);
    assert!(text(&after_env, "provider").ends_with("/libqedr_rs.so"), "{after_env:#}");
    let on_libfabric =
        doctor(package, home.path(), &format!("{use_env}; export MPIR_CVAR_CH4_NETMOD=ofi"));
    assert_eq!(text(&on_libfabric, "transport"), "libfabric's verbs;ofi_rxm");
    follow_advice(&findings, &home.path().join("ucx.conf"));
    for findings in [after_env, doctor(package, home.path(), "")] {
        assert_eq!(problems_of_mpi(&findings), [""; 0], "{findings:#}");
        assert_eq!(findings["middleware"][0]["transport"], json!("UCX's rc_verbs/qedr0:1"));
    }
}
