//! Lists of names in an option, as people type them: `a,b`, `'a, b'` or `a b`.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command, Error};

/// The names in one word of the command line.
#[derive(Clone)]
pub struct Names<T>(Vec<T>);

/// The names in all the words of an option.
pub fn joined<T: Clone>(words: &[Names<T>]) -> Vec<T> {
    words.iter().flat_map(|names| names.0.clone()).collect()
}

/// Splits a word at commas and spaces, and gives each name to another parser.
#[derive(Clone)]
pub struct Split<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for Split<P> {
    type Value = Names<P::Value>;

    fn parse_ref(
        &self,
        command: &Command,
        option: Option<&Arg>,
        word: &OsStr,
    ) -> Result<Self::Value, Error> {
        let word = word.to_string_lossy();
        let names = word.split(|letter: char| letter == ',' || letter.is_whitespace());
        let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
        if names.is_empty() {
            let option = option.and_then(Arg::get_long).unwrap_or_default();
            return Err(Error::raw(ErrorKind::InvalidValue, format!("--{option} needs a name")));
        }
        let parse = |name: &str| self.0.parse_ref(command, option, name.as_ref());
        names.into_iter().map(parse).collect::<Result<_, _>>().map(Names)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
