//! A release build that is linked against an old glibc.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::packages;

/// RHEL 8's.
pub const OLDEST: &str = "2.28";

/// Builds the command and its libraries in `target`, and returns their directory.
pub fn build(sh: &Shell, target: &Path) -> Result<PathBuf> {
    let (platform, cpu) = match ARCH {
        "x86_64" => ("64", ARCH),
        "aarch64" => (ARCH, ARCH),
        "powerpc64" => ("ppc64le", "powerpc64le"),
        _ => bail!("there are no packages for {ARCH}"),
    };
    let package = format!("sysroot_linux-{platform}={OLDEST}");
    let prefix = packages::install_conda(sh, &format!("glibc-{OLDEST}"), &[&package])?;
    let sysroot = format!("{}/{cpu}-conda-linux-gnu/sysroot", prefix.display());
    // --sysroot alone leaves the host's libc and start files ahead in the compiler's search.
    let flags = [
        format!("-Clink-arg=--sysroot={sysroot}"),
        format!("-Clink-arg=-B{sysroot}/usr/lib64"),
        format!("-Clink-arg=-L{sysroot}/usr/lib64"),
        // This machine's libgcc_s may need a newer glibc, but our own code must not.
        "-Clink-arg=-Wl,--allow-shlib-undefined,--no-undefined".into(),
    ];
    // Naming the target keeps the flags from build scripts and macros.
    let triple = format!("{cpu}-unknown-linux-gnu");
    // Given this way they join those of .cargo/config.toml, which a variable would replace.
    let flags = format!("--config=target.{triple}.rustflags={}", serde_json::to_string(&flags)?);
    cmd!(sh, "cargo build --release --locked --target {triple} --target-dir {target} {flags}")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .run()?;
    Ok(target.join(triple).join("release"))
}
