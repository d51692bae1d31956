//! What a helper process does for the self-test, at one end of the link or at both.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use qedr_client::Link;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checks::{self, Check, PingPong, QpNumbers};
use super::end::End;
use super::peer::Peer;
use super::ports::{self, Port};
use crate::provider::Provider;
use crate::settings;

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Gives the [`Port`]s of these names, or the default ones.
    Choose(Vec<String>),
    /// Gives [`Probed`].
    Probe(Setup),
    /// Gives [`checks::Findings`].
    Check(Setup, Check),
    /// Gives a [`checks::Latency`] for each.
    Time(Setup, Vec<PingPong>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub provider: Provider,
    /// The first end and the second, each with its GID's index. `None` is on the other host, which
    /// is reached through standard input.
    pub ends: [Option<(Port, u8)>; 2],
    pub patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Probed {
    pub is_loopback: bool,
    /// The library that served this end.
    pub library: Option<PathBuf>,
    /// Only stock can tell.
    pub qp_numbers: Option<QpNumbers>,
}

pub fn work(job: Job) -> Result<Value> {
    Ok(match job {
        Job::Choose(names) => serde_json::to_value(ports::choose(&names)?),
        Job::Probe(setup) => {
            let (is_loopback, port) = setup.run(|end| {
                checks::probe(end).map(|()| (end.is_loopback(), end.ours.port.clone()))
            })?;
            let can_tell = setup.provider == Provider::Stock && port.fastlinq;
            let qp_numbers = can_tell.then(|| QpNumbers::find(&port.nic.name).ok()).flatten();
            serde_json::to_value(Probed { is_loopback, library: port.nic.provider, qp_numbers })
        }
        Job::Check(setup, check) => {
            let expects_bursts = setup.provider == Provider::Stock || !settings::is_dpm_off();
            serde_json::to_value(setup.run(|end| check.run(end, expects_bursts))?)
        }
        Job::Time(setup, ping_pongs) => {
            serde_json::to_value(setup.run(|end| checks::measure(end, &ping_pongs))?)
        }
    }?)
}

impl Setup {
    /// Gives the result of the first end that is here.
    fn run<T: Send>(&self, steps: impl Fn(&End) -> Result<T> + Sync) -> Result<T> {
        let mut link = Link::default();
        if self.ends.iter().all(Option::is_some) && qedr_emu_api::is_emulated() {
            // 17 ms. The emulator answers at once here, and injected losses should cost little.
            link.timeout = 12;
        }
        let take_part = |end: &(Port, u8), is_first, peer: Peer| {
            let end = End::open(end, self.provider, is_first, self.patience, link, &peer);
            peer.agree(end.and_then(|end| steps(&end)))
        };
        let other_host = || Peer::new(io::stdin().as_fd().try_clone_to_owned()?);
        let result = match &self.ends {
            [Some(first), Some(second)] => {
                let (near, far) = UnixStream::pair()?;
                thread::scope(|scope| {
                    scope.spawn(|| take_part(second, false, Peer::new(far)?));
                    take_part(first, true, Peer::new(near)?)
                })
            }
            [Some(first), None] => take_part(first, true, other_host()?),
            [None, Some(second)] => take_part(second, false, other_host()?),
            [None, None] => bail!("neither end is here"),
        }?;
        let violations = qedr_emu_api::counters().unwrap_or_default().violations;
        let names = Vec::from_iter(violations.keys().map(ToString::to_string)).join(", ");
        ensure!(violations.is_empty(), "the emulator saw {names}");
        Ok(result)
    }
}
