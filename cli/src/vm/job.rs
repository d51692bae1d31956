//! What the guest is to run, and the surroundings that it takes over from the host.

use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use qedr_module::program;
use serde::{Deserialize, Serialize};

use crate::provider::Provider;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub provider: Provider,
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub host_name: OsString,
    /// Whether the standard output and error are terminals, on which programs buffer less.
    pub terminals: [bool; 2],
    /// Among the host's files: this executable, and two of iproute2's.
    pub executable: OsString,
    pub ip: OsString,
    pub rdma: OsString,
}

impl Job {
    pub fn new(provider: Provider, command: &[OsString]) -> Result<Self> {
        let tool = |name| Ok::<_, anyhow::Error>(std::path::absolute(program(name, "iproute2")?)?);
        Ok(Self {
            provider,
            command: command.into(),
            environment: env::vars_os().collect(),
            directory: env::current_dir().context("the current directory has gone")?.into(),
            host_name: nix::unistd::gethostname()?,
            terminals: [io::stdout().is_terminal(), io::stderr().is_terminal()],
            executable: env::current_exe()?.into(),
            ip: tool("ip")?.into(),
            rdma: tool("rdma")?.into(),
        })
    }
}
