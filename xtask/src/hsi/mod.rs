//! Turns the description of the hardware's layouts into Rust.

mod emit;
mod parse;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const DESCRIPTION: &str = "hsi/layouts.hsi";
const GENERATED: &str = "hsi/src/generated.rs";

pub fn generate(sh: &Shell) -> Result<()> {
    Ok(sh.write_file(GENERATED, rust_source(sh)?)?)
}

fn rust_source(sh: &Shell) -> Result<String> {
    let description = sh.read_file(DESCRIPTION)?;
    let items = parse::items(&description).context(DESCRIPTION)?;
    let source = emit::source(&items).context(DESCRIPTION)?;
    Ok(cmd!(sh, "rustfmt --edition 2024").stdin(source).read()? + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_code_is_current() {
        let sh = crate::shell().unwrap();
        let is_current = sh.read_file(GENERATED).unwrap() == rust_source(&sh).unwrap();
        assert!(is_current, "{GENERATED} is stale: run `cargo xtask gen`");
    }

    #[test]
    fn mistakes_in_a_description_are_named() {
        for (description, complaint) in [
            ("    0 stray", "line 1"),
            ("enum a\n    300 big", "line 2"),
            ("bits a u8\n    0-3 low\n    3 high", "overlaps"),
            ("bits a u8\n    6-8 wide", "does not fit"),
            ("struct a 4\n    0 field le24", "unknown type le24"),
        ] {
            let error = parse::items(description).and_then(|items| emit::source(&items));
            let message = format!("{:#}", error.unwrap_err());
            assert!(message.contains(complaint), "{description:?}: {message}");
        }
    }
}
