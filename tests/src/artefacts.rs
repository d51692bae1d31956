//! The release build that the tests run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this package is in the workspace")
}

/// Where `qedr-rs`, `libqedr_rs.so` and `libqedr_emu.so` are. The first call builds them.
pub fn release_directory() -> &'static Path {
    static BUILT: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    BUILT.get_or_init(build).as_ref().unwrap_or_else(|log| panic!("the build failed:\n{log}"))
}

/// A `PATH` that starts with the servers that `cargo xtask test --storage` has unpacked.
pub fn storage_path() -> String {
    let usr = workspace_root().join("target/storage/usr");
    format!("{0}/bin:{0}/sbin:/usr/bin:/bin", usr.display())
}

pub fn target_directory() -> PathBuf {
    let test = std::env::current_exe().expect("the test has a path");
    test.ancestors().nth(3).expect("tests are in TARGET/PROFILE/deps").into()
}

fn build() -> Result<PathBuf, String> {
    let target = target_directory();
    let output = Command::new(env!("CARGO"))
        .args(["build", "--release", "--target-dir"])
        .arg(&target)
        .current_dir(workspace_root())
        .output()
        .expect("cargo starts");
    if output.status.success() {
        Ok(target.join("release"))
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
