//! The files of a package that follow from this command's definitions.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::process::Ending;
use crate::{libraries, manual, output};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "share/bash-completion/completions", "qedr-rs"),
    (Shell::Fish, "share/fish/vendor_completions.d", "qedr-rs.fish"),
    (Shell::Zsh, "share/zsh/vendor-completions", "_qedr-rs"),
];

fn completion_script(all: &Command, shell: Shell) -> Result<String> {
    // The generators would offer hidden subcommands too.
    let shown = all.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command = Command::new("qedr-rs").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "qedr-rs", &mut script);
    // The bash generator takes the hyphen in our name for a subcommand in half of its labels.
    Ok(String::from_utf8(script)?.replace("qedr__subcmd__rs", "qedr__rs"))
}

pub fn print_completions(command: &Command, shell: Shell) -> Result<Ending> {
    output::print(completion_script(command, shell)?)?;
    Ok(Ending::SUCCESS)
}

/// Writes the provider's links, the man pages and the completions under `prefix`.
pub fn write_files(command: Command, prefix: &Path) -> Result<Ending> {
    let directory = |name| fs::create_dir_all(prefix.join(name)).map(|()| prefix.join(name));
    libraries::link_provider(&directory("lib/qedr-rs")?)?;
    for (shell, place, name) in COMPLETIONS {
        fs::write(directory(place)?.join(name), completion_script(&command, shell)?)?;
    }
    manual::write_pages(command, &directory("share/man/man1")?)?;
    Ok(Ending::SUCCESS)
}
