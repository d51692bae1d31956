//! The self-test of one link: finds GIDs that work, runs each check, and looks into each failure.

use anyhow::{Result, anyhow};

use super::checks::{Check, Findings, Latency};
use super::conclusion::Conclusion;
use super::ports::{self, Bursts, Port};
use super::report::{CheckReport, EndReport, FirstSend, LinkKind, LinkReport, Outcome};
use super::runner::{Runner, Trial};
use super::speed::Speed;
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
        let [first, second] = self.names();
        let pairs = ports::gids_to_try(&self.ports, self.is_here == [true; 2])?;
        output::complain(format_args!("Testing one SEND between {first} and {second}"));
        let (gids, ours) = self.find_gids(Provider::Ours, &pairs)?;
        let (_, stock) = match ours {
            Ok(_) => self.find_gids(Provider::Stock, &[gids])?,
            Err(_) => self.find_gids(Provider::Stock, &pairs)?,
        };
        let is_loopback = match &ours {
            Ok(probed) => probed.is_loopback,
            Err(_) => self.is_here == [true; 2] && first == second,
        };
        let first_send = FirstSend { ours: Outcome::of(&ours), stock: Outcome::of(&stock) };
        // Without a link nothing else can work, and each check would wait out its retries.
        let checks = if ours.is_ok() { checks } else { &[] };
        if ours.is_err() {
            output::complain(format_args!("{first} and {second} cannot exchange a plain SEND"));
        }

        let (mut reports, mut speed) = (Vec::new(), None);
        for (number, &check) in (1..).zip(checks) {
            let subject = check.describe().0;
            output::complain(format_args!("Testing {subject} ({number} of {})", checks.len()));
            let mut report = self.check(check, gids, stock.as_ref().err())?;
            if check == Check::Latency && report.ours.has_passed() {
                match self.time(gids, is_loopback, report.stock.has_passed())? {
                    Ok(measured) => speed = Some(measured),
                    failure => report.ours = Outcome::of(&failure),
                }
            }
            if report.ours.has_failed() {
                report.avoided_by = self.find_remedy(check, gids)?;
            }
            reports.push(report);
        }

        let mut ends = [0, 1].map(|at| EndReport { port: self.ports[at].clone(), gid: gids[at] });
        if !self.is_here[0] {
            ends.reverse();
        }
        Ok(LinkReport {
            kind: match is_loopback {
                true => LinkKind::Loopback,
                false if self.is_here == [true; 2] => LinkKind::TwoPorts,
                false => LinkKind::TwoHosts,
            },
            emulated: self.is_emulated(),
            ends,
            conclusion: Conclusion::of_link(&first_send, &reports, self.has_shortcuts()),
            first_send,
            checks: reports,
            speed,
            qp_numbers: stock.as_ref().ok().and_then(|stock| stock.qp_numbers),
            stock_provider: stock.ok().and_then(|stock| stock.library),
        })
    }

    /// Whether both ends take them, which they do unless the user has asked for stock's doorbells.
    fn has_shortcuts(&self) -> bool {
        !self.ports.iter().any(Port::has_stock_doorbells)
    }

    fn is_emulated(&self) -> bool {
        self.ports.iter().any(|port| port.emulated)
    }

    fn names(&self) -> [&str; 2] {
        self.ports.each_ref().map(|port| port.nic.name.as_str())
    }

    fn setup(&self, provider: Provider, gids: [Gid; 2]) -> Setup {
        let end = |at: usize| self.is_here[at].then(|| (self.ports[at].clone(), gids[at].index));
        Setup { provider, ends: [0, 1].map(end), patience: self.runner.patience }
    }

    /// The first of `pairs` that carries a SEND each way. If none does, it gives the very first,
    /// with the reason for each.
    fn find_gids(
        &self,
        provider: Provider,
        pairs: &[[Gid; 2]],
    ) -> Result<([Gid; 2], Result<Probed, String>)> {
        let mut failures = Vec::new();
        for &gids in pairs {
            let job = Job::Probe(self.setup(provider, gids));
            match self.runner.run(&job, &[STOCK_DOORBELLS, DPM_OFF])?.result {
                Ok(probed) => return Ok((gids, Ok(probed))),
                Err(why) => failures.push(format!("by {} GIDs, {why}", gids[0].kind)),
            }
        }
        Ok((pairs[0], Err(failures.join("; "))))
    }

    fn run(
        &self,
        check: Check,
        provider: Provider,
        gids: [Gid; 2],
        settings: &[Setting],
    ) -> Result<Outcome> {
        let settings = Vec::from_iter(settings.iter().copied().chain(check.setting()));
        let job = Job::Check(self.setup(provider, gids), check);
        let Trial::<Findings> { result, counts } = self.runner.run(&job, &settings)?;
        Ok(Outcome::new(result, counts))
    }

    fn check(
        &self,
        check: Check,
        gids: [Gid; 2],
        stock_failure: Option<&String>,
    ) -> Result<CheckReport> {
        let mut ours = self.run(check, Provider::Ours, gids, &[])?;
        let is_borne_out = check.is_borne_out_by(ours.counts.as_ref());
        if ours.has_passed() && self.has_shortcuts() && !is_borne_out {
            ours = Outcome::not_tried("no send found its queue idle".into());
        }
        let stock = match stock_failure {
            None => self.run(check, Provider::Stock, gids, &[])?,
            Some(why) => Outcome::not_tried(format!("it cannot send at all ({why})")),
        };
        let inference = check.describe().1;
        Ok(CheckReport { name: check, inference, ours, stock, avoided_by: None })
    }

    /// The settings with which a check that has failed passes.
    fn find_remedy(&self, check: Check, gids: [Gid; 2]) -> Result<Option<String>> {
        // A run that changed nothing could pass only by luck, which must not count as a remedy.
        let is_in_force = |setting: &Setting| {
            let by_user = |port: &Port| match setting.name == DPM_OFF.name {
                true => port.dpm_off,
                false => port.has_stock_doorbells(),
            };
            check.setting().is_some_and(|own| own.name == setting.name)
                || self.ports.iter().filter(|port| port.fastlinq).all(by_user)
        };
        for remedy in REMEDIES.into_iter().filter(|remedy| !remedy.iter().any(is_in_force)) {
            let words = Vec::from_iter(remedy.iter().map(Setting::to_string)).join(" ");
            output::complain(format_args!("It failed, so testing it with {words}"));
            if self.run(check, Provider::Ours, gids, remedy)?.has_passed() {
                return Ok(Some(words));
            }
        }
        Ok(None)
    }

    fn time(
        &self,
        gids: [Gid; 2],
        is_loopback: bool,
        stock_works: bool,
    ) -> Result<Result<Speed, String>> {
        output::complain("Timing each doorbell, and both providers");
        let bursts = Bursts::between(self.ports.each_ref(), is_loopback);
        Speed::measure(bursts, self.is_emulated(), stock_works, |provider, settings, ping_pongs| {
            let job = Job::Time(self.setup(provider, gids), ping_pongs);
            let latencies = self.runner.run::<Vec<Latency>>(&job, settings)?.result;
            Ok(latencies.map(|all| all.iter().map(|latency| latency.median_us).collect()))
        })
    }
}
