//! The instructions that the release build spends on a message of each loop, so that a change in
//! code generation shows. `cargo xtask bench loops --instructions` prints them by verb.

use std::sync::mpsc;
use std::thread;

use qedr_tests::loops::{Counts, Loop};

use crate::support::*;

/// With the shortcuts, and with stock's doorbells. Each is about a tenth over the count, which
/// varies a little with the compiler and the CPU.
const LIMITS: &[(&str, [u32; 2])] = &[
    ("rpc-signalled", [625, 800]),
    ("rpc-unsignalled", [625, 605]),
    ("rpc-two-cqs", [735, 630]),
    ("rpc-seldom-polled", [705, 610]),
    ("server", [625, 615]),
    ("writes-unsignalled", [430, 235]),
    ("writes-signalled", [445, 335]),
    ("writes-immediate", [460, 250]),
    ("reads", [450, 600]),
    ("stream", [275, 225]),
    ("ucx-short", [810, 720]),
    ("ucx-bcopy", [685, 580]),
    ("ceph", [590, 720]),
    ("valkey-gloo", [750, 840]),
    ("spdk-initiator", [620, 790]),
    ("spdk-target", [875, 1040]),
    ("inline-1", [615, 625]),
    ("inline-256", [915, 1085]),
    ("inline-3-sges", [1240, 885]),
    ("inline-4-sges", [660, 450]),
    ("invalidate", [955, 920]),
    ("gather-reads", [455, 555]),
    ("fetch-add", [470, 620]),
    ("compare-swap", [980, 1130]),
    ("list-8", [1520, 1700]),
    ("wake-up-64", [395, 490]),
    ("wake-up-1024", [395, 490]),
    ("wake-up-16384", [395, 490]),
    ("wake-up-crowd", [1405, 1485]),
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
