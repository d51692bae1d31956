//! The `qedr-rs` command and its packages, used as an ordinary user would use them.

mod cargo_install;
mod daemons;
mod doctor;
mod enable;
mod output;
mod packages;
mod passes;
mod processes;
mod run;
mod selftest;
mod settings;
mod shim;
mod stats;
mod user;
mod version1;
