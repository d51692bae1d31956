//! Work done in a second `qedr-rs`, because a process chooses its provider only once.

use std::io::{self, Seek};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, anyhow, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::process::{Ending, Supervisor};
use crate::session::Session;
use crate::settings::{STATS, STATS_DIR};
use crate::{nic, output};

/// Marks the answer, since providers may print too.
const ANSWER: &str = "qedr-rs answer: ";

/// In the helper: gives the result to the process that asked.
pub fn answer(result: Result<impl Serialize>) -> Result<Ending> {
    let result = result.map_err(|error| format!("{error:#}"));
    output::print(format_args!("\n{ANSWER}{}\n", serde_json::to_string(&result)?))?;
    Ok(Ending::SUCCESS)
}

/// Starts the command line of one of the `tasks`.
pub fn command(session: &Session, task: &str) -> io::Result<Command> {
    let mut command = session.command(env::current_exe()?);
    command.args(["helper", task]);
    Ok(command)
}

pub fn ask<T: DeserializeOwned>(supervisor: &Supervisor, command: &mut Command) -> Result<T> {
    ask_within(supervisor, command, None)
}

pub fn ask_within<T: DeserializeOwned>(
    supervisor: &Supervisor,
    command: &mut Command,
    limit: Option<Duration>,
) -> Result<T> {
    let mut output = fs::File::from(memfd_create("answer", MFdFlags::MFD_CLOEXEC)?);
    let ending = supervisor.run_within(command.stdout(output.try_clone()?), limit);
    supervisor.stop_if_interrupted()?;
    let ending = ending?;
    output.rewind()?;
    match io::read_to_string(output)?.lines().find_map(|line| line.strip_prefix(ANSWER)) {
        Some(json) => serde_json::from_str::<Result<T, String>>(json)?.map_err(|e| anyhow!(e)),
        None => bail!("the process that used the NIC {ending}"),
    }
}

/// The NICs as a command in `session` sees them.
pub fn survey(supervisor: &Supervisor, session: &Session) -> Result<Vec<nic::Nic>> {
    // The user's counts are for the user's programs.
    ask(supervisor, command(session, "survey")?.env_remove(STATS).env_remove(STATS_DIR))
}
