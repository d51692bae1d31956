//! A preloaded library that stands in for `qedr.ko` and a FastLinQ NIC.
//!
//! [`hooks`] catches the program's libc calls and doorbell stores. They reach the [`kernel`] and
//! the NICs of `qedr-nic`, which live in the process's one [`machine`] and are joined by a [`wire`].
#![cfg(target_arch = "x86_64")]

mod bus;
mod calls;
mod cm;
mod devices;
mod faults;
mod hooks;
mod kernel;
mod machine;
mod node;
mod output;
mod process;
mod ready;
mod service;
mod wire;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, io};

use nix::errno::Errno;
use qedr_emu_api::config::{CONFIG_FILE, Config, DIRECTORY_VARIABLE, QUIRKS_FILE, Quirks};

use process::{lock, memory, spawn};

/// What `qedr-rs run` prepared.
struct Run {
    directory: PathBuf,
    config: Config,
    quirks: Quirks,
}

/// Gives `None` outside a run, where the emulator offers no devices.
fn run() -> Option<&'static Run> {
    fn load(directory: &Path) -> Option<Run> {
        let config = serde_json::from_slice(&fs::read(directory.join(CONFIG_FILE)).ok()?).ok()?;
        let quirks = match fs::read(directory.join(QUIRKS_FILE)) {
            Ok(json) => serde_json::from_slice(&json).ok()?,
            Err(_) => Quirks::default(),
        };
        Some(Run { directory: directory.into(), config, quirks })
    }
    static RUN: OnceLock<Option<Run>> = OnceLock::new();
    RUN.get_or_init(|| load(env::var_os(DIRECTORY_VARIABLE)?.as_ref())).as_ref()
}

fn config() -> Option<&'static Config> {
    run().map(|run| &run.config)
}

fn errno(error: io::Error) -> Errno {
    error.try_into().unwrap_or(Errno::EIO)
}
