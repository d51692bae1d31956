//! Counts of how sends went, which let an operator see what the provider does for a program.
//!
//! A count must cost a send almost nothing. So each queue has a record of its own, which it adds to
//! with plain stores under the lock that it already holds. A total is a sum over the records, taken
//! by whoever reads them. The `qedr-counts` crate has their layout.
//!
//! - [`tally`] gives records to queues.
//! - [`process`] reads `QEDR_RS_STATS` and `QEDR_RS_STATS_DIR`, and writes the line at exit.
//! - `file` has the memory, which is a mapped file if other processes are to read it.

#[allow(unsafe_code)]
mod file;
pub mod process;
pub mod tally;
