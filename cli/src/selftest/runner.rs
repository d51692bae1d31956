//! Runs each job in a process of its own, so that one that crashes or hangs stops no other.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::peer::{self, Peer};
use super::work::Job;
use crate::process::{Interrupted, Supervisor};
use crate::provider::Provider;
use crate::session::Session;
use crate::settings::{self, Setting};
use crate::{emulation, helper};

/// The time that a job has for its work, besides its waits in vain, in units of the patience.
const WORKING_TIME: u32 = 4;

pub struct Runner<'a> {
    supervisor: &'a Supervisor,
    ours: Session,
    stock: Session,
    /// Every job gets these in place of the user's.
    settings: Vec<Setting>,
    pub other_host: Option<&'a Peer>,
    /// How long to wait for a completion.
    pub patience: Duration,
}

/// How a job went, at both ends.
pub struct Trial<T> {
    pub result: Result<T, String>,
    /// What the provider wrote to `QEDR_RS_STATS`.
    pub counts: Option<Value>,
}

impl<'a> Runner<'a> {
    pub fn new(
        supervisor: &'a Supervisor,
        emulate: Option<&emulation::Options>,
        other_host: Option<&'a Peer>,
        patience: Duration,
        settings: Vec<Setting>,
    ) -> Result<Self> {
        let ours = Session::new(Provider::Ours, emulate)?;
        let stock = Session::new(Provider::Stock, emulate)?;
        Ok(Self { supervisor, ours, stock, settings, other_host, patience })
    }

    /// The other host must do the same job. An error here ends the self-test.
    pub fn run<T: DeserializeOwned>(&self, job: &Job, settings: &[Setting]) -> Result<Trial<T>> {
        let (provider, timeouts) = match job {
            Job::Choose(_) => (Provider::Ours, 0),
            Job::Probe(setup) | Job::Time(setup, _) => (setup.provider, 1),
            Job::Check(setup, check) => (setup.provider, check.most_timeouts()),
        };
        let limit = self.patience * (WORKING_TIME + timeouts);
        let session = if provider == Provider::Ours { &self.ours } else { &self.stock };
        let counts = tempfile::NamedTempFile::new_in(session.directory())
            .context("cannot make a temporary file")?;
        let mut command = helper::command(session, "selftest")?;
        command.arg(serde_json::to_string(job)?).env(settings::STATS, counts.path());
        // Each check chooses which of its sends are inline, and so which kind of burst they are.
        command.env_remove(settings::INLINE);
        command.envs(self.settings.iter().chain(settings).map(|it| (it.name, it.value)));
        if provider == Provider::Stock {
            // It prints an error for each flushed request, even in a check that asks for the flush.
            command.stderr(Stdio::null());
        }

        let ask = |command| helper::ask_within(self.supervisor, command, Some(limit));
        let result = match self.other_host {
            None => ask(&mut command),
            Some(other_host) => {
                other_host.wait_at_most(2 * limit)?;
                let result = other_host.relay(|socket| {
                    let result = ask(command.stdin(socket));
                    if self.supervisor.stop_if_interrupted().is_err() {
                        other_host.hang_up();
                    }
                    result
                });
                self.supervisor.stop_if_interrupted()?;
                with_verdict_of(other_host, result?)?
            }
        };
        let result = match result {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            result => result.map_err(|error| format!("{error:#}")),
        };
        Ok(Trial { result, counts: serde_json::from_slice(&fs::read(counts)?).ok() })
    }
}

/// A job has failed at both hosts if it has at either.
fn with_verdict_of<T>(other_host: &Peer, ours: Result<T>) -> Result<Result<T>> {
    let failure = ours.as_ref().err().map(|error| format!("{error:#}"));
    Ok(match other_host.trade::<_, Option<String>>(Ok(failure))? {
        (None, None) => ours,
        (ours, theirs) => Err(peer::joined(ours.into_iter().chain(theirs))),
    })
}
