//! rdma-core's own test suite, on both providers.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use qedr_tests::Emulated;
use tempfile::TempDir;

use crate::compile::output_of;

/// Where `python3-pyverbs` puts the suite, and the interpreter that it was built for.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const PYTHON: &str = "/usr/bin/python3";
const VENDORS: [&str; 3] = ["test_mlx5", "test_efa", "test_cuda"];

#[derive(Clone, Debug, PartialEq)]
enum Verdict {
    Passed,
    Skipped(String),
    Failed,
    Crashed,
}

type Verdicts = BTreeMap<String, Verdict>;

/// Gives the script that runs the suite.
fn unpack(scratch: &Path) -> String {
    output_of(Command::new("cp").args(["--recursive", "--dereference", SUITE]).arg(scratch));
    output_of(Command::new("gunzip").arg("--recursive").arg(scratch));
    scratch.join("tests/run_tests.py").to_str().expect("the path is text").into()
}

fn list_tests(script: &str) -> Vec<String> {
    let list = output_of(Command::new(PYTHON).args([script, "--list-tests"]));
    let is_generic = |name: &&str| !VENDORS.iter().any(|vendor| name.contains(vendor));
    list.lines().filter(is_generic).map(String::from).collect()
}

/// Reads what `unittest -v` prints for one test, which may follow the test's own output.
fn parse_verdict(text: &str) -> Verdict {
    let verdict = |line: &str| match line.rsplit(" ... ").next()? {
        "ok" => Some(Verdict::Passed),
        "FAIL" | "ERROR" => Some(Verdict::Failed),
        other => Some(Verdict::Skipped(other.strip_prefix("skipped ")?.into())),
    };
    text.lines().find_map(verdict).unwrap_or(Verdict::Crashed)
}

/// After a crash, goes on with the next test.
fn run(emulated: &Emulated, script: &str, tests: &[String]) -> Verdicts {
    let mut verdicts = Verdicts::new();
    while verdicts.len() < tests.len() {
        let left = &tests[verdicts.len()..];
        let command = [PYTHON, script, "-v"].into_iter().chain(left.iter().map(String::as_str));
        let outcome = emulated.run(command).ended_cleanly();
        let reports: Vec<_> = outcome.stderr.split(" (tests.").skip(1).collect();
        assert!(!reports.is_empty(), "no test started\n{outcome}");
        verdicts.extend(left.iter().cloned().zip(reports.into_iter().map(parse_verdict)));
    }
    verdicts
}

#[test]
fn ours_passes_all_that_stock_passes_and_more() {
    let scratch = TempDir::new().unwrap();
    let script = unpack(scratch.path());
    let tests = list_tests(&script);
    let [ours, stock] = [Emulated::ours(), Emulated::stock()].map(|on| run(&on, &script, &tests));

    let mut table = String::from("test\tours\tstock\n");
    for name in &tests {
        writeln!(table, "{name}\t{:?}\t{:?}", ours[name], stock[name]).unwrap();
    }
    let report = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pyverbs.tsv");
    fs::write(&report, table).unwrap();

    let lost: Vec<_> = tests
        .iter()
        .filter(|name| stock[*name] == Verdict::Passed && ours[*name] != Verdict::Passed)
        .collect();
    assert!(lost.is_empty(), "{lost:#?}\nsee {}", report.display());

    // The NIC has neither memory windows nor atomic writes.
    let is_extended = |name: &&String| {
        (name.contains(".test_qp_ex_") || name.ends_with("_traffic_cq_ex"))
            && name.contains("rc_")
            && !["bind_mw", "atomic_write"].iter().any(|feature| name.ends_with(feature))
    };
    let extended: Vec<_> = tests.iter().filter(is_extended).collect();
    assert!(extended.len() >= 13, "{extended:#?}");
    for name in extended {
        assert_eq!(ours[name], Verdict::Passed, "{name}");
    }
    assert!(!ours.values().any(|verdict| matches!(verdict, Verdict::Failed | Verdict::Crashed)));
}
