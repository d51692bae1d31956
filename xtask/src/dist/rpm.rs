//! The RPM package, by rpmbuild.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Packs `tree` as `/usr`, using the new directory `work`. Returns the file, which is in `dist`.
pub fn build(sh: &Shell, tree: &Path, work: &Path, dist: &Path, version: &str) -> Result<PathBuf> {
    let macros = [
        format!("_topdir {}", work.display()),
        format!("_rpmdir {}", work.join("out").display()),
        "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm".into(),
        format!("qedr_tree {}", tree.display()),
        format!("qedr_version {version}"),
    ];
    let defines = macros.iter().flat_map(|definition| ["--define", definition]);
    cmd!(sh, "rpmbuild -bb --quiet --dbpath {work}/db {defines...} xtask/rpm/qedr-rs.spec")
        .read()?;

    let built = sh.read_dir(work.join("out"))?.pop().context("rpmbuild wrote nothing")?;
    sh.copy_file(&built, dist)?;
    Ok(dist.join(built.file_name().unwrap_or_default()))
}
