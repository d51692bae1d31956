//! The instructions that the release build spends on a message of each loop, so that a change in
//! code generation shows. `cargo xtask bench loops --instructions` prints them by verb.

use std::sync::mpsc;
use std::thread;

use qedr_tests::loops::{self, Counts};

use crate::support::*;

/// Each is about a tenth over the count, which varies a little with the compiler and the CPU.
const LIMITS: [(&str, f64); loops::MAIN] = [
    ("rpc-signalled", 600.0),
    ("rpc-unsignalled", 600.0),
    ("rpc-two-cqs", 690.0),
    ("server", 600.0),
    ("writes-unsignalled", 375.0),
    ("writes-signalled", 385.0),
    ("reads", 400.0),
    ("stream", 240.0),
];

#[test]
fn the_main_loops_keep_within_their_instructions() {
    // The number of windows would depend on the machine.
    uncounted(inert()).flags(["--dpm-windows", "4"]).test(|| {
        // A second thread, so that the locks are those of a threaded program.
        let (_until_the_end, ended) = mpsc::channel::<()>();
        thread::spawn(move || ended.recv());
        let context = Context::open_index(0).unwrap();
        let complaint = |(name, limit): (&str, f64)| {
            let shape = loops::ALL.into_iter().find(|shape| shape.name == name).unwrap();
            let count = Counts::of(&context, shape).unwrap().instructions();
            // A limit that is far too high guards nothing.
            let is_near = (0.7 * limit..=limit).contains(&count);
            (!is_near).then(|| format!("{name} takes {count:.0}, and its limit is {limit}"))
        };
        let complaints = Vec::from_iter(LIMITS.into_iter().filter_map(complaint));
        assert!(complaints.is_empty(), "{complaints:#?}");
    });
}
