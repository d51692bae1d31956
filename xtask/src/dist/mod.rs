//! `cargo xtask dist`: a tarball, a .deb and an .rpm of one build, which runs on an old glibc.

mod deb;
mod glibc;
mod rpm;

use std::env::consts::ARCH;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::packages;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn build(sh: &Shell) -> Result<()> {
    packages::install(sh, &["dpkg", "rpm"])?;
    let target = crate::target_directory(sh)?;
    let release = glibc::build(sh, &target.join("dist-build"))?;
    let dist = target.join("dist");
    sh.remove_path(&dist)?;
    sh.create_dir(&dist)?;
    // Outside the checkout, whose path may have spaces, which rpmbuild cannot take.
    let temporary = sh.create_temp_dir()?;
    let work = temporary.path();

    let name = format!("qedr-rs-{VERSION}-{ARCH}-linux");
    let (tree, tarball) = (work.join(&name), dist.join(format!("{name}.tar.gz")));
    stage(sh, &release, &tree)?;
    cmd!(sh, "tar --owner=0 --group=0 --sort=name -C {work} -czf {tarball} {name}")
        .quiet()
        .run()?;
    println!("{}", tarball.display());

    let deb = deb::build(sh, &tree, &work.join("deb"), &dist, VERSION, glibc::OLDEST);
    println!("{}", deb.context("cannot build the .deb")?.display());
    let rpm = rpm::build(sh, &tree, &work.join("rpm"), &dist, VERSION);
    println!("{}", rpm.context("cannot build the .rpm")?.display());
    Ok(())
}

/// Lays out the files as they go under a prefix.
fn stage(sh: &Shell, release: &Path, prefix: &Path) -> Result<()> {
    let (command, documents) = (release.join("qedr-rs"), prefix.join("share/doc/qedr-rs"));
    sh.copy_file(&command, sh.create_dir(prefix.join("bin"))?)?;
    for library in ["libqedr_rs.so", "libqedr_emu.so"].map(|name| release.join(name)) {
        cmd!(sh, "install -D -m 644 {library} -t {prefix}/lib/qedr-rs").quiet().run()?;
    }
    cmd!(sh, "{command} package-files {prefix}").quiet().run()?;
    cmd!(sh, "gzip -9nr {prefix}/share/man").quiet().run()?;
    sh.create_dir(&documents)?;
    cmd!(sh, "cp -r README.md CHANGELOG.md docs LICENSE-APACHE LICENSE-MIT {documents}")
        .quiet()
        .run()?;
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {prefix}").quiet().run()?)
}
