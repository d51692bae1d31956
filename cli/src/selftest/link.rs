//! The self-test of one link: finds GIDs that work, runs each check, and looks into each failure.

use anyhow::{Result, anyhow, bail};

use super::checks::{Check, Findings};
use super::ports::{self, Port};
use super::report::{CheckReport, EndReport, LinkKind, LinkReport, Outcome};
use super::runner::{Runner, Trial};
use super::work::{Job, Probed, Setup};
use crate::nic::Gid;
use crate::output;
use crate::provider::Provider;
use crate::settings::{DPM_OFF, STOCK_DOORBELLS, Setting};

/// What a user can set to avoid a failure, the cheapest first.
const REMEDIES: [&[Setting]; 3] = [&[STOCK_DOORBELLS], &[DPM_OFF], &[STOCK_DOORBELLS, DPM_OFF]];

pub struct Link<'a> {
    runner: &'a Runner<'a>,
    /// The first end and the second.
    ports: [Port; 2],
    is_here: [bool; 2],
}

impl<'a> Link<'a> {
    /// `is_first` is this host's end, if there is another host.
    pub fn choose(
        runner: &'a Runner,
        devices: &[String],
        gid_index: Option<u8>,
        is_first: bool,
    ) -> Result<Self> {
        let chosen = runner.run(&Job::Choose(devices.into()), &[])?.result;
        let mut here: Vec<Port> = chosen.map_err(|why| anyhow!(why))?;
        let keep_gid = |port: &mut Port| gid_index.map_or(Ok(()), |index| port.keep_gid(index));
        let (ports, is_here) = match runner.other_host {
            None => {
                here.iter_mut().try_for_each(keep_gid)?;
                ([here[0].clone(), here[here.len() - 1].clone()], [true; 2])
            }
            Some(other_host) => {
                let mut ours = here.swap_remove(0);
                let (ours, theirs) = other_host.trade(keep_gid(&mut ours).map(|()| ours))?;
                (if is_first { [ours, theirs] } else { [theirs, ours] }, [is_first, !is_first])
            }
        };
        Ok(Self { runner, ports, is_here })
    }

    pub fn test(&self, checks: &[Check]) -> Result<LinkReport> {
        let (gids, ours) = self.find_gids()?;
        let [first, second] = self.names();
        output::complain(format_args!(
            "Testing between {first} and {second}, by {} GIDs",
            gids[0].kind
        ));
        let stock = self.probe(Provider::Stock, gids)?;
        let stock_failure = stock.as_ref().err();
        let check = |&check: &Check| self.check(check, gids, stock_failure);
        let mut ends = [0, 1].map(|at| EndReport { port: self.ports[at].clone(), gid: gids[at] });
        if !self.is_here[0] {
            ends.reverse();
        }
        Ok(LinkReport {
            kind: match ours.is_loopback {
                true => LinkKind::Loopback,
                false if self.is_here == [true; 2] => LinkKind::TwoPorts,
                false => LinkKind::TwoHosts,
            },
            emulated: self.ports.iter().any(|port| port.emulated),
            ends,
            checks: checks.iter().map(check).collect::<Result<_>>()?,
            qp_numbers: stock.as_ref().ok().and_then(|stock| stock.qp_numbers),
            stock_provider: stock.ok().and_then(|stock| stock.library),
        })
    }

    fn names(&self) -> [&str; 2] {
        self.ports.each_ref().map(|port| port.nic.name.as_str())
    }

    fn setup(&self, provider: Provider, gids: [Gid; 2]) -> Setup {
        let end = |at: usize| self.is_here[at].then(|| (self.ports[at].clone(), gids[at].index));
        Setup { provider, ends: [0, 1].map(end), patience: self.runner.patience }
    }

    fn probe(&self, provider: Provider, gids: [Gid; 2]) -> Result<Result<Probed, String>> {
        let job = Job::Probe(self.setup(provider, gids));
        Ok(self.runner.run(&job, &[STOCK_DOORBELLS, DPM_OFF])?.result)
    }

    /// Without a link nothing else can work, and each check would wait out its retries.
    fn find_gids(&self) -> Result<([Gid; 2], Probed)> {
        let pairs = ports::gids_to_try(&self.ports, self.is_here == [true; 2])?;
        let mut failures = Vec::new();
        for &gids in &pairs {
            match self.probe(Provider::Ours, gids)? {
                Ok(probed) => return Ok((gids, probed)),
                Err(why) => failures.push(format!("by {} GIDs, {why}", gids[0].kind)),
            }
        }
        let [first, second] = self.names();
        let failure =
            format!("{first} and {second} cannot exchange a plain SEND ({})", failures.join("; "));
        for gids in pairs {
            if self.probe(Provider::Stock, gids)?.is_ok() {
                bail!("{failure}, though they can on the stock provider, so the fault is ours");
            }
        }
        bail!(
            "{failure}, on the stock provider either; choose ports that reach each other with \
             --device and --gid-index"
        )
    }

    fn check(
        &self,
        check: Check,
        gids: [Gid; 2],
        stock_failure: Option<&String>,
    ) -> Result<CheckReport> {
        let (subject, inference) = check.describe();
        let run = |provider, settings: &[Setting]| -> Result<Outcome> {
            let settings = Vec::from_iter(settings.iter().copied().chain(check.setting()));
            let job = Job::Check(self.setup(provider, gids), check);
            let Trial::<Findings> { result, counts } = self.runner.run(&job, &settings)?;
            Ok(Outcome::new(result, counts))
        };
        output::complain(format_args!("Testing {subject}"));
        let ours = run(Provider::Ours, &[])?;
        let stock = match stock_failure {
            None => run(Provider::Stock, &[])?,
            Some(why) => Outcome::not_tried(format!("it cannot send at all ({why})")),
        };
        let mut avoided_by = None;
        for remedy in REMEDIES.into_iter().filter(|_| ours.has_failed()) {
            let words = Vec::from_iter(remedy.iter().map(Setting::to_string)).join(" ");
            output::complain(format_args!("It failed, so testing it with {words}"));
            if run(Provider::Ours, remedy)?.has_passed() {
                avoided_by = Some(words);
                break;
            }
        }
        Ok(CheckReport { name: check, inference, ours, stock, avoided_by })
    }
}
