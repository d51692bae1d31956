//! Building the stand-in, and caching it with the kernel's modules that the guest loads.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use crate::{Kernel, program};

const NAME: &str = "qed_standin";
pub const SOURCE: &str = include_str!("../qed_standin.c");
const KBUILD: &str = include_str!("../Kbuild");

/// For the host's files, the ports, the channel to the host, and the RDMA stack.
const NEEDED: [&str; 9] = [
    "virtio_pci",
    "virtio_net",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "ib_uverbs",
    "rdma_ucm",
    "rdma_rxe",
];
/// Soft-RoCE asks for it by name at run time, in the kernels that have it.
const CRC: &str = "crc32_generic";

/// The uncompressed modules that the guest loads, in order. The first call builds them.
///
/// `run` runs the compiler, and tells whether it succeeded.
pub fn modules(
    kernel: &Kernel,
    run: impl FnOnce(&mut Command) -> Result<bool>,
) -> Result<Vec<PathBuf>> {
    let qedr = kernel.qedr().context("qedr.ko has gone")?;
    let mut inputs = DefaultHasher::new();
    (SOURCE, KBUILD, NEEDED, fs::read(&qedr)?).hash(&mut inputs);
    let parent = crate::cache()?.join("modules");
    let cached = parent.join(format!("{}-{:016x}", kernel.release, inputs.finish()));
    if !cached.exists() {
        let staged = fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent));
        let staged = staged.with_context(|| {
            format!("cannot write in {}; set XDG_CACHE_HOME to another place", parent.display())
        })?;
        // Kbuild cannot take every name that a cache or a TMPDIR may have.
        let scratch = tempfile::Builder::new().prefix("qedr-rs-").tempdir_in("/tmp")?;
        let mut all = dependencies(kernel)?;
        all.extend([compile(kernel, &qedr, scratch.path(), run)?, qedr]);
        for (index, module) in all.iter().enumerate() {
            let name = module.file_name().and_then(OsStr::to_str).unwrap_or_default();
            let stem = name.split('.').next().unwrap_or(name);
            fs::write(staged.path().join(format!("{index:03}-{stem}.ko")), uncompressed(module)?)?;
        }
        // Another run may have got there first.
        fs::rename(staged.path(), &cached)
            .or_else(|error| cached.metadata().map(drop).or(Err(error)))?;
    }
    let paths = fs::read_dir(cached)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

fn modprobe(kernel: &Kernel, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
    let mut command = Command::new(program("modprobe", "kmod")?);
    command.args(["--config", "/dev/null", "--set-version", &kernel.release]);
    Ok(String::from_utf8(output(command.arg("--dirname").arg(&kernel.root).args(arguments))?)?)
}

fn dependencies(kernel: &Kernel) -> Result<Vec<PathBuf>> {
    let needed = modprobe(kernel, ["--show-depends", "--all"].iter().chain(&NEEDED))?;
    let crc = modprobe(kernel, ["--show-depends", CRC]).unwrap_or_default();
    let mut files = Vec::new();
    for line in crc.lines().chain(needed.lines()) {
        let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim_end()));
        files.extend(file.filter(|file| !files.contains(file)));
    }
    Ok(files)
}

fn uncompressed(module: &Path) -> Result<Vec<u8>> {
    let tool = match module.extension().and_then(OsStr::to_str) {
        Some("xz") => program("xz", "xz-utils")?,
        Some("zst") => program("zstd", "zstd")?,
        _ => return Ok(fs::read(module)?),
    };
    output(Command::new(tool).args(["--decompress", "--stdout"]).arg(module))
}

fn compile(
    kernel: &Kernel,
    qedr: &Path,
    directory: &Path,
    run: impl FnOnce(&mut Command) -> Result<bool>,
) -> Result<PathBuf> {
    let mut make = Command::new(program("make", "make")?);
    program("gcc", "gcc")?;
    eprintln!("qedr-rs: building the guest's module for Linux {}, once...", kernel.release);
    let start = Instant::now();
    fs::write(directory.join(format!("{NAME}.c")), SOURCE)?;
    fs::write(directory.join("Kbuild"), KBUILD)?;
    fs::write(directory.join("versions"), symbol_versions(kernel, qedr)?)?;
    let log = File::create(directory.join("log"))?;
    let place = directory.display();
    make.arg("--directory").arg(kernel.headers_for_make(directory)?).arg(format!("M={place}"));
    make.arg(format!("genksyms=sh -c 'cat > /dev/null; cat {place}/versions'"));
    // BTF would need pahole and the kernel's debugging information.
    make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]);
    // Kbuild takes settings such as ARCH from the environment.
    make.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    make.env("TMPDIR", directory).stdin(File::open("/dev/null")?);
    if !run(make.stdout(log.try_clone()?).stderr(log))? {
        let log = String::from_utf8_lossy(&fs::read(directory.join("log"))?).into_owned();
        bail!("the guest's module does not build for Linux {}:\n{}", kernel.release, log.trim());
    }
    eprintln!("qedr-rs: built it in {} s", start.elapsed().as_secs());
    Ok(directory.join(format!("{NAME}.ko")))
}

/// What genksyms would print for `qed`'s symbols, whose checksums `qedr.ko` compares with its own.
fn symbol_versions(kernel: &Kernel, qedr: &Path) -> Result<String> {
    let imports = modprobe(kernel, [OsStr::new("--show-modversions"), qedr.as_os_str()])?;
    let imports = imports.lines().filter_map(|line| line.split_once('\t'));
    let ours = imports.filter(|(_, symbol)| symbol.starts_with("qed"));
    Ok(ours.map(|(checksum, symbol)| format!("#SYMVER {symbol} {checksum}\n")).collect())
}
