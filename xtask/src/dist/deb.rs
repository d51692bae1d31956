//! The Debian package, by dpkg-deb.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

/// Packs `tree` as `/usr`, using the new directory `root`. Returns the file, which is in `dist`.
pub fn build(
    sh: &Shell,
    tree: &Path,
    root: &Path,
    dist: &Path,
    version: &str,
    glibc: &str,
) -> Result<PathBuf> {
    let metadata = sh.create_dir(root.join("DEBIAN"))?;
    cmd!(sh, "cp -a {tree} {root}/usr").quiet().run()?;
    sh.copy_file("xtask/debian/prerm", &metadata)?;
    sh.copy_file("LICENSE-MIT", root.join("usr/share/doc/qedr-rs/copyright"))?;

    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let size = cmd!(sh, "du -sk {root}").read()?;
    // dpkg-shlibdeps would ask for the libc that has these symbols on this machine.
    let control = sh
        .read_file("xtask/debian/control")?
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", size.split('\t').next().unwrap_or_default())
        .replace("@GLIBC@", glibc);
    sh.write_file(metadata.join("control"), control)?;

    let deb = dist.join(format!("qedr-rs_{version}_{architecture}.deb"));
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build {root} {deb}").read()?;
    Ok(deb)
}
