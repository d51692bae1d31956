//! `qedr-rs env`.

use anyhow::Result;

use crate::middleware::{Host, Setting};
use crate::process::{Ending, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::{helper, nic, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the settings for emulated NICs, rather than for this machine's
    #[arg(long)]
    emulate: bool,
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    let host = if arguments.emulate {
        Host::emulated(false)
    } else {
        nic::ensure_any()?;
        Host::cards(&helper::survey(&Supervisor::new()?, &Session::new(Provider::Ours, None)?)?)
    };
    let mut script: String = host.settings().iter().map(assignment).collect();
    if !host.other_devices.is_empty() {
        script += &format!(
            "# The choice of transports and GIDs is left alone, as it would also hold for {:?}.\n",
            host.other_devices
        );
    }
    output::print(script)?;
    Ok(Ending::SUCCESS)
}

fn assignment(setting: &Setting) -> String {
    let Setting { name, value, reason, .. } = setting;
    let is_word = !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match setting.overruled_by() {
        Some(own) => format!("# {name} is left alone, as you have set {}.\n", own.escape_debug()),
        None if is_word => format!("# {reason}\nexport {name}={value}\n"),
        // The values are ours, and none has a quote.
        None => format!("# {reason}\nexport {name}='{value}'\n"),
    }
}
