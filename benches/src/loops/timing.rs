//! Times a loop's verbs, round by round, because the NIC must act in between.

use std::arch::x86_64::{_mm_lfence, _mm_mfence, _rdtsc};
use std::time::Instant;

use qedr_tests::loops::{Probe, Program};

use crate::meter::median;

/// Their median leaves out those that were preempted.
const BATCHES: usize = 15;
const MESSAGES_IN_A_BATCH: u64 = 256;
/// Flushing a deep ring takes so long that a longer batch would often be preempted.
const FLUSHES_IN_A_BATCH: u64 = 4;

/// The time-stamp counter, read after all earlier instructions and before any later one.
#[inline(always)]
fn ticks() -> i64 {
    // SAFETY: these instructions are part of the architecture, and touch no memory.
    unsafe {
        _mm_lfence();
        let ticks = _rdtsc();
        _mm_lfence();
        ticks as i64
    }
}

/// Adds up ticks, less those that reading the counter takes.
struct Stopwatch(i64);

impl Probe for Stopwatch {
    #[inline(always)]
    fn round(&mut self, verbs: impl FnOnce(&mut Self)) {
        // Else the provider's first fence would wait for the NIC's stores and flushes.
        // SAFETY: a fence changes no memory.
        unsafe { _mm_mfence() };
        let (idle, start) = (ticks(), ticks());
        verbs(self);
        self.0 += (ticks() - start) - (start - idle);
    }
}

/// For one message, or one wake-up.
pub fn nanoseconds(program: &mut Program) -> f64 {
    let (start, first_tick) = (Instant::now(), ticks());
    let rounds = match program.flushes_its_ring() {
        true => FLUSHES_IN_A_BATCH,
        false => MESSAGES_IN_A_BATCH / program.shape.messages_in_a_round,
    };
    let batch = |_| {
        let mut stopwatch = Stopwatch(0);
        program.run(rounds, &mut stopwatch);
        stopwatch.0 as f64 / program.shape.units_in(rounds)
    };
    let cost = median((0..BATCHES).map(batch).collect());
    cost * start.elapsed().as_nanos() as f64 / (ticks() - first_tick) as f64
}
