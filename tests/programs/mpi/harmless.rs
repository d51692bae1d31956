//! No setting of ours changes the result of a program that works without it, hangs it or aborts it.

use std::fs;
use std::process::Command;

use qedr_tests::Emulated;
use qedr_tests::compile::compile_as;
use tempfile::TempDir;

use super::stack::{
    MPICH_ON_LIBFABRIC, MPICH_ON_UCX, OPEN_MPI_5_ON_UCX, Stack, conda, on_each_stack,
};
use crate::pair::take_turn;

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn no_put_overtakes_an_atomic_across_a_fence() {
    let [include, lib] =
        ["include", "lib"].map(|name| conda("mpich").join(name).display().to_string());
    let rpath = format!("-Wl,-rpath,{lib}");
    let options = ["-isystem", &include, "-L", &lib, &rpath, "-lucp", "-lucs", "-pthread"];
    let fence = compile_as("fence", Command::new("cc"), "fence.c", &options);
    let _turn = take_turn();
    let said = |emulated: Emulated| emulated.nics(2).run([&fence]).passed().stdout;
    let verdict = said(Emulated::ours());
    assert!(verdict.contains("refused: ") || verdict == "0 early\n", "{verdict}");
    // The program does see the fault.
    let verdict = said(Emulated::ours().env("UCX_FENCE_MODE", "weak"));
    assert!(verdict.ends_with(" early\n") && verdict != "0 early\n", "{verdict}");
}

on_each_stack!(windows_and_remapped_buffers);

fn windows_and_remapped_buffers(stack: Stack) {
    stack.solve(2, "threaded-put-and-get spin remapped").passed_on_nic();
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn mpich_receives_from_any_source() {
    MPICH_ON_LIBFABRIC.solve(3, "any-source").passed_on_nic();
    Stack { choice: "", ..MPICH_ON_LIBFABRIC }.solve(3, "any-source").passed_on_nic();
    let on_ucx = Stack { choice: "-genv MPIR_CVAR_CH4_NETMOD ucx", ..MPICH_ON_UCX };
    let job = on_ucx.solve(3, "any-source").passed();
    assert_eq!(job.stderr.matches("add `-genv MPIR_CVAR_NOLOCAL 1`").count(), 3, "{job:#?}");
}

#[test]
#[ignore = "needs what `cargo xtask test --mpi` installs"]
fn transports_that_are_chosen_in_a_file_are_kept() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("ucx.conf"), "UCX_TLS=tcp,self\n").unwrap();
    // Open MPI takes UCX on TCP only when told to.
    let extra = "--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
    let stack = Stack { extra, ..OPEN_MPI_5_ON_UCX };
    let job = stack.run(2, directory.path(), &[&stack.package.solver(), "ping-pong"]).passed();
    assert_eq!(job.stderr.matches("sent nothing on the NIC").count(), 2, "{job:#?}");
}
