//! Options' named values, as people type them.

use std::ffi::OsStr;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};

/// Parses a name in any case, with spaces round it, and with underscores for its hyphens.
#[derive(Clone)]
pub struct AnySpelling<T: ValueEnum + Send + Sync + 'static>(EnumValueParser<T>);

impl<T: ValueEnum + Send + Sync + 'static> Default for AnySpelling<T> {
    fn default() -> Self {
        Self(EnumValueParser::new())
    }
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for AnySpelling<T> {
    type Value = T;

    fn parse_ref(&self, all: &Command, arg: Option<&Arg>, typed: &OsStr) -> Result<T, clap::Error> {
        let name = typed.to_string_lossy().trim().to_lowercase().replace('_', "-");
        self.0.parse_ref(all, arg, name.as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
