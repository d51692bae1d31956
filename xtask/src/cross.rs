//! `cargo xtask cross`: builds the provider for other architectures and tests it under qemu-user.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::packages;

#[derive(Clone, Copy, ValueEnum)]
pub enum Architecture {
    /// Big-endian, for the byte-order tests only
    S390x,
    Aarch64,
    Ppc64le,
}

impl Architecture {
    /// What GCC, Debian and QEMU call it.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::S390x => ["s390x", "s390x", "s390x"],
            Self::Aarch64 => ["aarch64", "arm64", "aarch64"],
            Self::Ppc64le => ["powerpc64le", "ppc64el", "ppc64le"],
        }
    }

    /// Instructions that QEMU would not miss, but a NIC would.
    fn barriers(self) -> &'static [&'static str] {
        match self {
            Self::S390x => &[],
            Self::Aarch64 => &["\tdsb\tst", "\tdmb\toshst", "\tdmb\toshld"],
            Self::Ppc64le => &["\thwsync", "\tlwsync"],
        }
    }
}

pub fn run(sh: &Shell, wanted: &[Architecture]) -> Result<()> {
    // The standard library is built from source, so no target has to be installed.
    let rust = packages::install_conda(sh, "rust", &["rust=1.96", "rust-src=1.96"])?;
    let directory = crate::target_directory(sh)?.join("cross");
    for architecture in if wanted.is_empty() { Architecture::value_variants() } else { wanted } {
        let [gnu, debian, qemu] = architecture.names();
        let (gcc, libc) = (format!("gcc-{gnu}-linux-gnu"), format!("libc6-dev-{debian}-cross"));
        packages::install(sh, &["qemu-user", &gcc, &libc])?;

        let target = format!("{gnu}-unknown-linux-gnu");
        let setting =
            |name| format!("CARGO_TARGET_{}_{name}", target.to_uppercase().replace('-', "_"));
        let cargo = |verb| {
            cmd!(sh, "{rust}/bin/cargo {verb} --locked --release -Zbuild-std --target {target}")
                .env("CARGO_TARGET_DIR", &directory)
                .env("RUSTC", rust.join("bin/rustc"))
                .env("RUSTC_BOOTSTRAP", "1")
                .env(setting("LINKER"), format!("{gnu}-linux-gnu-gcc"))
                .env(setting("RUNNER"), format!("qemu-{qemu} -L /usr/{gnu}-linux-gnu"))
        };
        let tested = ["qedr-provider", "qedr-hsi", "qedr-rig"].map(|name| ["--package", name]);
        cargo("test").args(tested.concat()).arg("--tests").run()?;
        cargo("build").args(["--package", "qedr-provider"]).run()?;
        if !matches!(architecture, Architecture::S390x) {
            // The rest of what a user builds there. Its tests need the emulator, and so x86-64.
            cargo("check").run()?;
        }

        let library = directory.join(&target).join("release/libqedr_rs.so");
        let code = cmd!(sh, "{gnu}-linux-gnu-objdump --disassemble --demangle {library}").read()?;
        let ours: String =
            code.split("\n\n").filter(|function| function.contains(" <qedr_rs::")).collect();
        for barrier in architecture.barriers() {
            ensure!(ours.contains(barrier), "{} has no {barrier:?}", library.display());
        }
    }
    Ok(())
}
