//! Sequences of posts, CQEs, polls, resets and destroys.
#![no_main]

use qedr_rig::device::Settings;
use qedr_rig::world::{Step, World};

libfuzzer_sys::fuzz_target!(|input: (Settings, Vec<Step>)| {
    let mut world = World::new(input.0);
    for step in &input.1 {
        world.step(step);
    }
    world.finish();
});
