//! Other people's programs and tests.

use std::fs;

use tempfile::TempDir;

use super::stack::{
    Job, OPEN_MPI_4_ON_LIBFABRIC, OPEN_MPI_4_UNTOLD, OPEN_MPI_5_ON_UCX, Package, Stack, conda,
    on_each_stack,
};

const MPI4PY_MODULES: [&str; 13] = [
    "test_p2p_buf",
    "test_p2p_buf_matched",
    "test_p2p_obj",
    "test_p2p_obj_matched",
    "test_cco_buf",
    "test_cco_nb_buf",
    "test_cco_obj",
    "test_cco_vec",
    "test_rma",
    "test_rma_nb",
    "test_win",
    "test_threads",
    "test_util_sync",
];

/// These crash or hang Open MPI 4.1 on libfabric whatever the network, as a test below shows.
const BROKEN_IN_OPEN_MPI_4: [&str; 8] = [
    "test_p2p_obj.TestP2PObjSelf.testCancel",
    "test_p2p_obj.TestP2PObjSelf.testISSendAndRecv",
    "test_p2p_obj.TestP2PObjSelf.testManyISSendAndRecv",
    "test_p2p_obj.TestP2PObjSelf.testProbe",
    "test_p2p_obj.TestP2PObjSelf.testTestSomeSend",
    "test_p2p_obj.TestP2PObjSelf.testWaitSomeSend",
    "test_p2p_obj.TestP2PObjWorld.testSSendAndRecv",
    "test_cco_vec.TestCCOVecWorld.testAlltoallwBottom",
];

fn run_mpi4py(stack: Stack, arguments: &[&str]) -> Job {
    let library = match stack.package {
        Package::Debian(_) => "libmpi.so.40".into(),
        Package::Conda(name) => conda(name).join("lib/libmpi.so"),
    };
    let library = format!("MPI4PY_LIBMPI={}", library.display());
    let path = format!("PYTHONPATH={}", conda("mpi4py").display());
    let main = conda("mpi4py").join("test/main.py");
    let python = ["env", &library, &path, "/usr/bin/python3", "-B", main.to_str().unwrap()];
    let command = [&python[..], &["--no-builddir", "--no-numpy", "-v"], arguments].concat();
    stack.run(2, TempDir::new().unwrap().path(), &command)
}

on_each_stack!(mpi4py);

fn mpi4py(stack: Stack) {
    let mut arguments = Vec::new();
    if stack.package == OPEN_MPI_4_ON_LIBFABRIC.package {
        // Each test is in a class for every communicator.
        for parts in BROKEN_IN_OPEN_MPI_4.map(|test| Vec::from_iter(test.split('.'))) {
            arguments.extend(["-x".into(), format!("{}.*.{}", parts[0], parts[2])]);
        }
    }
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str).chain(MPI4PY_MODULES));
    let job = run_mpi4py(stack, &arguments).passed();
    let count = job.stderr.split_once("Ran ").and_then(|(_, rest)| rest.split_once(' '));
    let count: u32 = count.and_then(|(count, _)| count.parse().ok()).expect("a count of tests");
    println!("{stack:?}: {count} of mpi4py's tests");
    assert!(count >= 600, "{job:#?}");
    let ranks = job.passed_on_nic();
    assert!(ranks.iter().all(|rank| rank.send_wqes > 10_000), "{ranks:#?}");
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn the_tests_of_mpi4py_that_are_left_out_fail_without_the_nic() {
    let extra = "--mca mtl_ofi_provider_include tcp;ofi_rxm";
    let on_tcp = Stack { extra, provider: None, ..OPEN_MPI_4_ON_LIBFABRIC };
    let sound = run_mpi4py(on_tcp, &["test_p2p_obj.TestP2PObjWorld.testSendAndRecv"]).passed();
    assert!(sound.stderr.contains("Ran 1 test"), "{sound:#?}");
    for test in BROKEN_IN_OPEN_MPI_4 {
        let job = run_mpi4py(Stack { seconds: 4, ..on_tcp }, &[test]);
        assert!(!job.status.success(), "{test} passes, so it must run on the NIC too");
    }
}

/// The table of temperature, energy and pressure, at every 50th step.
fn melt(stack: Stack) -> (Job, Vec<String>) {
    let libraries = match stack.package {
        Package::Debian(_) => "".into(),
        Package::Conda(name) => conda(name).join("lib"),
    };
    let libraries = format!("LD_LIBRARY_PATH={}", libraries.display());
    let command = ["env", &libraries, "lmp", "-in", "/usr/share/lammps/examples/melt/in.melt"];
    let job = stack.run(4, TempDir::new().unwrap().path(), &command).passed();
    let rows = job.stdout.lines().skip_while(|line| !line.trim_start().starts_with("Step "));
    let table: Vec<_> =
        rows.take_while(|line| !line.starts_with("Loop ")).map(Into::into).collect();
    assert!(table.len() == 7 && job.stdout.contains(" on 4 procs "), "{job:#?}");
    (job, table)
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn lammps_melts_as_on_shared_memory() {
    let (_, expected) = melt(Stack { provider: None, ..OPEN_MPI_4_UNTOLD });
    for stack in [OPEN_MPI_4_ON_LIBFABRIC, OPEN_MPI_5_ON_UCX] {
        let (job, table) = melt(stack);
        assert_eq!(table, expected, "{stack:?}");
        let ranks = job.passed_on_nic();
        assert!(ranks.iter().all(|rank| rank.send_wqes > 1000), "{ranks:#?}");
    }
}

/// HPCC reads the first word of each line, and ignores the first two lines and the 32nd.
fn hpcc_input() -> String {
    let heading = "- - HPL.out 8";
    let matrix_of_200_in_blocks_of_40 = "1 200 1 40";
    let grid_of_2_by_2 = "0 1 2 2";
    let threshold_and_algorithm = "16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8";
    let no_more_sizes = "- 0 0 0 0";
    let groups = [
        heading,
        matrix_of_200_in_blocks_of_40,
        grid_of_2_by_2,
        threshold_and_algorithm,
        no_more_sizes,
    ];
    groups.join(" ").replace(' ', "\n") + "\n"
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn hpcc_succeeds() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("hpccinf.txt"), hpcc_input()).unwrap();
    OPEN_MPI_4_ON_LIBFABRIC.run(4, directory.path(), &["hpcc"]).passed_on_nic();
    let report = fs::read_to_string(directory.path().join("hpccoutf.txt")).unwrap();
    for line in ["Success=1", "HPL_N=200", "CommWorldProcs=4", "MPIRandomAccess_Errors=0"] {
        assert!(report.lines().any(|said| said == line), "no {line} in\n{report}");
    }
}
