//! `cargo xtask dist`: a tarball and a Debian package of the same tree.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::packages;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn build(sh: &Shell) -> Result<()> {
    packages::install(sh, &["dpkg-dev"])?;
    let release = crate::build_release(sh)?;
    let dist = release.with_file_name("dist");
    sh.remove_path(&dist)?;
    let work = sh.create_dir(dist.join("work"))?;

    let name = format!("qedr-rs-{VERSION}-{}-linux", std::env::consts::ARCH);
    let (prefix, tarball) = (work.join(&name), dist.join(format!("{name}.tar.gz")));
    stage(sh, &release, &prefix)?;
    cmd!(sh, "tar --owner=0 --group=0 --sort=name -C {work} -czf {tarball} {name}")
        .quiet()
        .run()?;
    println!("{}", tarball.display());

    build_deb(sh, &prefix, &work, &dist).context("cannot build the .deb")?;
    Ok(sh.remove_path(work)?)
}

fn stage(sh: &Shell, release: &Path, prefix: &Path) -> Result<()> {
    let (command, documents) = (release.join("qedr-rs"), prefix.join("share/doc/qedr-rs"));
    sh.copy_file(&command, sh.create_dir(prefix.join("bin"))?)?;
    for library in ["libqedr_rs.so", "libqedr_emu.so"].map(|name| release.join(name)) {
        cmd!(sh, "install -D -m 644 {library} -t {prefix}/lib/qedr-rs").quiet().run()?;
    }
    cmd!(sh, "{command} package-files {prefix}").quiet().run()?;
    cmd!(sh, "gzip -9nr {prefix}/share/man").quiet().run()?;
    sh.create_dir(&documents)?;
    cmd!(sh, "cp -r README.md docs LICENSE-APACHE LICENSE-MIT {documents}").quiet().run()?;
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {prefix}").quiet().run()?)
}

fn build_deb(sh: &Shell, prefix: &Path, work: &Path, dist: &Path) -> Result<()> {
    let root = work.join("root");
    let metadata = sh.create_dir(root.join("DEBIAN"))?;
    std::fs::rename(prefix, root.join("usr"))?;
    sh.copy_file("xtask/debian/prerm", &metadata)?;
    sh.copy_file("LICENSE-MIT", root.join("usr/share/doc/qedr-rs/copyright"))?;
    let template = sh.read_file("xtask/debian/control")?;

    let _in_work = sh.push_dir(work);
    // dpkg-shlibdeps runs only where there is such a file.
    sh.write_file("debian/control", "")?;
    let binaries = ["bin/qedr-rs", "lib/qedr-rs/libqedr_rs.so", "lib/qedr-rs/libqedr_emu.so"];
    let binaries = binaries.map(|path| format!("root/usr/{path}"));
    let libraries = cmd!(sh, "dpkg-shlibdeps -O {binaries...}").read()?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let size = cmd!(sh, "du -sk root").read()?;
    let control = template
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", size.trim_end_matches("\troot"))
        .replace("@LIBRARIES@", libraries.trim_start_matches("shlibs:Depends="));
    sh.write_file(metadata.join("control"), control)?;

    let deb = dist.join(format!("qedr-rs_{VERSION}_{architecture}.deb"));
    cmd!(sh, "chmod -R u=rwX,go=rX root").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build root {deb}").read()?;
    println!("{}", deb.display());
    Ok(())
}
