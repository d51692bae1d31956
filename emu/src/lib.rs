//! A preloaded library that stands in for `qedr.ko` and a FastLinQ NIC.
//!
//! [`hooks`] catches the program's libc calls and doorbell stores. They reach the [`kernel`] and
//! the NICs of `qedr-nic`, which are joined by a [`wire`]. The process's one [`machine`] holds
//! those, and the kernel's records of the [`driver`].
#![cfg(target_arch = "x86_64")]

mod bus;
mod calls;
mod cm;
mod devices;
mod driver;
mod hooks;
mod kernel;
mod machine;
mod node;
mod output;
mod process;
mod ready;
mod run;
mod service;
mod wire;
