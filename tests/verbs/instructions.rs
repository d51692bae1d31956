//! The instructions that the release build spends on a message of each loop, so that a change in
//! code generation shows. `cargo xtask bench loops --instructions` prints them by verb.

use std::sync::mpsc;
use std::thread;

use qedr_tests::loops::{Counts, Loop};

use crate::support::*;

/// With the shortcuts, and with stock's doorbells. Each is about a tenth over the count, which
/// varies a little with the compiler and the CPU.
const LIMITS: &[(&str, [u32; 2])] = &[
    ("rpc-signalled", [595, 1585]),
    ("rpc-unsignalled", [595, 1065]),
    ("rpc-two-cqs", [685, 1090]),
    ("rpc-seldom-polled", [635, 1070]),
    ("server", [595, 1085]),
    ("writes-unsignalled", [375, 260]),
    ("writes-signalled", [385, 500]),
    ("writes-immediate", [400, 270]),
    ("reads", [400, 1095]),
    ("stream", [240, 240]),
    ("ucx-short", [1045, 1340]),
    ("ucx-bcopy", [620, 1005]),
    ("ceph", [735, 1315]),
    ("valkey-gloo", [1640, 2110]),
    ("spdk-initiator", [565, 1460]),
    ("spdk-target", [950, 1740]),
    ("inline-1", [600, 1130]),
    ("inline-256", [855, 1745]),
    ("inline-3-sges", [1340, 1415]),
    ("inline-4-sges", [905, 670]),
    ("invalidate", [1845, 2310]),
    ("gather-reads", [590, 1120]),
    ("fetch-add", [645, 1220]),
    ("compare-swap", [980, 1565]),
    ("list-8", [1395, 2205]),
    ("wake-up-64", [1040, 1530]),
    ("wake-up-1024", [1250, 1715]),
    ("wake-up-16384", [1365, 1915]),
    ("wake-up-crowd", [1815, 4405]),
];

#[test]
fn the_loops_keep_within_their_instructions_with_the_shortcuts() {
    keep_within("fast", |[limit, _]| limit);
}

#[test]
fn the_loops_keep_within_their_instructions_with_stocks_doorbells() {
    keep_within("stock", |[_, limit]| limit);
}

fn keep_within(doorbells: &str, choose: fn([u32; 2]) -> u32) {
    // The number of windows would depend on the machine.
    let emulated = uncounted(inert()).flags(["--dpm-windows", "4"]);
    emulated.env("QEDR_RS_DOORBELLS", doorbells).test(|| {
        // A second thread, so that the locks are those of a threaded program.
        let (_until_the_end, ended) = mpsc::channel::<()>();
        thread::spawn(move || ended.recv());
        let context = Context::open_index(0).unwrap();
        let complaint = |shape @ Loop { name, .. }| {
            let limits = LIMITS.iter().find(|(limited, _)| *limited == name);
            let limit = limits.map_or(0.0, |(_, limits)| f64::from(choose(*limits)));
            let count = Counts::of(&context, shape).unwrap().instructions();
            // A limit that is far too high guards nothing.
            let is_near = (0.7 * limit..=limit).contains(&count);
            (!is_near).then(|| format!("{name} takes {count:.0}, and its limit is {limit}"))
        };
        let complaints = Vec::from_iter(Loop::all().filter_map(complaint));
        assert!(complaints.is_empty(), "{complaints:#?}");
    });
}
