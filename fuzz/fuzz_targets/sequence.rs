//! Sequences of posts, batches, CQEs, polls of both kinds, arming and control verbs.
//! Then the same for a CQ that grows.
#![no_main]

use arbitrary::{Arbitrary, Unstructured};
use qedr_rig::device::Settings;
use qedr_rig::growth::{GrowingCq, GrowthStep};
use qedr_rig::step::Step;
use qedr_rig::world::World;

fn parse<'a, T: Arbitrary<'a>>(bytes: &'a [u8]) -> Option<(Settings, Vec<T>)> {
    Arbitrary::arbitrary_take_rest(Unstructured::new(bytes)).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((settings, steps)) = parse::<Step>(bytes) {
        let mut world = World::new(settings);
        steps.iter().for_each(|step| _ = world.step(step));
        world.finish();
    }
    if let Some((settings, steps)) = parse::<GrowthStep>(bytes) {
        let mut cq = GrowingCq::new(settings);
        steps.into_iter().for_each(|step| cq.step(step));
        cq.finish();
    }
});
