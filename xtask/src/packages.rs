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
    let name = || {
        let has_own = cmd!(sh, "apt-cache show promtool").quiet().ignore_stderr().read();
        vec![if has_own.is_ok_and(|text| !text.is_empty()) { "promtool" } else { "prometheus" }]
    };
    let package = download(sh, name)
        .with_context(|| format!("cannot get promtool; put it in {}", place.display()))?;
    cmd!(sh, "dpkg-deb --extract {package...} root").run()?;
    Ok(std::fs::rename(scratch.path().join("root/usr/bin/promtool"), place.join("promtool"))?)
}

/// Puts the files of Debian's `packages` under `target/NAME`, and installs only the libraries that
/// they need. None of their scripts runs, so no service is started or enabled.
pub fn unpack(sh: &Shell, name: &str, packages: &[&str]) -> Result<()> {
    let root = sh.create_dir(format!("target/{name}"))?;
    let list = root.join(".libraries");
    if !list.exists() {
        let scratch = tempfile::tempdir_in(&root)?;
        let _inside = sh.push_dir(scratch.path());
        let mut libraries = String::new();
        for package in download(sh, || packages.into())? {
            cmd!(sh, "dpkg-deb --extract {package} {root}").run()?;
            // As in "libaio1 (>= 0.3.93), hdparm | sdparm, python3:any".
            for need in cmd!(sh, "dpkg-deb --field {package} Depends").read()?.split(", ") {
                let need = need.split([' ', ':']).next().unwrap_or_default();
                if need.starts_with("lib") || need.starts_with("python3") {
                    libraries += &format!("{need}\n");
                }
            }
        }
        sh.write_file(&list, libraries)?;
    }
    install(sh, &Vec::from_iter(sh.read_file(list)?.lines()))
}

/// Fetches the packages that `names` gives into the current directory, which must be empty.
fn download<'a>(sh: &Shell, names: impl Fn() -> Vec<&'a str>) -> Result<Vec<PathBuf>> {
    let fetch = || cmd!(sh, "apt-get -qq -o APT::Sandbox::User=root download").args(names()).run();
    // The lists of packages may be missing or old.
    fetch().or_else(|_| update(sh).and_then(|()| Ok(fetch()?)))?;
    Ok(sh.read_dir(".")?)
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
