//! Drives the provider's C entry points with no libibverbs, kernel or emulator, and checks every
//! byte and completion against a model. The property tests, loom and the fuzzers share it.
//!
//! Nothing here uses `hsi`: [`wire`] reads the layouts by their byte offsets, so that a mistake in
//! the description, or in byte order, is not made twice.

#[allow(unsafe_code)]
pub mod device;
pub mod growth;
mod model;
pub mod request;
pub mod step;
#[allow(unsafe_code)]
pub mod verbs;
pub mod wire;
pub mod world;
