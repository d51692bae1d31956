//! Types of libibverbs and of the kernel's RDMA ABI. Nothing here links to libibverbs.
//!
//! `cargo xtask bindings` regenerates [`verbs`] and [`kernel`] from the installed headers.
#![allow(unsafe_code)]

/// `<infiniband/verbs.h>`.
#[allow(nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "bindings/verbs.rs"]
pub mod verbs;

/// The uverbs, connection manager and qedr headers under `<rdma/>`.
#[allow(nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "bindings/kernel.rs"]
pub mod kernel;

pub mod provider;
