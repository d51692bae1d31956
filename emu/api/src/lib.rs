//! What tests, benchmarks and `qedr-rs run` share with the emulator.
//!
//! The functions work in a process started by `qedr-rs run --emulate`. They name an object by its
//! context's `cmd_fd` and its `handle`, both public fields of the libibverbs structs.

mod call;
pub mod config;
mod record;
#[cfg(feature = "clap")]
pub mod spelling;
mod stats;
pub mod sysfs;

pub use call::*;
pub use record::{Record, RecordKind};
pub use stats::{Count, Counters, Fault, Stats, TALLY_SLOTS, Tallied, Violation};

/// The `UCX_TLS` that `qedr-rs run --emulate` supplies, by which the emulator knows it from a user's.
#[doc(hidden)]
pub const UCX_TLS: &str = "^ud,ud_verbs:aux,rc_verbs:aux,sm";
