//! `qedr-rs env`.
//!
//! Without quotes, `eval $(qedr-rs env)` joins the lines, and a `#` would hide all that follows. So
//! each line ends in `;`, and a comment is the argument of `:`, the command that does nothing.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::driver_files::DriverFiles;
use crate::libibverbs::Libibverbs;
use crate::libraries::lasting;
use crate::middleware::choices::{Choice, Choices};
use crate::middleware::{Host, Setting};
use crate::process::{Ending, Supervisor};
use crate::provider::{DRIVER_VARIABLES, Provider};
use crate::session::Session;
use crate::{helper, nic, output, passes, settings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the settings for emulated NICs, rather than for this machine's
    #[arg(long)]
    emulate: bool,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    settings::warn_of_mistyped();
    let host = if arguments.emulate {
        Host::emulated(false)
    } else {
        nic::ensure_any()?;
        let nics = helper::survey(&Supervisor::new()?, &Session::new(Provider::Ours, None)?)?;
        nic::remark_on_missing_pass(&nics);
        Host::here(&nics)
    };
    let choices = Choices::read(&[], &[]);
    let mut script = select_provider()?;
    if let Some(fast) = passes::setting_for_model(&Default::default()).filter(|_| arguments.emulate)
    {
        script += &comment("The emulated NIC needs no pass of the self-test.");
        script += &format!("export {fast};\n");
    }
    script.extend(host.settings(&choices).iter().map(|setting| assignment(setting, &choices)));
    let spared = host.devices_to_spare(&choices).join(", ");
    if !spared.is_empty() {
        script += &comment(&format!(
            "The choice of transports and GIDs is left alone, as it would also hold for {spared}."
        ));
    }
    output::print(script)?;
    Ok(Ending::SUCCESS)
}

/// `enable` changes the configuration of one libibverbs, but every one reads the variable.
fn select_provider() -> Result<String> {
    let theirs = DRIVER_VARIABLES
        .into_iter()
        .find_map(|name| Some((name, env::var_os(name)?.to_string_lossy().into_owned())));
    let mut earlier = String::new();
    if let Some((name, list)) = theirs.filter(|(_, list)| !list.is_empty()) {
        if Provider::first_in(&list).is_some() {
            return Ok(comment(&format!("The provider is left alone, as you have set {name}.")));
        }
        earlier = format!("\"${name}\":");
    }
    let stem = quoted(&lasting::provider_stem(enabled_directory())?.to_string_lossy());
    let reason = comment("The provider, for any libibverbs.");
    Ok(format!("{reason}export RDMAV_DRIVERS={earlier}{stem};\n"))
}

fn enabled_directory() -> Option<PathBuf> {
    DriverFiles::read(&Libibverbs::find().ok()?.config_directory?).ok()?.enabled_directory()
}

fn assignment(setting: &Setting, choices: &Choices) -> String {
    let Setting { name, value, reason, .. } = setting;
    match setting.overruled_by(choices) {
        Some(Choice { name: own, file: Some(file), .. }) => {
            comment(&format!("{name} is left alone, as {} has {own}.", file.display()))
        }
        Some(own) => comment(&format!("{name} is left alone, as you have set {}.", own.name)),
        None => format!("{}export {name}={};\n", comment(reason), quoted(value)),
    }
}

fn quoted(text: &str) -> String {
    let is_word = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if is_word { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// A path in `text` may hold anything, so only what no shell acts on is kept.
fn comment(text: &str) -> String {
    let is_inert = |letter: char| letter.is_alphanumeric() || " .,:/'_-".contains(letter);
    format!(": \"{}\";\n", text.replace(|letter| !is_inert(letter), "_"))
}
