//! `cargo xtask kernel`: what `qedr-rs run --vm` needs, with no change to the boot menu.

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use qedr_module::Kernel;
use xshell::{Shell, cmd};

use crate::packages;

/// For running the guest, and for the kernel's build tools.
const TOOLS: &[&str] =
    &["gcc", "iproute2", "kmod", "libelf1", "make", "qemu-system-x86", "xz-utils"];
/// Debian's and Ubuntu's names for the packages that follow the current kernel.
const FLAVOURS: [&str; 2] = ["amd64", "generic"];
/// What is unpacked. Any other dependency is for installing a kernel, or is among the tools.
const PARTS: [&str; 5] =
    ["linux-image-", "linux-modules-", "linux-headers-", "linux-kbuild-", "linux-binary-"];

/// Installs the tools, and unpacks the distribution's kernel unless there is one already.
pub fn provide(sh: &Shell) -> Result<()> {
    packages::install(sh, &[packages::VERBS, TOOLS].concat())?;
    if Kernel::find().is_err() {
        unpack(sh).or_else(|_| {
            // The lists of packages may be missing, or name a kernel that has been withdrawn.
            packages::update(sh)?;
            unpack(sh)
        })?;
    }
    let Kernel { root, release } = Kernel::find()?;
    eprintln!("The guest runs Linux {release}, from {}", root.display());
    Ok(())
}

/// Compiles the guest's module with the kernel's extra warnings and sparse, any of which fails it.
pub fn lint_module(sh: &Shell) -> Result<()> {
    provide(sh)?;
    packages::install(sh, &["sparse"])?;
    // Kbuild writes beside the source, and cannot take every name that a checkout may have.
    let scratch = tempfile::tempdir_in("/tmp")?;
    let place = scratch.path();
    let headers = Kernel::find()?.headers_for_make(place)?;
    for file in ["Kbuild", "qed_standin.c"] {
        sh.copy_file(Path::new("emu/module").join(file), place)?;
    }
    let make = cmd!(sh, "make --silent --directory {headers} M={place} qed_standin.o");
    Ok(make.args(["W=1", "C=2", "CF=-Wsparse-error"]).run()?)
}

fn unpack(sh: &Shell) -> Result<()> {
    let parent = sh.create_dir(qedr_module::unpacked_kernels()?)?;
    // Beside the kernels, so that it is not taken for one until it is whole.
    let scratch = tempfile::tempdir_in(parent.with_file_name(""))?;
    let _inside = sh.push_dir(scratch.path());
    let names = kernel_packages(sh)?;
    cmd!(sh, "apt-get -qq -o APT::Sandbox::User=root download {names...}").run()?;
    for package in sh.read_dir(".")? {
        cmd!(sh, "dpkg-deb --extract {package} root").quiet().run()?;
    }
    let root = scratch.path().join("root");
    if !root.join("lib").exists() {
        symlink("usr/lib", root.join("lib"))?;
    }
    let modules = sh.read_dir("root/lib/modules")?.pop().context("the packages have no modules")?;
    let release = modules.file_name().unwrap_or_default().display().to_string();
    let depmod = qedr_module::program("depmod", "kmod")?;
    cmd!(sh, "{depmod} --basedir root {release}").run()?;
    relocate_headers(sh, &root, &modules, &release)?;
    let destination = parent.join(&release);
    sh.remove_path(&destination)?;
    Ok(std::fs::rename(root, destination)?)
}

/// The current kernel's packages, found from those that stand for it.
fn kernel_packages(sh: &Shell) -> Result<Vec<String>> {
    let is_known = |flavour: &&str| {
        cmd!(sh, "apt-cache show linux-image-{flavour}").quiet().ignore_stderr().read().is_ok()
    };
    let flavour = FLAVOURS.into_iter().find(is_known).context("apt knows of no x86-64 kernel")?;
    let mut names = ["image", "headers"].map(|part| format!("linux-{part}-{flavour}")).to_vec();
    let mut next = 0;
    while let Some(name) = names.get(next) {
        let depends = cmd!(sh, "apt-cache depends --important {name}").env("LC_ALL", "C").read()?;
        for needed in depends.lines().filter_map(|line| line.trim().split_once("Depends: ")) {
            let (is_only_choice, needed) = (needed.0.is_empty(), needed.1.to_owned());
            let is_part = PARTS.iter().any(|part| needed.starts_with(part));
            if is_only_choice && is_part && !names.contains(&needed) {
                names.push(needed);
            }
        }
        next += 1;
    }
    Ok(names)
}

/// The packages name the headers by the paths that they would have if installed.
fn relocate_headers(sh: &Shell, root: &Path, modules: &Path, release: &str) -> Result<()> {
    let headers = format!("usr/src/linux-headers-{release}");
    let depth = modules.canonicalize()?.strip_prefix(root.canonicalize()?)?.iter().count();
    let link = modules.join("build");
    std::fs::remove_file(&link)?;
    symlink("../".repeat(depth) + &headers, link)?;
    let makefile = root.join(headers).join("Makefile");
    Ok(sh.write_file(&makefile, sh.read_file(&makefile)?.replace("/usr/src/", "$(CURDIR)/../"))?)
}
