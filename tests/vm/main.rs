//! The real kernel driver and Soft-RoCE, in the guest of `qedr-rs run --vm`.
//!
//! A boot is slow, so each test does much in one. `cargo xtask test --vm` gets what they need, and
//! runs them.

mod control;
mod daemons;
mod doctor;
mod early_errors;
mod edges;
mod growth;
mod guest;
mod loopback;
mod nic;
mod numbers;
mod options;
mod packages;
mod passes;
mod pyverbs;
mod run;
mod selftest;
mod soft_roce;
#[allow(dead_code)]
#[path = "../install/user.rs"]
mod user;
