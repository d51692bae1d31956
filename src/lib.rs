//! A libibverbs provider for QLogic/Marvell FastLinQ NICs.
//!
//! libibverbs loads the library, and a constructor registers it: no symbol is exported. The public
//! items are internal, and public only so that tests and fuzzers can drive the queues without
//! libibverbs.
//!
//! Each layer uses only those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | `loader` | Finds libibverbs' private layout, and registers |
//! | [`verbs`] | The C entry points |
//! | `workarounds` | What exists only because of a fault in the kernel |
//! | `kernel` | Sends commands to the kernel |
//! | [`growth`] | A CQ as several rings |
//! | [`queue`] | What a send, a receive and a poll do, in safe code |
//! | [`counts`] | Counts of how sends went, and their files |
//! | [`hw`] | Pages, rings, doorbells and barriers |
//! | [`os`] | The lock, the heap, fork, cancellation, errors and the log |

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
