//! The files of a package that follow from this command's definitions.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::process::Ending;
use crate::{Arguments, libraries};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "share/bash-completion/completions", "qedr-rs"),
    (Shell::Fish, "share/fish/vendor_completions.d", "qedr-rs.fish"),
    (Shell::Zsh, "share/zsh/vendor-completions", "_qedr-rs"),
];

fn completion_script(shell: Shell) -> Result<String> {
    // The generators would offer hidden subcommands too.
    let all = Arguments::command();
    let shown = all.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command = Command::new("qedr-rs").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "qedr-rs", &mut script);
    // The bash generator takes the hyphen in our name for a subcommand in half of its labels.
    Ok(String::from_utf8(script)?.replace("qedr__subcmd__rs", "qedr__rs"))
}

pub fn print_completions(shell: Shell) -> Result<Ending> {
    crate::print(completion_script(shell)?)?;
    Ok(Ending::SUCCESS)
}

/// Writes the provider's links, the man pages and the completions under `prefix`.
pub fn write_files(prefix: &Path) -> Result<Ending> {
    let directory = |name| fs::create_dir_all(prefix.join(name)).map(|()| prefix.join(name));
    libraries::link_provider(&directory("lib/qedr-rs")?)?;
    clap_mangen::generate_to(Arguments::command(), directory("share/man/man1")?)?;
    for (shell, place, name) in COMPLETIONS {
        fs::write(directory(place)?.join(name), completion_script(shell)?)?;
    }
    Ok(Ending::SUCCESS)
}
