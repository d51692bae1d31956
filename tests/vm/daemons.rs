//! Daemons on the real driver. The guest's root can drop to another user.

use qedr_tests::{Provider, release_directory};
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::user::ping_pong_script;

const DROP: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn one_that_drops_root_or_detaches_gets_the_provider_and_doctor_lists_it() {
    let script = format!(
        r#"umask 077; cd /tmp; export GID=3
        {ping_pong}
        echo "$(wc -l < "$QEDR_RS_STATS") lines of counts"
        unset RDMAV_DRIVERS
        mkfifo -m 666 go
        "$0" run setsid -f {DROP} sh -c 'read -r line < go; exec rping -s -a 192.0.2.1' > /dev/null
        echo > go
        rping -s -a 192.0.2.2 -p 7175 &
        until [ "$(grep -ls uverbs /proc/[0-9]*/maps | wc -l)" = 2 ]; do sleep 1; done
        echo findings
        "$0" doctor --json --no-middleware"#,
        ping_pong = ping_pong_script(DROP)
    );
    let command = release_directory().join("qedr-rs");
    let mut guest = Guest::new(Provider::Ours, "");
    let outcome = guest.run(["sh", "-ec", &script, command.to_str().unwrap()]).passed();

    assert!(outcome.stdout.contains("\n2 lines of counts\n"), "{outcome}");
    let findings: Value =
        serde_json::from_str(outcome.stdout.split_once("findings\n").unwrap().1).unwrap();
    let is_ours = |process: &Value| {
        json!([
            process["program"],
            process["provider"].as_str().unwrap().ends_with("/libqedr_rs.so")
        ])
    };
    let listed: Vec<_> = findings["processes"].as_array().unwrap().iter().map(is_ours).collect();
    assert_eq!(listed, [json!(["rping", true]), json!(["rping", false])], "{findings:#}");
}
