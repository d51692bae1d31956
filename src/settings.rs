//! The provider's environment variables, read when a device is opened.

use std::env;

use crate::error::{Error, Result};
use crate::log;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// `QEDR_RS_DOORBELLS=stock`: ring exactly the doorbells that the stock provider rings.
    pub stock_doorbells: bool,
    /// False with `QEDR_RS_DPM=off`.
    pub dpm: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            stock_doorbells: switch("QEDR_RS_DOORBELLS", &["stock"], &["default"])?,
            dpm: !switch("QEDR_RS_DPM", &["off", "0", "no", "false"], &["on", "1", "yes", "true"])?,
        })
    }
}

/// Whether `name` has one of the values that `changes` the default.
///
/// These variables are safety switches, so a mistyped one must not pass for unset.
fn switch(name: &str, changes: &[&str], keeps: &[&str]) -> Result<bool> {
    let typed = env::var_os(name).unwrap_or_default();
    let value = typed.to_string_lossy().trim().to_lowercase();
    let changed = changes.contains(&value.as_str());
    if changed || value.is_empty() || keeps.contains(&value.as_str()) {
        return Ok(changed);
    }
    let known = [changes, keeps].concat().join(", ");
    log::complain(format_args!("{name} is {typed:?}, which is not one of: {known}"));
    Err(Error::invalid("a QEDR_RS_ variable has an unknown value"))
}
