//! The ways into the emulator: the C functions that this library exports, and the fault handler.
//!
//! Each function has the contract of libc's. On x86-64 a variadic argument is passed like any
//! other, and the `64` and `__x` names are the same calls.
#![allow(unsafe_code)]

#[macro_use]
mod next;

mod doorbell;
mod files;
mod fork;
mod interface;
mod masks;
mod paths;
mod signals;
mod store;
mod tools;
mod ucx;

use std::panic;

use crate::process::checkers;

on_load!(start);

extern "C" fn start() {
    checkers::note_started();
    if !cfg!(test) {
        // Thread cancellation has to unwind through our frames, so a panic cannot be caught.
        panic::set_hook(Box::new(|panic| {
            eprintln!("qedr-emu: {panic}");
            std::process::abort();
        }));
    }
    // Read now, as the program may clear its environment.
    if crate::run::current().is_some() {
        tools::restart_with_options();
        ucx::spare_old_release();
    }
    masks::unblock_doorbells();
    fork::watch();
}
