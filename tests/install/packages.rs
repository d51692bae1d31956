use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use qedr_tests::{release_directory, workspace_root};

use crate::enable::{default_provider, give_scratch_system, is_stock, snapshot};
use crate::user::{User, install, run};

fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(workspace_root());
    command
}

/// The output of `cargo xtask dist` whose name has this ending.
fn package(ending: &str) -> PathBuf {
    static PATHS: OnceLock<String> = OnceLock::new();
    release_directory();
    let paths = PATHS.get_or_init(|| run(cargo().args(["xtask", "dist"])).succeeded().stdout);
    paths.lines().find(|path| path.ends_with(ending)).expect(ending).into()
}

/// The provider must come from under `place`, and so not from the checkout.
fn assert_works(user: &User, place: &Path) {
    let ran = user.qedr_rs("selftest --emulate").succeeded().printed("Result: passed");
    ran.printed(&place.to_string_lossy());
    let stats = user.ping_pong("");
    assert!(Path::new(&stats.provider.unwrap()).starts_with(place));
    assert!(stats.counters.edpm > 0);
    user.assert_no_temporary_file();
}

#[test]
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
fn the_deb_enables_nothing_and_its_removal_disables() {
    let mut user = User::with_nothing_installed();
    install(&package(".deb"), &user.path(""));
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    // dpkg runs the scripts in the root's directory, where the private libibverbs must find this.
    user.shell("mkdir -p 'my root/var/lib/dpkg'; ln -s ../cfg 'my root/cfg'").succeeded();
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
    dpkg("--install *.deb");
    assert!(default_provider(&user).ends_with("libqedr_rs.so"), "an upgrade disabled it");
    dpkg("--remove qedr-rs");
    assert!(snapshot(&user) == before && !user.path("my root/usr").exists());
}

#[test]
#[ignore = "builds the last commit from nothing, which takes minutes"]
fn cargo_install_gives_a_command_that_stands_alone() {
    let mut user = User::with_nothing_installed();
    let (clone, root) = (user.path("my clone"), user.path("my cargo"));
    run(Command::new("git").arg("clone").arg(workspace_root()).arg(&clone)).succeeded();
    let url = format!("file://{}", clone.display()).replace(' ', "%20");
    let mut install = cargo();
    // As outside the checkout, whose configuration set this variable for us.
    install.current_dir(user.path("")).env_remove("QEDR_RS_EMBED");
    run(install.args(["install", "--locked", "--git", &url, "qedr-rs", "--root"]).arg(&root))
        .succeeded();
    fs::remove_dir_all(clone).unwrap();

    user.bin = root.join("bin");
    assert_works(&user, &user.path("tmp"));
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    user.qedr_rs("enable").succeeded();
    assert_eq!(default_provider(&user), user.path("lib/qedr-rs-enabled/libqedr_rs.so"));
}
