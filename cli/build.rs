//! `cargo install` takes only executables, so the libraries are built here and carried inside.
//!
//! A build in the checkout leaves them beside the command anyway. Its `.cargo/config.toml`, which
//! `cargo install --git` does not read, turns this off.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(embedded)");
    println!("cargo::rerun-if-env-changed=QEDR_RS_EMBED");
    if env::var_os("QEDR_RS_EMBED").is_some_and(|setting| setting == "0") {
        return;
    }
    let variable = |name| env::var_os(name).expect("cargo sets it");
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let mut cargo = Command::new(variable("CARGO"));
    // Cargo sets it even when it is empty, which would hide the flags of .cargo/config.toml.
    if variable("CARGO_ENCODED_RUSTFLAGS").is_empty() {
        cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
    }
    let status = cargo
        .args(["build", "--release", "--locked", "--lib", "-p", "qedr-provider", "-p", "qedr-emu"])
        .arg("--target")
        .arg(&target)
        .arg("--target-dir")
        .arg(&out)
        // The outer build holds the lock on any directory that the user configured.
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .env("CARGO_PROFILE_RELEASE_STRIP", "debuginfo")
        .status()
        .expect("cargo starts");
    assert!(status.success(), "the provider and the emulator did not build");

    let libraries = out.join(target).join("release");
    println!("cargo::rustc-cfg=embedded");
    println!("cargo::rustc-env=QEDR_RS_LIBRARIES={}", libraries.display());
    for source in ["Cargo.toml", "Cargo.lock", "src", "counts", "emu", "hsi", "rdma-core-sys"] {
        println!("cargo::rerun-if-changed=../{source}");
    }
}
