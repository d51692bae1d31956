use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::shim::{self, WRITE_ONLY};
use crate::user::{Ran, User};

/// The report's entries for an opcode: plain doorbell, LDPM and EDPM.
fn row<'a>(ran: &'a Ran, opcode: &str) -> Vec<&'a str> {
    let line = ran.stdout.lines().find_map(|line| line.strip_prefix(&format!("{opcode} ")));
    line.expect(opcode).split("  ").map(str::trim).filter(|entry| !entry.is_empty()).collect()
}

/// Each check that did not pass on both providers, as `name: ours, stock, the remedy`.
fn exceptions(ran: &Ran) -> Vec<String> {
    let report = ran.json();
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let lines = report["links"][0]["checks"].as_array().unwrap().iter().map(|check| {
        let results = [&check["ours"]["result"], &check["stock"]["result"], &check["avoided_by"]];
        format!("{}: {}", text(&check["name"]), results.map(text).join(", "))
    });
    lines.filter(|line| !line.ends_with("passed, passed, -")).collect()
}

fn avoided_by_stock_s_doorbells(check: &str) -> String {
    format!("{check}: failed, passed, QEDR_RS_DOORBELLS=stock")
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut checks = report["links"][0]["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).expect(name)
}

/// Starts the listening host, and returns where it listens.
fn listen(user: &User, options: &str) -> (Child, String) {
    let mut command = user.command("timeout");
    command.arg("120").arg(user.bin.join("qedr-rs"));
    command
        .args(["selftest", "--emulate", "--listen", "127.0.0.1:0"])
        .args(options.split_whitespace());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.split_whitespace().last().unwrap().into())
}

#[test]
fn two_ports_pass_on_every_path() {
    let user = User::new();
    let ran = user.qedr_rs("selftest --emulate").succeeded();
    for opcode in ["SEND", "SEND_WITH_IMM", "SEND_WITH_INV", "RDMA_WRITE", "RDMA_WRITE_WITH_IMM"] {
        assert_eq!(row(&ran, opcode), ["30 ok", "10 ok", "20 ok"], "{opcode}");
    }
    assert_eq!(row(&ran, "RDMA_READ"), ["10 ok", "10 ok", "-"]);
    assert_eq!(row(&ran, "ATOMIC_CMP_AND_SWP"), ["8 ok", "8 ok", "-"]);
    assert_eq!(row(&ran, "ATOMIC_FETCH_AND_ADD"), ["8 ok", "8 ok", "-"]);
    assert!(!ran.stdout.contains("not tried") && !ran.stdout.contains("FAILED"), "{ran:#?}");
    let times = row(&ran, "64 bytes, inline");
    assert!(times.len() == 2 && !times.contains(&"-"), "{ran:#?}");
    assert!(ran.stderr.contains("every opcode by EDPM"), "{ran:#?}");
    assert!(!ran.stderr.contains("Error"), "{ran:#?}");
    for case in ["inline, EDPM", "not inline, LDPM", "1 in 64 signalled, stock"] {
        assert!(row(&ran, case)[0].contains(" to "), "{case} has no range: {ran:#?}");
    }
    assert!(!ran.stdout.contains("faster") && !ran.stdout.contains("aborting"), "{ran:#?}");
    let ran = ran.printed("so does every shortcut").printed("no conclusion is drawn");
    let ran = ran.printed("Next:").printed("`sudo qedr-rs enable`");
    ran.printed("two ports, emulated").printed("times are the emulator's").printed("libqedr-rdmav");
    user.assert_no_temporary_file();
}

#[test]
fn it_says_what_it_could_not_try() {
    let ran = User::new().qedr_rs("selftest --emulate --device qedr1 --kernel no-atomics");
    assert_eq!(row(&ran, "SEND"), ["30 ok", "10 ok", "not tried"]);
    assert_eq!(row(&ran, "ATOMIC_CMP_AND_SWP"), ["not tried", "not tried", "-"]);
    assert!(!ran.stdout.contains("inline, EDPM"), "{ran:#?}");
    let ran = ran.succeeded().printed("Could not try EDPM: it does not work in loopback");
    ran.printed("Not tried: edpm.").printed("so does every shortcut");
}

#[test]
fn in_loopback_ldpm_tries_every_shortcut() {
    let user = User::new();
    let report = user.qedr_rs("selftest --emulate --json --device qedr0").succeeded().json();
    assert_eq!(report["conclusion"], "passed");
    for name in ["look-ahead", "added-signals", "windows", "thread-domains"] {
        let counts = &check(&report, name)["ours"]["counts"];
        assert!(counts["ldpm"].as_u64() > Some(64), "{name}: {counts}");
    }
    let quirks = "one-window,rq-doorbell-per-receive,eager-cq-overflow,exact-cq-arming";
    let failing = ["receive-lists", "full-cq", "polled-armed-cq", "windows", "thread-domains"];
    let options =
        format!("--device qedr0 --timeout 2 --quirk {quirks} --check {}", failing.join(","));
    let ran = user.qedr_rs(&format!("selftest --emulate --json {options}")).exited(1);
    assert_eq!(exceptions(&ran), failing.map(avoided_by_stock_s_doorbells));
}

#[test]
fn names_are_taken_as_people_type_them() {
    let user = User::new();
    let spellings = [
        "--check EDPM,Full_CQ --device 'qedr1, qedr0'",
        "--check ' edpm, full-cq,' --device 'QEDR1 qedr0:1' --timeout 9s --gid-index ' 0'",
        "--device qedr1, qedr0 --check edpm full-cq",
    ];
    for options in spellings {
        let report =
            user.qedr_rs(&format!("selftest --emulate --json {options}")).succeeded().json();
        let names = |key: &str| {
            let all = report["links"][0][key].as_array().unwrap().iter();
            Vec::from_iter(all.map(|it| it["name"].as_str().unwrap().to_owned()))
        };
        assert_eq!([names("checks"), names("ends")], [["edpm", "full-cq"], ["qedr1", "qedr0"]]);
        assert_eq!(report["conclusion"], "incomplete");
    }
    user.qedr_rs("selftest --emulate --check edpm,fulcq").refused(2, "full-cq");
    user.qedr_rs("selftest --emulate --check ,").refused(2, "--check needs a name");
    user.qedr_rs("selftest --emulate --timeout 0").refused(2, "whole seconds");
}

#[test]
fn there_is_a_report_when_the_first_send_fails() {
    let summary = |ran: Ran| {
        let report = ran.exited(1).json();
        let link = &report["links"][0];
        assert_eq!(json!([report["passed"], link["checks"]]), json!([false, []]));
        assert_eq!(link["ends"][0]["firmware"], "8.59.1.0");
        assert!(link["first_send"]["ours"]["reason"].is_string(), "{report:#}");
        json!([report["conclusion"], link["first_send"]["stock"]["result"]])
    };
    let ran = User::new().qedr_rs("selftest --emulate --json --lose-packets 1");
    assert_eq!(summary(ran), json!(["no_link", "failed"]));
    let user = shim::user_with("crash-at-qp");
    let ran = user.qedr_rs(&format!("selftest --emulate --json {WRITE_ONLY}"));
    assert_eq!(summary(ran), json!(["worse_than_stock", "passed"]));
}

#[test]
fn two_hosts_pass() {
    let user = User::new();
    let (listener, address) = listen(&user, "");
    let first = user.qedr_rs(&format!("selftest --emulate --connect {address}"));
    for ran in [first, listener.wait_with_output().unwrap().into()] {
        assert_eq!(row(&ran, "RDMA_WRITE"), ["30 ok", "10 ok", "20 ok"]);
        ran.succeeded().printed("two hosts");
    }
}

#[test]
fn a_stray_client_is_named() {
    let user = User::new();
    let (listener, address) = listen(&user, "");
    let mut stray = TcpStream::connect(address).unwrap();
    stray.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    Ran::from(listener.wait_with_output().unwrap()).refused(1, "the other end is not this qedr-rs");
}

#[test]
fn failures_fail_it() {
    let user = User::new();
    let ran = user.qedr_rs("selftest --emulate --lose-packets 1").exited(1);
    assert!(ran.stderr.contains("cannot exchange a plain SEND"), "{ran:#?}");
    ran.printed("on the stock provider either").printed("`qedr-rs selftest --device qedr0`");

    let ran = user.qedr_rs("selftest --emulate --fail-mmap 20 --check ldpm,recovery").exited(1);
    assert_eq!(row(&ran, "SEND"), ["-", "10 ok", "-"]);
    let ran = ran.printed("FAILED: ldpm").printed("cannot create a").printed("Stock fails too");
    ran.printed("FAILED: recovery").printed("No setting avoids it").printed("Result: FAILED");

    user.qedr_rs("selftest --emulate --device mlx5_0").refused(1, "devices: qedr0, qedr1");
    user.qedr_rs("selftest --emulate --gid-index 9").refused(1, "no GID at index 9");
}

#[test]
fn the_json_tells_one_system_from_another() {
    let ran = User::new().qedr_rs("selftest --emulate --json --coalesce-cqes").succeeded();
    assert_eq!(exceptions(&ran), [""; 0]);
    let report = ran.json();
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(json!([report["passed"], report["kernel"]]), json!([true, kernel.trim()]));
    assert!(report["libibverbs"]["release"].is_string(), "{report:#}");
    let link = &report["links"][0];
    assert_eq!(json!([link["kind"], link["emulated"]]), json!(["two_ports", true]));
    for (end, name) in link["ends"].as_array().unwrap().iter().zip(["qedr0", "qedr1"]) {
        let card = json!([end["name"], end["pci_id"], end["firmware"], end["gid"]["kind"]]);
        assert_eq!(card, json!([name, "1077:8070", "8.59.1.0", "link_local"]));
    }
    let checks = link["checks"].as_array().unwrap();
    let first_cell =
        json!({"doorbell": "plain", "opcode": "SEND", "result": "passed", "requests": 30});
    assert_eq!(checks[0]["ours"]["opcodes"][0], first_cell);
    // Without these, the checks would pass on plain doorbells and prove nothing.
    let counts = |name| &check(&report, name)["ours"]["counts"];
    for (name, key) in
        [("look-ahead", "edpm"), ("added-signals", "signals_added"), ("recovery", "edpm")]
    {
        assert!(counts(name)[key].as_u64() > Some(64), "{name}: {}", counts(name));
    }
    assert!(checks.last().unwrap()["stock"]["latencies"][0]["median_us"].is_f64(), "{report:#}");
    let speed = &link["speed"];
    assert_eq!(speed["timings"].as_array().unwrap().len(), 6, "{speed:#}");
    assert_eq!(json!([report["conclusion"], speed["comparisons"]]), json!(["passed", []]));
}

/// Only the checks named may fail, only on our provider, and the setting must avoid it.
fn assert_caught(quirk: &str, checks: &[&str]) {
    let ran =
        User::new().qedr_rs(&format!("selftest --emulate --json --timeout 3 --quirk {quirk}"));
    let expected = checks.iter().copied().map(avoided_by_stock_s_doorbells);
    assert_eq!(exceptions(&ran), Vec::from_iter(expected), "{}", ran.stdout);
    let report = ran.exited(1).json();
    assert_eq!(json!([report["passed"], report["conclusion"]]), json!([false, "shortcuts_failed"]));
}

#[test]
fn one_window_is_caught() {
    assert_caught("one-window", &["windows", "thread-domains"]);
}

#[test]
fn a_doorbell_for_each_receive_is_caught() {
    assert_caught("rq-doorbell-per-receive", &["receive-lists"]);
}

#[test]
fn an_eager_overflow_is_caught_and_explained() {
    assert_caught("eager-cq-overflow", &["full-cq"]);
    let ran = User::new().qedr_rs("selftest --emulate --quirk eager-cq-overflow --check full-cq");
    let ran = ran.exited(1).printed("FAILED: full-cq").printed("a CQ overflowed");
    let ran = ran.printed("The inference: a CQ does not overflow").printed("Stock passes");
    let ran = ran.printed("QEDR_RS_DOORBELLS=stock avoids it").printed("shortcuts are not safe");
    ran.printed("`sudo qedr-rs enable` makes this provider the default, without the shortcuts");
}

#[test]
fn the_settings_are_obeyed_and_reported() {
    let user = User::new();
    let quirks = "--quirk one-window,rq-doorbell-per-receive,eager-cq-overflow";
    let ran =
        user.shell(&format!("QEDR_RS_DOORBELLS=stock \"$QEDR_RS\" selftest --emulate {quirks}"));
    ran.succeeded().printed("setting     QEDR_RS_DOORBELLS=stock").printed("too little was tried");

    let options = "--quirk one-window --check edpm,windows,send-lists";
    let ran = user.shell(&format!("QEDR_RS_DPM=Off \"$QEDR_RS\" selftest --emulate {options}"));
    assert_eq!(row(&ran, "send-lists")[..2], ["ok", "ok"]);
    ran.succeeded().printed("Could not try windows: QEDR_RS_DPM is off");
}

/// Stock leaves its recovery record stale after a burst, so it shows that the check can fail.
#[test]
fn a_fault_of_stock_s_fails_nothing() {
    let options = "--json --timeout 3 --check recovery --drop-doorbells 0.01 --seed 2";
    let ran = User::new().qedr_rs(&format!("selftest --emulate {options}")).succeeded();
    assert_eq!(exceptions(&ran), ["recovery: passed, failed, -"]);
}

#[test]
fn a_check_that_hangs_times_out_and_the_rest_run() {
    let user = shim::user_with("hang-at-srq");
    let options = "--json --timeout 2 --check srq-lists,qp-handles";
    let ran = user.qedr_rs(&format!("selftest --emulate {WRITE_ONLY} {options}")).exited(1);
    assert_eq!(exceptions(&ran), ["srq-lists: failed, passed, QEDR_RS_DOORBELLS=stock"]);
    ran.printed("timed out after 10 s").printed("qp-handles");
    user.assert_no_temporary_file();
}

#[test]
fn two_hosts_stay_in_step_when_a_check_crashes_at_one() {
    let crashing = shim::user_with("crash-at-srq");
    let (listener, address) = listen(&crashing, &format!("--json {WRITE_ONLY} --check srq-lists"));
    let options = format!("--json --check qp-handles --connect {address}");
    let first = User::new().qedr_rs(&format!("selftest --emulate {options}"));
    for ran in [first, listener.wait_with_output().unwrap().into()] {
        assert_eq!(exceptions(&ran), ["srq-lists: failed, passed, QEDR_RS_DOORBELLS=stock"]);
        ran.exited(1).printed("killed by signal 9").printed("qp-handles");
    }
}

#[test]
fn a_low_memlock_limit_is_named() {
    let user = User::new();
    let with = |limit| {
        let options = "--emulate --dpm-windows 16 --check thread-domains,recovery";
        user.shell(&format!("ulimit -l {limit}; \"$QEDR_RS\" selftest {options}"))
    };
    assert!(with(64).stderr.contains("`ulimit -l` is 64, and some checks need 2048"));
    assert!(!with(2048).succeeded().stderr.contains("ulimit"));
}

#[test]
fn a_signal_ends_it_at_both_hosts_and_leaves_nothing() {
    let (user, other) = (shim::user_with("hang-at-srq"), User::new());
    let (listener, address) = listen(&other, "");
    let options = format!("{WRITE_ONLY} --timeout 100 --check srq-lists --connect {address}");
    let ran = user.shell(&format!(
        "\"$QEDR_RS\" selftest --emulate {options} 2> log &
         until grep -qs SRQ log; do sleep 0.05; done; kill $!; wait $!"
    ));
    ran.exited(128 + 15);
    user.assert_no_temporary_file();
    let ran = Ran::from(listener.wait_with_output().unwrap()).exited(1);
    assert!(ran.stderr.contains("the other end has gone"), "{ran:#?}");
    other.assert_no_temporary_file();
}

#[test]
fn a_nic_that_does_not_flush_its_own_peer_is_caught() {
    let options =
        "--json --timeout 2 --quirk no-self-flush --check early-error,early-flush,qp-reuse";
    let ran = User::new().qedr_rs(&format!("selftest --emulate {options}")).exited(1);
    assert_eq!(exceptions(&ran), ["early-flush: failed, passed, -"]);
    ran.printed("a QP in ERR raised no event").printed("no_worse_than_stock");
}

#[test]
fn it_says_which_kernel_it_found() {
    let (user, checks) = (User::new(), "--check qp-numbers,qp-reuse,early-flush");
    let ran = user.qedr_rs(&format!("selftest --emulate {checks}")).succeeded();
    ran.printed("kernel      frees a QP's number at RESET");
    let ran =
        user.qedr_rs(&format!("selftest --emulate --json --kernel keeps-qp-numbers {checks}"));
    assert_eq!(exceptions(&ran), [""; 0]);
    assert_eq!(ran.json()["links"][0]["qp_numbers"], "kept");
}

#[test]
fn an_arming_that_needs_the_exact_count_is_caught() {
    assert_caught("exact-cq-arming", &["polled-armed-cq"]);
}
