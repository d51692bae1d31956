//! The output of `cargo xtask dist`, installed where the checkout is of no help.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use qedr_tests::workspace_root;

use crate::enable::{default_provider, give_scratch_system, is_stock, snapshot};
use crate::passes::{REAL_CARD, give_passes, move_passes, passes};
use crate::user::{User, install, run};

pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(workspace_root());
    command
}

/// The output of `cargo xtask dist` whose name has this ending.
fn package(ending: &str) -> PathBuf {
    static PATHS: OnceLock<String> = OnceLock::new();
    let paths = PATHS.get_or_init(|| run(cargo().args(["xtask", "dist"])).succeeded().stdout);
    paths.lines().find(|path| path.ends_with(ending)).expect(ending).into()
}

/// The provider must come from under `place`, and so not from the checkout.
pub fn assert_works(user: &User, place: &Path) {
    let ran = user.qedr_rs("selftest --emulate").succeeded().printed("Result: passed");
    ran.printed(&place.to_string_lossy());
    let stats = user.ping_pong("");
    assert!(Path::new(&stats.provider.unwrap()).starts_with(place));
    assert!(stats.counters.edpm > 0);
    user.assert_no_temporary_file();
}

#[test]
#[ignore = "needs `cargo xtask test --packages`"]
fn the_tarball_works_wherever_it_is_unpacked() {
    let mut user = User::with_nothing_installed();
    install(&package(".tar.gz"), &user.path(""));
    user.shell("mkdir 'my tools'; tar -xzf *.tar.gz -C 'my tools' --strip-components=1")
        .succeeded();
    user.bin = user.path("my tools/bin");
    assert_works(&user, &user.path("my tools/lib/qedr-rs"));

    let shell = |script: &str| user.shell(&format!("cd 'my tools'; {script}")).succeeded();
    shell(
        "for n in 34 57 59 64 65; do cmp lib/qedr-rs/libqedr_rs-rdmav$n.so lib/qedr-rs/libqedr_rs.so; done",
    );
    shell("zcat share/man/man1/qedr-rs.1.gz").printed("selftest");
    shell("zcat share/man/man1/qedr-rs-run.1.gz").printed("emulate");
    let complete = "COMP_WORDS=(qedr-rs run --emu) COMP_CWORD=2; $(complete -p qedr-rs | grep -o \"_qedr[a-z_-]*\") qedr-rs --emu run";
    shell(&format!(
        "bash -c '. share/bash-completion/completions/qedr-rs; {complete}; echo $COMPREPLY'"
    ))
    .printed("--emulate");
}

#[test]
#[ignore = "needs `cargo xtask test --packages`"]
fn the_deb_enables_nothing_and_its_removal_disables() {
    let mut user = User::with_nothing_installed();
    install(&package(".deb"), &user.path(""));
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    // dpkg runs the scripts in the root's directory, where the private libibverbs must find this.
    user.shell("mkdir -p 'my root/var/lib/dpkg'; ln -s ../cfg ../_etc 'my root'").succeeded();
    user.bin = user.path("my root/usr/bin");
    let dpkg = |action: &str| {
        let force = "--force-not-root,script-chrootless,depends";
        let dpkg = format!("dpkg --root \"$HOME/my root\" --log dpkg.log {force} {action}");
        user.shell(&format!("PATH=\"$HOME/my root/usr/bin:$PATH\" {dpkg}")).succeeded()
    };
    let before = snapshot(&user);

    dpkg("--install *.deb");
    assert!(snapshot(&user) == before && is_stock(&default_provider(&user)));
    assert_works(&user, &user.path("my root/usr/lib/qedr-rs"));

    user.qedr_rs("enable").succeeded();
    give_passes(&user, &[REAL_CARD]);
    move_passes(&user.bin, &["qedr-rs"]);
    dpkg("--install *.deb");
    assert!(default_provider(&user).ends_with("libqedr_rs.so"), "an upgrade disabled it");
    assert_eq!(passes(&user), [REAL_CARD]);
    move_passes(&user.bin, &["qedr-rs"]);
    dpkg("--remove qedr-rs");
    assert_eq!(passes(&user), [""; 0]);
    assert!(snapshot(&user) == before && !user.path("my root/usr").exists());
}

#[test]
#[ignore = "needs `cargo xtask test --packages`"]
fn the_rpm_enables_nothing_and_its_removal_disables() {
    let mut user = User::with_nothing_installed();
    install(&package(".rpm"), &user.path(""));
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    user.bin = user.path("my usr/bin");
    let rpm = |action: &str| user.shell(&format!("rpm --dbpath \"$HOME/db\" {action}")).succeeded();
    // rpm runs scripts in /, and the private libibverbs finds its configuration only from home.
    let run_from_home = r#"cd 'my usr/bin'; mv qedr-rs real
        printf '#!/bin/sh\ncd; exec "%s/real" "$@"' "$PWD" > qedr-rs; chmod +x qedr-rs"#;
    let before = snapshot(&user);

    rpm("--query --requires --package *.rpm").printed("libibverbs >= 34");
    rpm("--install --nodeps --prefix \"$HOME/my usr\" *.rpm");
    assert!(snapshot(&user) == before && is_stock(&default_provider(&user)));
    assert_works(&user, &user.path("my usr/lib64/qedr-rs"));

    user.qedr_rs("enable").succeeded();
    give_passes(&user, &[REAL_CARD]);
    move_passes(&user.bin, &["qedr-rs"]);
    // An upgrade runs the old package's script with the number of copies that remain.
    rpm("--query --queryformat '%{PREUN}' qedr-rs > preun");
    user.shell("RPM_INSTALL_PREFIX=\"$HOME/my usr\" sh preun 1").succeeded();
    assert!(default_provider(&user).ends_with("libqedr_rs.so"), "an upgrade disabled it");
    assert_eq!(passes(&user), [REAL_CARD]);
    user.shell(run_from_home).succeeded();
    rpm("--erase qedr-rs").printed("Removed qedr-rs from");
    assert_eq!(passes(&user), [""; 0]);
    assert!(snapshot(&user) == before && !user.path("my usr/lib64/qedr-rs").exists());
}

/// Each package, unpacked into `usr`, and the directory of its libraries there.
fn unpacked() -> impl Iterator<Item = (User, &'static str)> {
    let ways = [
        (".tar.gz", "mkdir usr; tar -xzf *.tar.gz -C usr --strip-components=1", "usr/lib/qedr-rs"),
        (".deb", "dpkg-deb --fsys-tarfile *.deb | tar -x ./usr", "usr/lib/qedr-rs"),
        (".rpm", "cat *.rpm | rpm2archive - | tar -xz", "usr/lib64/qedr-rs"),
    ];
    ways.into_iter().map(|(ending, unpack, libraries)| {
        let mut user = User::with_nothing_installed();
        install(&package(ending), &user.path(""));
        user.shell(unpack).succeeded();
        user.bin = user.path("usr/bin");
        (user, libraries)
    })
}

#[test]
#[ignore = "needs `cargo xtask test --packages`"]
fn no_symbol_is_newer_than_glibc_2_28() {
    for (user, libraries) in unpacked() {
        let files = ["libqedr_rs.so", "libqedr_emu.so"].map(|name| format!("{libraries}/{name}"));
        for file in files.into_iter().chain(["usr/bin/qedr-rs".into()]) {
            let needs = user.shell(&format!("readelf --version-info {file}")).succeeded().stdout;
            let versions = needs.split("Name: GLIBC_").skip(1).map(|rest| {
                let version = rest.split_whitespace().next().unwrap();
                Vec::from_iter(version.split('.').map(|part| part.parse::<u32>().expect(version)))
            });
            let newest = versions.max().expect("it uses glibc");
            assert!(newest <= vec![2, 28], "{file} needs glibc {newest:?}");
        }
    }
}

/// With conda-forge's glibc 2.28, and its libibverbs and stock provider, which that can load.
#[test]
#[ignore = "needs `cargo xtask test --packages`"]
fn each_package_passes_the_selftest_on_glibc_2_28() {
    for (user, libraries) in unpacked() {
        let target = workspace_root().join("target");
        let sysroot = target.join("glibc-2.28/x86_64-conda-linux-gnu/sysroot");
        // The user may not be able to read the checkout.
        for (from, to) in
            [(sysroot.join("lib64"), "glibc"), (target.join("rdma-core/65/lib"), "lib")]
        {
            run(Command::new("cp").arg("-r").arg(from).arg(user.path(to))).succeeded();
        }
        let ran = user.shell(
            r#"patchelf --set-interpreter "$HOME/glibc/ld-linux-x86-64.so.2" "$QEDR_RS"
               env LD_LIBRARY_PATH="$HOME/glibc:$HOME/lib:$HOME/lib/libibverbs" \
                   LD_DEBUG=libs LD_DEBUG_OUTPUT=loaded "$QEDR_RS" selftest --emulate"#,
        );
        let provider = user.path(libraries).join("libqedr_rs.so");
        ran.succeeded().printed("Result: passed").printed(&provider.to_string_lossy());
        let libcs = user.shell("grep -ho 'calling init: .*/libc.so.6' loaded.* | sort -u");
        let old = format!("calling init: {}\n", user.path("glibc/libc.so.6").display());
        assert_eq!(libcs.stdout, old);
    }
}
