//! Adds up what the measured parts of a case cost.

use std::time::Instant;

pub struct Meter {
    /// Counts doorbell stores instead of nanoseconds.
    counts_stores: bool,
    total: f64,
    requests: usize,
}

impl Meter {
    pub fn new(counts_stores: bool) -> Self {
        Self { counts_stores, total: 0.0, requests: 0 }
    }

    /// Measures `work`, which handles `requests` requests.
    #[inline(always)]
    pub fn measure(&mut self, requests: usize, work: impl FnOnce()) {
        let stores = || qedr_emu_api::counters().expect("the emulator").doorbell_stores;
        let before = self.counts_stores.then(stores);
        let (idle, start) = (Instant::now(), Instant::now());
        work();
        let end = Instant::now();
        self.requests += requests;
        self.total += match before {
            Some(before) => (stores() - before) as f64,
            // Less the time that reading the clock takes.
            None => ((end - start).as_secs_f64() - (start - idle).as_secs_f64()) * 1e9,
        };
    }

    pub fn per_request(&self) -> f64 {
        self.total / self.requests as f64
    }
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
