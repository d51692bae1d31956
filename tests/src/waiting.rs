//! Waiting for what another thread or the NIC must do.

use std::thread;
use std::time::{Duration, Instant};

/// How long to wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        thread::sleep(Duration::from_micros(1));
    }
}
