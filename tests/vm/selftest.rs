//! `qedr-rs selftest` on the real driver.

use std::process::Command;

use qedr_tests::{Provider, release_directory};
use serde_json::Value;

use crate::guest::{Guest, LIMIT_SECONDS};
use crate::user::{Ran, run};

fn selftest(options: &str) -> Ran {
    let mut command = Command::new("timeout");
    command.arg(LIMIT_SECONDS).arg(release_directory().join("qedr-rs"));
    command.args(["selftest", "--vm", "--json"]).args(options.split_whitespace());
    run(command.env_remove("QEDR_RS_DPM").env_remove("QEDR_RS_DOORBELLS"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("-")
}

/// Each end as `name, its kind of GID`.
fn ends(link: &Value) -> [String; 2] {
    let ends = [0, 1].map(|end| &link["ends"][end]);
    ends.map(|end| format!("{}, {}", text(&end["name"]), text(&end["gid"]["kind"])))
}

/// Each check that did not pass on both providers, as `name: ours, stock, the remedy`.
#[track_caller]
fn exceptions(link: &Value) -> Vec<String> {
    assert!(text(&link["ends"][0]["provider"]).ends_with("/libqedr_rs.so"), "{link:#}");
    assert!(text(&link["stock_provider"]).contains("/libqedr-rdmav"), "{link:#}");
    let lines = link["checks"].as_array().unwrap().iter().map(|check| {
        let results = [&check["ours"]["result"], &check["stock"]["result"], &check["avoided_by"]];
        format!("{}: {}", text(&check["name"]), results.map(text).join(", "))
    });
    lines.filter(|line| !line.ends_with("passed, passed, -")).collect()
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_healthy_nic_passes_with_its_twin_and_with_soft_roce() {
    let report = selftest("").succeeded().json();
    let [twin, soft_roce] = [0, 1].map(|link| &report["links"][link]);
    assert_eq!(report["kernel"], qedr_module::Kernel::find().unwrap().release);
    assert_eq!(ends(twin), ["qedr0, link_local", "qedr1, link_local"]);
    assert_eq!(exceptions(twin), [""; 0]);
    assert_eq!(ends(soft_roce), ["qedr0, link_local", "rxe0, link_local"]);
    assert_eq!(exceptions(soft_roce), ["xrc-inline: not_tried, not_tried, -"]);
}

/// Of the checks for all three quirks, only those named may fail, and only on our provider.
fn assert_caught(quirk: &str, checks: &[&str]) {
    let all = "--check windows,thread-domains,receive-lists,full-cq";
    let ran =
        selftest(&format!("--device qedr0,qedr1 --timeout 8 {all} --quirk {quirk}")).exited(1);
    let expected =
        checks.iter().map(|name| format!("{name}: failed, passed, QEDR_RS_DOORBELLS=stock"));
    assert_eq!(exceptions(&ran.json()["links"][0]), Vec::from_iter(expected), "{}", ran.stdout);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn one_window_is_caught() {
    assert_caught("one-window", &["windows", "thread-domains"]);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_doorbell_for_each_receive_is_caught() {
    assert_caught("rq-doorbell-per-receive", &["receive-lists"]);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn an_eager_overflow_is_caught() {
    assert_caught("eager-cq-overflow", &["full-cq"]);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn two_ports_of_a_host_with_default_sysctls_work_by_link_local_gids() {
    let script = r#"
        cd /proc/sys/net/ipv4/conf
        echo 0 | tee */accept_local */arp_ignore > /dev/null
        cat */accept_local */arp_ignore | sort -u >&2
        "$0" selftest --check plain-doorbell,edpm --json"#;
    let program = release_directory().join("qedr-rs");
    let outcome = Guest::new(Provider::Ours, "")
        .run(["sh", "-ec", script, program.to_str().unwrap()])
        .passed();

    // IPv4 GIDs are not held to fail: they work if both ports happen to send ARP requests at once.
    assert!(outcome.stderr.starts_with("0\nTesting"), "{outcome}");
    let link = &serde_json::from_str::<Value>(&outcome.stdout).unwrap()["links"][0];
    assert_eq!(ends(link), ["qedr0, link_local", "qedr1, link_local"]);
    assert_eq!(exceptions(link), [""; 0]);
}
