//! `doctor` on the real driver, which leaks the numbers of the QPs that libfabric tries on stock.

use std::process::Command;

use qedr_tests::{Provider, release_directory};
use serde_json::Value;

use crate::guest::{self, Guest};

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn its_probes_leak_no_qp_number_where_stock_is_the_default() {
    if !guest::is_inside() {
        let command = release_directory().join("qedr-rs");
        return drop(Guest::new(Provider::Stock, "").repeat_test(command.to_str().unwrap()));
    }
    let doctor = |options: &[&str]| -> Value {
        let output = Command::new(guest::argument()).arg("doctor").args(options).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"))
    };
    let first = doctor(&["--json"]);
    let libfabric = first["middleware"].as_array().unwrap().last().unwrap();
    assert_eq!(libfabric["uses_rdma"], true, "{first:#}");
    let second = doctor(&["--json", "--no-middleware"]);
    assert!(!second["problems"].to_string().contains("leaked_qp_numbers"), "{second:#}");
}
