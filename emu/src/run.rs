//! What `qedr-rs run` prepared.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use qedr_emu_api::config::{CONFIG_FILE, Config, DIRECTORY_VARIABLE, QUIRKS_FILE, Quirks};

pub struct Run {
    pub directory: PathBuf,
    pub config: Config,
    pub quirks: Quirks,
}

/// Gives `None` outside a run, where the emulator offers no devices.
pub fn current() -> Option<&'static Run> {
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

pub fn config() -> Option<&'static Config> {
    current().map(|run| &run.config)
}
