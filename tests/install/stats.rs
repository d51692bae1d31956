//! `qedr-rs stats`, and the counts of a process that is killed.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use qedr_tests::workspace_root;
use serde_json::{Value, json};

use crate::user::{User, run};

/// Starts both ends of a long ping-pong, runs `meanwhile` once it is under way, and kills them.
fn kill_a_ping_pong(user: &User, meanwhile: &str) -> Value {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let script = format!(
        r#"end="ibv_rc_pingpong -g 0 -s 64 -n 10000000 -e -p {port}"
        $end -d qedr0 & server=$!
        until grep -qs ":{port:04X} 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; do
            kill -0 $server; sleep 0.05
        done
        $end -d qedr1 127.0.0.1 & client=$!
        trap 'kill -KILL $server $client; wait' EXIT
        stats() {{ "$QEDR_RS" stats "$@" "$QEDR_RS_STATS_DIR"; }}
        under_way="^qedr_rs_edpm_total.pid=.($server|$client)[^0-9].* [0-9]{{3,}}\$"
        until [ "$(stats --prometheus | grep -cE "$under_way")" = 2 ]; do
            kill -0 $server $client; sleep 0.05
        done
        {meanwhile}"#
    );
    fs::write(user.path("script"), script).unwrap();
    user.qedr_rs("run --emulate --nics 2 --stats stats.json sh -e script").succeeded();
    let stats = json_in(user, "stats.json");
    assert!(stats["provider"].as_str().unwrap().ends_with("/libqedr_rs.so"), "{stats}");
    stats
}

fn json_in(user: &User, name: &str) -> Value {
    serde_json::from_slice(&fs::read(user.path(name)).unwrap()).unwrap()
}

fn processes(json: &Value) -> &[Value] {
    json["processes"].as_array().unwrap()
}

fn edpm(of: &Value) -> u64 {
    of["edpm"].as_u64().unwrap()
}

#[test]
fn a_killed_ping_pong_shows_its_edpm_count_before_and_after() {
    let mut user = User::new();
    user.shell("mkdir 'my counts'").succeeded();
    user.environment.push(("QEDR_RS_STATS_DIR", "my counts".into()));
    let nic = kill_a_ping_pong(
        &user,
        r#"stats --json --remove-ended > before
        stats --watch --interval 0.05 | grep -m1 ' live .*[1-9][0-9.]*%' > rates
        stats --watch --interval 0.05 --json | head -1 > recent"#,
    );
    let before = json_in(&user, "before");
    let after = user.qedr_rs("stats --json 'my counts'").succeeded().json();
    assert_eq!((processes(&before).len(), processes(&after).len()), (2, 2));
    for (before, after) in processes(&before).iter().zip(processes(&after)) {
        let state = |of: &Value| json!([of["program"], of["live"], of["devices"][0]["qps"]]);
        assert_eq!(state(before), json!(["ibv_rc_pingpong", true, 1]));
        assert_eq!(state(after), json!(["ibv_rc_pingpong", false, 0]));
        assert!((100..=edpm(after)).contains(&edpm(before)), "{before} {after}");
    }
    // Each end may have died between a burst and its count.
    let counted: u64 = processes(&after).iter().map(edpm).sum();
    assert!(counted.abs_diff(edpm(&nic)) <= 2, "{counted} {nic}");
    for process in processes(&json_in(&user, "recent")) {
        assert!(edpm(&process["recent"]) + 100 <= edpm(process), "{process}");
        assert!(process["recent"]["seconds"].as_f64().unwrap() >= 0.05);
    }

    user.qedr_rs("stats --remove-ended 'my counts'").succeeded().printed(" ended ");
    assert_eq!(fs::read_dir(user.path("my counts")).unwrap().count(), 0);
}

#[test]
fn run_keeps_the_counts_of_killed_processes_once_and_of_no_other_run() {
    let mut user = User::new();
    user.shell("mkdir counts").succeeded();
    let lines = |user: &User| {
        let text = fs::read_to_string(user.path("lines")).unwrap();
        fs::remove_file(user.path("lines")).unwrap();
        Vec::from_iter(text.lines().map(|line| edpm(&serde_json::from_str(line).unwrap())))
    };
    user.environment.push(("QEDR_RS_STATS", "lines".into()));
    for directory in ["", "counts", "counts"] {
        user.environment.push(("QEDR_RS_STATS_DIR", directory.into()));
        let nic = kill_a_ping_pong(&user, "ibv_devinfo");
        let lines = lines(&user);
        assert!(
            lines.len() == 3 && lines.iter().sum::<u64>().abs_diff(edpm(&nic)) <= 2,
            "{lines:?}"
        );
    }
    user.assert_no_temporary_file();
}

/// A file of version 1, as docs/monitoring.md lays it out.
fn version_1(program: &[u8]) -> Vec<u8> {
    let record = |words: &[u64], name: &[u8]| {
        let mut bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes.resize(128, 0);
        bytes[64..][..name.len()].copy_from_slice(name);
        bytes
    };
    let records = [
        record(
            &[u64::from_le_bytes(*b"qedr-rs\0"), 1, 4711, 1_700_000_000_123_456_789, 1024],
            program,
        ),
        record(&[1], b"qedr0"),
        record(&[1 | 1 << 32], b"qedr1"),
        record(&[2 | 1 << 8, 700, 100, 60, 7, 10, 100, 4, 3, 2, 1], b""),
        record(&[2 | 1 << 32, 50, 0, 30, 0, 30], b""),
        record(&[3, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 1, 0, 2], b""),
        record(&[], b""),
        record(&[], b""),
    ];
    records.concat()
}

fn user_with(files: &[(&str, Vec<u8>)]) -> User {
    let user = User::new();
    user.shell("mkdir counts").succeeded();
    for (name, bytes) in files {
        fs::write(user.path("counts").join(name), bytes).unwrap();
    }
    user
}

#[test]
fn a_file_of_version_1_is_shown_in_each_form() {
    let user = user_with(&[("a", version_1(b"nvmf_tgt"))]);
    assert_eq!(
        user.qedr_rs("stats counts").succeeded().stdout,
        " PID  PROGRAM   STATE  DEVICE       QPS  CQS  SENDS   EDPM   LDPM  PLAIN  WHY PLAIN  ERRORS\n\
         4711  nvmf_tgt  ended  qedr0,qedr1    0    0   1000  75.0%  10.0%  15.0%  list       \
         12 wr_flush_err, 2 general_err, 1 retry_exc_err\n"
    );
    let json = user.qedr_rs("stats --json counts").succeeded().json();
    let process = &processes(&json)[0];
    let keys = ["pid", "started", "edpm", "ldpm", "sq_doorbells", "signals_added"];
    assert_eq!(keys.map(|key| process[key].clone()), [4711, 1_700_000_000, 750, 100, 90, 7]);
    let plain = json!({"busy": 40, "list": 100, "too_long": 4, "loopback": 3, "no_window": 2, "unsupported": 1});
    assert_eq!(process["plain"], plain);
    let labels = r#"pid="4711",program="nvmf_tgt",file="a",device="qedr0""#;
    user.qedr_rs("stats --prometheus counts")
        .printed(&format!("\nqedr_rs_edpm_total{{{labels}}} 700\n"))
        .printed(&format!("\nqedr_rs_errors_total{{{labels},status=\"wr_flush_err\"}} 12\n"));
    let watch = user.shell(r#""$QEDR_RS" stats --watch --interval 0.01 counts | head -2"#);
    watch.printed("SENDS/s").printed("    0     -     -      -  -          -\n");
}

#[test]
fn promtool_accepts_the_metrics_whatever_the_names() {
    let awkward = b"a \"b\" \\c\nd\x1b[2J\xff";
    let user = user_with(&[("a\"\n", version_1(awkward)), ("b", version_1(awkward))]);
    for option in ["--sum", ""] {
        user.qedr_rs(&format!("stats --prometheus {option} counts > metrics")).succeeded();
        let mut promtool = Command::new(workspace_root().join("target/promtool/promtool"));
        promtool.args(["check", "metrics"]).stdin(File::open(user.path("metrics")).unwrap());
        assert!(Path::new(promtool.get_program()).exists(), "run `cargo xtask promtool`");
        run(&mut promtool).succeeded();
    }

    let metrics = fs::read_to_string(user.path("metrics")).unwrap();
    let mut series: Vec<_> = metrics.lines().filter_map(|line| line.split_once("} ")).collect();
    series.sort_unstable();
    assert!(series.len() > 100 && series.windows(2).all(|two| two[0].0 != two[1].0));
    let table = user.qedr_rs("stats counts").stdout;
    assert!(table.lines().count() == 3 && !table.contains('\x1b'), "{table}");
}

#[test]
fn a_damaged_or_foreign_file_gets_one_line_and_is_never_removed() {
    let good = version_1(b"good");
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let bad = [
        ("empty", vec![], "not a file of counts"),
        ("text", b"hello\n".repeat(100), "not a file of counts"),
        ("newer", with(8, 2), "version 2"),
        ("header only", good[..128].into(), "cut short"),
        ("half", good[..512].into(), "cut short"),
        ("huge length", with(39, 0x7f), "damaged"),
        ("unknown kind", with(384, 9), "damaged"),
        ("unknown device", with(388, 5), "damaged"),
    ];
    let user = user_with(&bad.clone().map(|(name, bytes, _)| (name, bytes)));
    fs::write(user.path("counts/good"), &good).unwrap();
    user.shell("cd counts; mkfifo fifo; mkdir directory; ln -s good link").succeeded();
    let odd = ["fifo", "directory", "link"].map(|name| (name, "not a file of counts"));

    let watch = user.shell(r#""$QEDR_RS" stats --watch --interval 0.01 counts | head -9"#);
    assert_eq!(watch.stderr.lines().count(), bad.len() + odd.len(), "{watch:#?}");
    for option in ["", "--sum"] {
        let metrics = user.qedr_rs(&format!("stats --prometheus {option} counts")).succeeded();
        metrics.printed("\nqedr_rs_skipped_files 11\n");
    }
    let ran = user.qedr_rs("stats --remove-ended counts").succeeded().printed(" good ");
    assert_eq!((ran.stdout.lines().count(), ran.stderr.lines().count()), (2, 11), "{ran:#?}");
    for (name, why) in bad.map(|(name, _, why)| (name, why)).into_iter().chain(odd) {
        let is_its = |line: &str| line.contains(&format!("/{name}\"")) && line.contains(why);
        assert!(ran.stderr.lines().any(is_its), "{name}: {ran:#?}");
    }
    assert_eq!(fs::read_dir(user.path("counts")).unwrap().count(), 11);
    user.qedr_rs("stats nowhere").refused(1, "cannot read \"nowhere\"");
    user.qedr_rs("stats --watch --interval 0 counts").refused(2, "not from 0.01");
}

#[test]
fn small_sends_that_are_not_inline_are_shown_in_each_form() {
    let mut file = version_1(b"tgtd");
    file[3 * 128 + 11 * 8] = 200;
    let user = user_with(&[("new", file), ("old", version_1(b"nvmf_tgt"))]);
    let table = user.qedr_rs("stats counts").succeeded();
    table.printed("WHY PLAIN  SMALL NOT INLINE  ERRORS").printed(" 200  12 wr_flush_err");
    let json = user.qedr_rs("stats --json counts").json();
    assert_eq!(Vec::from_iter(processes(&json).iter().map(|it| &it["small_not_inline"])), [200, 0]);
    user.qedr_rs("stats --prometheus --sum counts")
        .printed("\nqedr_rs_small_not_inline_total{program=\"tgtd\",device=\"qedr0\"} 200\n");
}

#[test]
fn sums_keep_their_series_and_never_fall_when_files_are_removed() {
    let user = user_with(&[("a", version_1(b"tgtd")), ("b", version_1(b"tgtd"))]);
    let export = |options: &str, edpm: u64| {
        let ran = user.qedr_rs(&format!("stats --prometheus --sum {options} counts")).succeeded();
        let ran = ran.printed(&format!("edpm_total{{program=\"tgtd\",device=\"qedr0\"}} {edpm}\n"));
        let metrics = ran.printed("\nqedr_rs_skipped_files 0\n").stdout;
        Vec::from_iter(metrics.lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()))
    };
    let restart = |name| fs::write(user.path("counts").join(name), version_1(b"tgtd")).unwrap();
    let series = export("--remove-ended", 1400);
    assert_eq!(user.shell("ls counts").stdout, "ended.sums\n");
    assert_eq!(export("", 1400), series);

    // As if the command had been killed before it could remove this one.
    restart("b");
    restart("c");
    assert_eq!(export("--remove-ended", 2100), series);
    // A removal by hand keeps the sums too.
    restart("d");
    assert_eq!(user.qedr_rs("stats --remove-ended counts").succeeded().stderr, "");
    assert_eq!(export("--remove-ended", 2800), series);

    user.shell("echo > counts/ended.sums").succeeded();
    let ran = user.qedr_rs("stats --prometheus --sum counts").printed("qedr_rs_skipped_files 1");
    assert!(ran.stderr.contains("ended.sums\": it is damaged"), "{ran:#?}");
}

#[test]
fn sums_of_version_1_still_open() {
    let sums = r#"{"version":1,"files":[],"programs":[{"name":"tgtd","devices":[
        {"name":"qedr0","qps":0,"cqs":0,"edpm":7,"errors":{"wr_flush_err":3}}]}]}"#;
    user_with(&[("ended.sums", sums.into())])
        .qedr_rs("stats --prometheus --sum counts")
        .printed("edpm_total{program=\"tgtd\",device=\"qedr0\"} 7\n")
        .printed("status=\"wr_flush_err\"} 3\n");
}
