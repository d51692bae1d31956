//! What any provider must spend: the doorbell stores and their fences, with nothing else.

use std::arch::x86_64::_mm_sfence;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::meter::{Meter, median};

const REPEATS: usize = 1000;

fn time(mut work: impl FnMut()) -> f64 {
    let sample = |_| {
        let mut meter = Meter::new(false);
        meter.measure(REPEATS, || (0..REPEATS).for_each(|_| work()));
        meter.per_request()
    };
    median((0..101).map(sample).collect())
}

fn doorbell<const WORDS: usize>() -> f64 {
    #[repr(align(64))]
    struct Window<const WORDS: usize>([u64; WORDS]);
    let mut window = Window([0; WORDS]);
    // SAFETY: the stores are to a local array, and SSE is part of the architecture.
    time(|| unsafe {
        for line in window.0.chunks_mut(8) {
            _mm_sfence();
            line.iter_mut().for_each(|word| (&raw mut *word).write_volatile(1));
        }
        _mm_sfence();
    })
}

pub fn all() -> [(&'static str, f64); 6] {
    let lock = AtomicBool::new(false);
    let lock_and_unlock = || {
        black_box(&lock).swap(true, Ordering::Acquire);
        lock.store(false, Ordering::Release);
    };
    [
        ("Plain doorbell", doorbell::<1>()),
        ("EDPM send, 8 B", doorbell::<2>()),
        ("EDPM write, 64 B", doorbell::<11>()),
        ("EDPM send, 256 B", doorbell::<33>()),
        ("LDPM write", doorbell::<7>()),
        ("One uncontended lock", time(lock_and_unlock)),
    ]
}
