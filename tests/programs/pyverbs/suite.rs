//! Running rdma-core's test suite, and reading its verdicts.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use qedr_tests::compile::output_of;
use tempfile::TempDir;

/// Where `python3-pyverbs` puts the suite, and the interpreter that it was built for.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const PYTHON: &str = "/usr/bin/python3";
const VENDORS: [&str; 3] = ["test_mlx5", "test_efa", "test_cuda"];
/// Runs the suite's script with a seed for each test. Some draw flags that decide whether they skip.
const SEEDED: &str = "\
import os, random, runpy, sys, unittest
run = unittest.TestCase.run
unittest.TestCase.run = lambda test, result: random.seed(test.id()) or run(test, result)
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name='__main__')";

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    Skipped(String),
    Failed,
    Crashed,
}

pub type Verdicts = BTreeMap<String, Verdict>;

pub struct Suite {
    /// Those that are not for one vendor.
    pub tests: Vec<String>,
    script: String,
    _scratch: TempDir,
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

impl Suite {
    pub fn unpack() -> Self {
        let scratch = TempDir::new().unwrap();
        output_of(
            Command::new("cp").args(["--recursive", "--dereference", SUITE]).arg(scratch.path()),
        );
        output_of(Command::new("gunzip").arg("--recursive").arg(scratch.path()));
        let script = scratch
            .path()
            .join("tests/run_tests.py")
            .to_str()
            .expect("the path is text")
            .to_owned();
        let list = output_of(Command::new(PYTHON).args([&script, "--list-tests"]));
        let is_generic = |name: &&str| !VENDORS.iter().any(|vendor| name.contains(vendor));
        Self {
            tests: list.lines().filter(is_generic).map(String::from).collect(),
            script,
            _scratch: scratch,
        }
    }

    /// `run` runs a command line and gives its standard error. After a crash, it is called again
    /// for the tests that are left.
    pub fn run(&self, run: impl Fn(&[&str]) -> String) -> Verdicts {
        let mut verdicts = Verdicts::new();
        while verdicts.len() < self.tests.len() {
            let left = &self.tests[verdicts.len()..];
            let command = [PYTHON, "-c", SEEDED, &self.script, "-v"]
                .into_iter()
                .chain(left.iter().map(String::as_str));
            let stderr = run(&command.collect::<Vec<_>>());
            let reports: Vec<_> = stderr.split(" (tests.").skip(1).collect();
            assert!(!reports.is_empty(), "no test started\n{stderr}");
            verdicts.extend(left.iter().cloned().zip(reports.into_iter().map(parse_verdict)));
        }
        verdicts
    }

    /// Writes two runs side by side in `target/tmp/NAME`, and gives that path.
    pub fn report(&self, name: &str, runs: [(&str, &Verdicts); 2]) -> String {
        let [(first_name, first), (second_name, second)] = runs;
        let mut table = format!("test\t{first_name}\t{second_name}\n");
        for test in &self.tests {
            writeln!(table, "{test}\t{:?}\t{:?}", first[test], second[test]).unwrap();
        }
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::write(&path, table).unwrap();
        path.display().to_string()
    }
}
