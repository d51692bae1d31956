//! A libibverbs provider for QLogic/Marvell FastLinQ NICs.
//!
//! libibverbs loads the library, and a constructor registers it: no symbol is exported. The public
//! items are internal, and public only so that tests and fuzzers can drive the data path without
//! libibverbs.
//!
//! - [`ffi`] is the C boundary.
//! - [`queue`] is the data path, in safe code.
//! - [`dma`] and [`mmio`] are the memory and the registers that it shares with the NIC.

// The data path has no `catch_unwind`, so it must have nothing to catch.
#![cfg_attr(not(test), deny(clippy::indexing_slicing, clippy::panic))]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used))]

#[allow(unsafe_code)]
pub mod dma;
pub mod error;
#[allow(unsafe_code)]
pub mod ffi;
mod log;
#[allow(unsafe_code)]
pub mod mmio;
pub mod queue;
mod settings;
pub mod sync;
