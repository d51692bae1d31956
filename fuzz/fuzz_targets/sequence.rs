//! Sequences of posts, batches, CQEs, polls of both kinds, arming and control verbs.
#![no_main]

use qedr_rig::device::Settings;
use qedr_rig::step::Step;
use qedr_rig::world::World;

libfuzzer_sys::fuzz_target!(|input: (Settings, Vec<Step>)| {
    let mut world = World::new(input.0);
    for step in &input.1 {
        world.step(step);
    }
    world.finish();
});
