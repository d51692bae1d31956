//! The provider's switches, read when a device is opened.

use std::ffi::CStr;

use super::environment::variable;
use super::log;
use crate::error::{Error, Result};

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
            stock_doorbells: switch(c"QEDR_RS_DOORBELLS", "stock", "default")?,
            dpm: !switch(c"QEDR_RS_DPM", "off, 0, no, false", "on, 1, yes, true")?,
        })
    }
}

/// Whether `name` has one of the values that `changes` the default.
///
/// These variables are safety switches, so a mistyped one must not pass for unset.
fn switch(name: &CStr, changes: &str, keeps: &str) -> Result<bool> {
    let typed = variable(name).unwrap_or_default();
    let value = typed.to_str().map(str::trim);
    let is_among = |list: &str| {
        list.split(", ").any(|known| value.is_ok_and(|v| v.eq_ignore_ascii_case(known)))
    };
    if is_among(changes) || is_among(keeps) || value == Ok("") {
        return Ok(is_among(changes));
    }
    let name = name.to_str().unwrap_or_default();
    log::complain(format_args!("{name} is {typed:?}, which is not one of: {changes}, {keeps}"));
    Err(Error::invalid("a QEDR_RS_ variable has an unknown value"))
}
