//! The provider's switches, read once, when a device is opened.

use std::ffi::CStr;

use crate::os::environment::variable;
use crate::os::error::{Error, Result};
use crate::os::log;

/// The values of `QEDR_RS_DOORBELLS`.
#[derive(Clone, Copy, Debug, Default)]
pub enum Doorbells {
    /// The shortcuts if the card has passed the self-test, and otherwise stock's doorbells.
    #[default]
    Default,
    /// The shortcuts, on any card.
    Fast,
    /// Exactly the doorbells that the stock provider rings.
    Stock,
}

const DOORBELLS: [(&str, Doorbells); 3] =
    [("stock", Doorbells::Stock), ("default", Doorbells::Default), ("fast", Doorbells::Fast)];

const ON_OR_OFF: [(&str, bool); 8] = [
    ("off", false),
    ("0", false),
    ("no", false),
    ("false", false),
    ("on", true),
    ("1", true),
    ("yes", true),
    ("true", true),
];

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub doorbells: Doorbells,
    /// False with `QEDR_RS_DPM=off`.
    pub dpm: bool,
    /// True with `QEDR_RS_INLINE=on`.
    pub inlines_all: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            doorbells: switch(c"QEDR_RS_DOORBELLS", &DOORBELLS)?.unwrap_or_default(),
            dpm: switch(c"QEDR_RS_DPM", &ON_OR_OFF)?.unwrap_or(true),
            inlines_all: switch(c"QEDR_RS_INLINE", &ON_OR_OFF)?.unwrap_or(false),
        })
    }
}

/// The meaning of the variable's value, or `None` if it is unset or blank.
///
/// These variables are safety switches, so a mistyped value must not pass for unset.
fn switch<T: Copy>(name: &CStr, values: &[(&str, T)]) -> Result<Option<T>> {
    let typed = variable(name)?;
    let typed = typed.as_deref().unwrap_or_default();
    let value = typed.to_str().map(str::trim);
    let known =
        values.iter().find(|(known, _)| value.is_ok_and(|it| it.eq_ignore_ascii_case(known)));
    if known.is_some() || value == Ok("") {
        return Ok(known.map(|(_, meaning)| *meaning));
    }
    let name = name.to_str().unwrap_or_default();
    log::complain(format_args!("{name} is {typed:?}, which is not one of: {}", Listed(values)));
    Err(Error::invalid("a QEDR_RS_ variable has an unknown value"))
}

/// A switch's values, with commas between them.
struct Listed<'a, T>(&'a [(&'a str, T)]);

impl<T> std::fmt::Display for Listed<'_, T> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut values = self.0.iter().enumerate();
        values.try_for_each(|(at, (value, _))| {
            write!(out, "{}{value}", if at > 0 { ", " } else { "" })
        })
    }
}
