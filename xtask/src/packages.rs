//! Getting what the chores need from Debian's and conda-forge's packages.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

/// libibverbs, the stock provider and `ibv_rc_pingpong`.
pub const VERBS: &[&str] = &["libibverbs1", "ibverbs-providers", "ibverbs-utils"];

/// Installs those of the Debian packages that are missing.
pub fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let format = "--showformat=${db:Status-Status} ${Package}\n";
    let Ok(known) = cmd!(sh, "dpkg-query --show {format}").read() else {
        eprintln!(
            "This is not Debian or Ubuntu, so install these yourself: {}",
            packages.join(" ")
        );
        return Ok(());
    };
    let installed: Vec<_> =
        known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let missing: Vec<_> = packages.iter().filter(|name| !installed.contains(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // pyverbs' test suite is filed as documentation, which container images leave out.
    let with_suite = "Dpkg::Options::=--path-include=/usr/share/doc/rdma-core/*";
    let advice = || format!("cannot install {missing:?}; install them as root, then try again");
    update(sh).with_context(advice)?;
    let install = apt_get(sh)?.args(["install", "--no-install-recommends", "-o", with_suite]);
    install.args(&missing).run().with_context(advice)
}

/// Fetches the lists of packages.
pub fn update(sh: &Shell) -> Result<()> {
    Ok(apt_get(sh)?.arg("update").run()?)
}

fn apt_get(sh: &Shell) -> Result<Cmd<'_>> {
    let is_root = cmd!(sh, "id -u").read()? == "0";
    let env = if is_root { cmd!(sh, "env") } else { cmd!(sh, "sudo env") };
    Ok(env.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]))
}

/// Unpacks Prometheus' `promtool` as `target/promtool/promtool`. Installing its package could
/// start a Prometheus server.
pub fn unpack_promtool(sh: &Shell) -> Result<()> {
    let place = sh.create_dir("target/promtool")?;
    if place.join("promtool").exists() {
        return Ok(());
    }
    let scratch = tempfile::tempdir_in(&place)?;
    let _inside = sh.push_dir(scratch.path());
    // It has had a package of its own since Debian 13 and Ubuntu 24.04.
    let download = || {
        let has_own = cmd!(sh, "apt-cache show promtool").quiet().ignore_stderr().read();
        let name =
            if has_own.is_ok_and(|text| !text.is_empty()) { "promtool" } else { "prometheus" };
        cmd!(sh, "apt-get -qq -o APT::Sandbox::User=root download {name}").run()
    };
    // The lists of packages may be missing or old.
    let downloaded = download().or_else(|_| update(sh).and_then(|()| Ok(download()?)));
    downloaded.with_context(|| format!("cannot get promtool; put it in {}", place.display()))?;
    let package = sh.read_dir(".")?;
    cmd!(sh, "dpkg-deb --extract {package...} root").run()?;
    Ok(std::fs::rename(scratch.path().join("root/usr/bin/promtool"), place.join("promtool"))?)
}

/// Puts conda-forge's build of an rdma-core release in `target/rdma-core/RELEASE`.
pub fn install_rdma_core(sh: &Shell, release: u32) -> Result<PathBuf> {
    install_conda(sh, &format!("rdma-core/{release}"), &[&format!("rdma-core={release}")])
}

/// Puts conda-forge's `packages` in `target/NAME`, unless they are there, and returns that.
pub fn install_conda(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = sh.current_dir().join("target").join(name);
    let complete = prefix.join(".complete");
    if !complete.exists() {
        sh.remove_path(&prefix)?;
        cmd!(sh, "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge")
            .args(packages)
            .run()
            .with_context(|| format!("cannot get {packages:?}, for which micromamba is needed"))?;
        sh.write_file(complete, "")?;
    }
    Ok(prefix)
}
