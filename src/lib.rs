//! A libibverbs provider for QLogic/Marvell FastLinQ NICs.
//!
//! libibverbs loads the library, and a constructor registers it: no symbol is exported. The public
//! items are internal, and public only so that tests and fuzzers can drive the queues without
//! libibverbs.
//!
//! Each layer uses only those below it:
//!
//! - `loader` finds libibverbs' private layout, and registers.
//! - [`verbs`] has the C entry points.
//! - [`queue`] is what a queue does, in safe code.
//! - [`hw`] has the pages, rings, doorbells, barriers and locks.

// The data path has no `catch_unwind`, so it must have nothing to catch.
#![cfg_attr(not(test), deny(clippy::indexing_slicing, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used))]

pub mod counts;
#[cfg(all(test, not(loom)))]
#[allow(unsafe_code)]
mod example;
#[forbid(unsafe_code)]
pub mod growth;
#[allow(unsafe_code)]
pub mod hw;
#[allow(unsafe_code)]
mod kernel;
#[allow(unsafe_code)]
mod loader;
#[allow(unsafe_code)]
pub mod os;
#[forbid(unsafe_code)]
pub mod queue;
#[allow(unsafe_code)]
pub mod verbs;
#[allow(unsafe_code)]
mod workarounds;
