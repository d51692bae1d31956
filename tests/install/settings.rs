//! The warning about a mistyped variable.

use std::collections::BTreeSet;
use std::process::Command;

use qedr_tests::workspace_root;

use crate::user::{User, run};

#[test]
fn each_command_names_the_nearest_setting_once() {
    let user = User::new();
    for (command, code) in
        [("run --emulate true", 0), ("doctor --emulate", 1), ("selftest --emulate --check edpm", 0)]
    {
        let ran =
            user.shell(&format!("QEDR_RS_DOORBELL=stock \"$QEDR_RS\" {command}")).exited(code);
        let warning =
            "QEDR_RS_DOORBELL is not a setting, and is ignored; the nearest is QEDR_RS_DOORBELLS";
        assert_eq!((ran.stdout + &ran.stderr).matches(warning).count(), 1, "{command}");
    }
}

#[test]
fn every_name_in_the_sources_is_known() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoIE", "QEDR_RS_[A-Z0-9_]+", "--exclude-dir=target", "--exclude-dir=.git"]);
    let found = run(grep.arg("--exclude=*.md").arg(workspace_root())).succeeded().stdout;
    // The slips that tests make on purpose are the only ones that may be unknown.
    let unit_tests =
        include_str!("../../cli/src/settings.rs").split("#[cfg(test)]").nth(1).unwrap();
    let is_a_slip = |name: &str| unit_tests.contains(&format!("(\"{name}\", "));
    let names: BTreeSet<_> = found.lines().filter(|name| !is_a_slip(name)).collect();
    assert!(names.contains("QEDR_RS_DPM") && names.contains("QEDR_RS_EMBED"), "{names:?}");

    let assignments = String::from_iter(names.iter().map(|name| format!("{name}= ")));
    let ran = User::new().shell(&format!("{assignments} \"$QEDR_RS\" run --emulate true"));
    assert_eq!(ran.stderr, "", "add it to cli/src/settings.rs");
}
