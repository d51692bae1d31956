//! Counts of how sends went, for `QEDR_RS_STATS` and `QEDR_RS_STATS_DIR`.

#[allow(unsafe_code)]
pub mod file;
#[allow(unsafe_code)]
pub mod process;
pub mod tally;
