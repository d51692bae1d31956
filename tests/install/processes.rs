//! `doctor`'s list of the running processes that use a FastLinQ.

use serde_json::{Value, json};

use crate::doctor::hints;
use crate::enable::enabled_user;
use crate::user::User;

/// Starts a server on `qedr1` through `wrapper`, runs `meanwhile`, and gives `doctor`'s findings.
fn findings(user: &User, wrapper: &str, meanwhile: &str) -> Value {
    let script = format!(
        r#"{wrapper} ibv_rc_pingpong -g 0 -d qedr1 -p {port} > /dev/null &
        trap "kill $!" EXIT
        until grep -qs uverbs1 /proc/$!/maps; do kill -0 $!; sleep 0.05; done
        {meanwhile}
        "$QEDR_RS" doctor > text
        "$QEDR_RS" doctor --json"#,
        port = fastrand::u16(20_000..32_000)
    );
    // The run itself objects to a process on stock, but only once `doctor` has ended.
    let findings = user.qedr_rs(&format!("run --emulate --nics 2 sh -ec '{script}'")).json();
    assert_eq!(findings["problems"], json!([]));
    assert_eq!(findings["processes"].as_array().unwrap().len(), 1, "{findings:#}");
    findings
}

/// The server's provider, and why it should be restarted.
fn state(findings: &Value) -> (&str, Option<&str>) {
    let process = &findings["processes"][0];
    let (library, restart) = (process["provider"].as_str().unwrap(), process["restart"].as_str());
    let named = format!("ibv_rc_pingpong ({})", process["pid"]);
    assert_eq!(hints(findings, "restart").concat().contains(&named), restart.is_some());
    (if library.contains("/libqedr-rdmav") { "stock" } else { "ours" }, restart)
}

#[test]
fn each_has_its_devices_and_its_provider() {
    let user = User::new();
    let found = findings(&user, "", "");
    let process = &found["processes"][0];
    assert_eq!(
        [&process["program"], &process["devices"]],
        [&json!("ibv_rc_pingpong"), &json!(["qedr1"])]
    );
    assert_eq!(process["provider"], json!(user.bin.join("libqedr_rs.so")));
    assert_eq!(state(&found), ("ours", None));
    user.shell("cat text")
        .printed(&format!("ibv_rc_pingpong ({}) on qedr1: qedr-rs", process["pid"]));
    assert_eq!(state(&findings(&user, "env -u RDMAV_DRIVERS", "")), ("stock", None));
}

#[test]
fn one_that_missed_an_upgrade_should_be_restarted() {
    let user = enabled_user();
    let (default, enabled) = ("env -u RDMAV_DRIVERS", "lib/qedr-rs-enabled/libqedr_rs.so");
    assert_eq!(state(&findings(&user, default, "")), ("ours", None));
    let upgrade = format!("cp {enabled} new; mv new {enabled}");
    assert_eq!(state(&findings(&user, default, &upgrade)), ("ours", Some("replaced")));

    user.shell("cp -r lib/qedr-rs-enabled old; echo >> old/libqedr_rs.so").succeeded();
    let old = "env RDMAV_DRIVERS=$HOME/old/libqedr_rs";
    assert_eq!(state(&findings(&user, old, "")), ("ours", Some("other_build")));
}

#[test]
fn one_that_missed_a_change_of_provider_should_be_restarted_unless_it_chose() {
    let user = enabled_user();
    assert_eq!(state(&findings(&user, "env RDMAV_DRIVERS=qedr", "")), ("stock", None));
    // The system's own libibverbs has not been changed, like the user's before `enable`.
    let before = "env -u RDMAV_DRIVERS -u LD_LIBRARY_PATH";
    assert_eq!(state(&findings(&user, before, "")), ("stock", Some("enabled")));
    // For a package, `disable` leaves the library where it is.
    let disable = "echo driver qedr > cfg/libibverbs.d/qedr.driver";
    let found = findings(&user, "env -u RDMAV_DRIVERS", disable);
    assert_eq!(state(&found), ("ours", Some("disabled")));
}
