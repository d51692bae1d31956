//! `cargo xtask lint` and `cargo xtask test`.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{kernel, packages};

/// The programs that the tests run, besides [`packages::VERBS`].
const TEST_PACKAGES: &[&str] = &[
    "gcc",
    "gdb",
    "git",
    "gzip",
    "libfabric-bin",
    "libfabric-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "man-db",
    "perftest",
    "python3-pyverbs",
    "rdmacm-utils",
    "tshark",
    "ucx-utils",
    "valgrind",
];

const MPI_PACKAGES: &[&str] = &[
    "hpcc",
    "lammps",
    "lammps-examples",
    "libmpich-dev",
    "libopenmpi-dev",
    "mpich",
    "openmpi-bin",
    "python3-pip",
];

const STORAGE_PACKAGES: &[&str] = &["libiscsi-dev", "qperf", "systemd"];
/// Installing these would start servers, so they are only unpacked.
const STORAGE_SERVERS: &[&str] =
    &["ceph-base", "ceph-common", "ceph-mon", "ceph-osd", "fio", "tgt"];

/// Its wheel loads any MPI, and its source archive has its tests.
const MPI4PY_RELEASE: &str = "4.1.1";

const SHELL_SCRIPTS: &[&str] = &[".ci/run", "xtask/debian/prerm"];

#[derive(clap::Args)]
pub struct TestOptions {
    /// Also run under these releases of rdma-core, from conda-forge (needs micromamba)
    #[arg(long, value_name = "56,65", value_delimiter = ',')]
    rdma_core: Vec<u32>,

    /// Also build the packages and test them (needs micromamba)
    #[arg(long)]
    packages: bool,

    /// Also run MPI, a current UCX and programs on them, from Debian, conda-forge and PyPI (needs micromamba)
    #[arg(long)]
    mpi: bool,

    /// Also run Ceph, fio, qperf and iSER, and daemons that drop root (needs root or sudo)
    #[arg(long)]
    storage: bool,

    /// Also run on the real qedr.ko and against Soft-RoCE, in a QEMU guest (needs micromamba)
    #[arg(long)]
    vm: bool,
}

pub fn lint(sh: &Shell) -> Result<()> {
    packages::install(sh, &["shellcheck"])?;
    cmd!(sh, "shellcheck {SHELL_SCRIPTS...}").run()?;
    if cfg!(target_arch = "x86_64") {
        kernel::lint_module(sh)?;
    }
    let target = crate::target_directory(sh)?;
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml"] {
        cmd!(sh, "cargo fmt --manifest-path {manifest} --all --check").run()?;
        let clippy = cmd!(sh, "cargo clippy --manifest-path {manifest} --target-dir {target}");
        clippy.args(["--workspace", "--all-targets", "--", "-D", "warnings"]).run()?;
    }
    Ok(with_loom(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}

/// A cargo command on the model-checked tests, whose provider is built with loom's atomics.
pub fn with_loom<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    let target = crate::target_directory(sh)?.join("loom");
    let cargo =
        cmd!(sh, "cargo {verb} --locked --package qedr-rig --test loom --target-dir {target}");
    Ok(cargo.env("RUSTFLAGS", "--cfg loom"))
}

pub fn test(sh: &Shell, options: &TestOptions) -> Result<()> {
    packages::install(sh, &[packages::VERBS, TEST_PACKAGES].concat())?;
    packages::unpack_promtool(sh)?;
    for &release in &options.rdma_core {
        packages::install_rdma_core(sh, release)?;
    }
    crate::build_release(sh)?;
    cmd!(sh, "cargo test --workspace --locked --no-fail-fast").run()?;
    with_loom(sh, "test")?.run()?;
    if !options.rdma_core.is_empty() {
        // The same selection of packages, so that little is built again.
        cmd!(sh, "cargo test --workspace --test programs --test verbs -- --ignored other_releases")
            .run()?;
    }
    if options.mpi || options.vm {
        packages::install_conda(sh, "mpi/mpich", &["mpich=5", "ucx>=1.22"])?;
    }
    if options.mpi {
        packages::install(sh, MPI_PACKAGES)?;
        packages::install_conda(sh, "mpi/openmpi", &["openmpi=5", "ucx>=1.22"])?;
        install_mpi4py(sh)?;
        cmd!(sh, "cargo test --workspace --test programs -- --ignored --show-output mpi::")
            .run()?;
    }
    if options.storage {
        packages::install(sh, STORAGE_PACKAGES)?;
        packages::unpack(sh, "storage", STORAGE_SERVERS)?;
        let tests = ["--test", "install", "--test", "programs"];
        cmd!(
            sh,
            "cargo test --workspace {tests...} -- --ignored --show-output daemons:: storage::"
        )
        .run()?;
    }
    if options.vm {
        kernel::provide(sh)?;
        let skipped = if options.packages { &[][..] } else { &["--skip", "packages::"] };
        cmd!(sh, "cargo test --workspace --test vm -- --ignored {skipped...}").run()?;
    }
    if options.packages {
        packages::install(sh, &["binutils", "patchelf", "rpm"])?;
        // Unlike this machine's libibverbs, it runs on the packages' oldest glibc.
        packages::install_rdma_core(sh, 65)?;
        cmd!(sh, "cargo test --workspace --test install -- --ignored packages::").run()?;
    }
    Ok(())
}

/// Puts the package and its `test` directory in `target/mpi/mpi4py`, unless they are there.
fn install_mpi4py(sh: &Shell) -> Result<()> {
    let directory = sh.current_dir().join("target/mpi/mpi4py");
    if directory.join(".complete").exists() {
        return Ok(());
    }
    sh.remove_path(&directory)?;
    let _inside = sh.push_dir(sh.create_dir(&directory)?);
    let (pip, release) = (["/usr/bin/python3", "-m", "pip", "--quiet"], MPI4PY_RELEASE);
    cmd!(sh, "env {pip...} install --target . --only-binary mpi4py mpi4py=={release}").run()?;
    cmd!(sh, "env {pip...} download --no-deps --no-binary mpi4py mpi4py=={release}").run()?;
    cmd!(sh, "tar -xf mpi4py-{release}.tar.gz --strip-components=1 mpi4py-{release}/test").run()?;
    Ok(sh.write_file(".complete", "")?)
}
