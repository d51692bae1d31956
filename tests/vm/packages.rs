//! The guest, from the output of `cargo xtask dist`.

use std::fs;
use std::path::Path;
use std::process::Command;

use qedr_emu_api::Stats;
use qedr_tests::workspace_root;

use crate::guest::{LIMIT_SECONDS, with_kernel};
use crate::user::{User, install, run};

/// Each is unpacked into `usr`.
const WAYS: [(&str, &str); 3] = [
    (".tar.gz", "mkdir usr; tar -xzf *.tar.gz -C usr --strip-components=1"),
    (".deb", "dpkg-deb --fsys-tarfile *.deb | tar -x ./usr"),
    (".rpm", "cat *.rpm | rpm2archive - | tar -xz"),
];

#[test]
#[ignore = "needs `cargo xtask test --vm --packages`"]
fn each_package_builds_the_module_and_runs_a_guest() {
    let mut dist = Command::new(env!("CARGO"));
    let paths = run(dist.args(["xtask", "dist"]).current_dir(workspace_root())).succeeded().stdout;
    for (ending, unpack) in WAYS {
        let user = with_kernel(User::with_nothing_installed());
        let package = paths.lines().find(|path| path.ends_with(ending)).expect(ending);
        install(package.as_ref(), &user.path(""));
        user.shell(unpack).succeeded();

        let mut command = user.command("timeout");
        command.args([LIMIT_SECONDS, "usr/bin/qedr-rs", "run", "--vm", "--stats", "stats.json"]);
        let ran = run(command.args(["usr/bin/qedr-rs", "selftest", "--check", "edpm"])).succeeded();
        assert!(ran.stderr.contains("building the guest's module"), "{ran:#?}");
        let stats: Stats =
            serde_json::from_slice(&fs::read(user.path("stats.json")).unwrap()).unwrap();
        assert!(Path::new(&stats.provider.unwrap()).starts_with(user.path("usr")));
        assert!(stats.counters.edpm > 0 && stats.counters.violations.is_empty());
    }
}
