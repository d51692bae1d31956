//! The self-test that `enable` runs on each kind of card, and what follows from it.

use std::slice;

use anyhow::{Result, ensure};

use crate::nic::{Nic, Protocol};
use crate::process::{Interrupted, Supervisor};
use crate::selftest::{self, Conclusion, LinkReport, REQUEST_FOR_REPORT, Summary, Tester};
use crate::{output, passes};

/// The devices that one pass would stand for, and how their test went.
pub struct Trial {
    card: String,
    devices: Vec<String>,
    outcome: Result<LinkReport, Obstacle>,
    /// Why a pass that was earned is not on disk.
    unrecorded: Option<anyhow::Error>,
}

/// Why the self-test could not run.
enum Obstacle {
    Iwarp,
    PortsDown,
    NotChosen,
    Other(anyhow::Error),
}

pub fn run_all(
    supervisor: &Supervisor,
    nics: &[Nic],
    options: &selftest::Options,
) -> Result<Vec<Trial>> {
    let tester = Tester::new(supervisor, options)?;
    let mut chosen = match options.devices().as_slice() {
        [] => None,
        names => Some(tester.test(names)?),
    };
    let kind = |nic: &Nic| (nic.card.clone().unwrap_or_default(), nic.protocol == Protocol::Iwarp);
    let mut nics = nics.to_vec();
    nics.sort_by_key(kind);
    let try_kind = |alike: &[Nic]| {
        let (card, is_iwarp) = kind(&alike[0]);
        let devices = Vec::from_iter(alike.iter().map(|nic| nic.name.clone()));
        let outcome = if is_iwarp {
            Err(Obstacle::Iwarp)
        } else if options.devices().is_empty() {
            test_some_link(&tester, alike)?
        } else {
            let is_of_kind = |link: &mut LinkReport| devices.contains(&link.ends[0].port.nic.name);
            chosen.take_if(is_of_kind).ok_or(Obstacle::NotChosen)
        };
        if let Ok(link) = &outcome {
            let summary = Summary(slice::from_ref(link));
            output::print(format_args!(
                "Self-test {}:\n{summary}{}\n",
                link.place(),
                link.notes()
            ))?;
        }
        Ok(Trial { card, devices, outcome, unrecorded: None })
    };
    nics.chunk_by(|a, b| kind(a) == kind(b)).map(try_kind).collect()
}

/// Tests between the first two ports that are up, or else in loopback on the first.
fn test_some_link(tester: &Tester, alike: &[Nic]) -> Result<Result<LinkReport, Obstacle>> {
    let up = alike.iter().filter(|nic| nic.port_active == Some(true));
    let names = Vec::from_iter(up.take(2).map(|nic| nic.name.clone()));
    let mut outcome = Err(Obstacle::PortsDown);
    for ports in (1..=names.len()).rev() {
        outcome = match tester.test(&names[..ports]) {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            result => result.map_err(Obstacle::Other),
        };
        if outcome.as_ref().is_ok_and(|link| link.conclusion != Conclusion::NoLink) {
            break;
        }
    }
    Ok(outcome)
}

impl Trial {
    fn conclusion(&self) -> Option<Conclusion> {
        self.outcome.as_ref().ok().map(|link| link.conclusion)
    }

    pub fn ensure_no_worse_than_stock(&self) -> Result<()> {
        ensure!(
            self.conclusion() != Some(Conclusion::WorseThanStock),
            "nothing was changed, because this provider fails on {} where stock works. If it is \
             enabled already, run `qedr-rs disable`. {REQUEST_FOR_REPORT}",
            self.devices.join(", ")
        );
        Ok(())
    }

    /// A test that could not run, or could not try everything, is no evidence against a pass.
    pub fn revoke_pass_if_failed(&self) -> Result<()> {
        match self.conclusion() {
            Some(Conclusion::ShortcutsFailed | Conclusion::NoWorseThanStock) => {
                passes::revoke(&self.card)
            }
            _ => Ok(()),
        }
    }

    /// A user who is not root may enable a libibverbs of their own, and then goes without a pass.
    pub fn record_pass_if_earned(&mut self) {
        if self.conclusion() == Some(Conclusion::Passed) {
            self.unrecorded = passes::record(&self.card).err();
        }
    }

    /// Whether programs now get the shortcuts on these devices, why, and what to do if not.
    pub fn describe(&self) -> String {
        let devices = self.devices.join(", ");
        let is_iwarp = matches!(self.outcome, Err(Obstacle::Iwarp));
        let has_pass = passes::is_recorded(&self.card) && !is_iwarp;
        let (why, advice) = self.explanation();
        match (has_pass, self.conclusion()) {
            (true, Some(Conclusion::Passed)) => format!(
                "The shortcuts are on for {devices}: the pass is {}. After a change of firmware, \
                 run `enable` again.",
                passes::path(&self.card).display()
            ),
            (true, _) => format!("The shortcuts stay on for {devices} by an earlier pass: {why}."),
            (false, _) => format!("The shortcuts are off for {devices}, because {why}. {advice}"),
        }
    }

    /// Why this run recorded no pass, and what to do about that.
    fn explanation(&self) -> (String, &'static str) {
        const AGAIN_WITH_LINK: &str =
            "When `qedr-rs doctor` shows a port that is up and has a GID, run `enable` again.";
        let (why, advice) = match (&self.outcome, self.conclusion()) {
            (Err(Obstacle::Iwarp), _) => (
                "the self-test cannot run on iWARP",
                "To try them on one program, set QEDR_RS_DOORBELLS=fast.",
            ),
            (Err(Obstacle::PortsDown), _) => ("no port has a link to test", AGAIN_WITH_LINK),
            (Err(Obstacle::NotChosen), _) => {
                ("--device chose another kind of card", "Run `enable` again without it.")
            }
            (Err(Obstacle::Other(error)), _) => {
                return (format!("the self-test could not run ({error:#})"), AGAIN_WITH_LINK);
            }
            (_, Some(Conclusion::Passed)) => {
                let error = self.unrecorded.as_ref().map(|error| format!(" ({error:#})"));
                return (
                    format!("the pass could not be recorded{}", error.unwrap_or_default()),
                    "Only root can record one. Without it, set QEDR_RS_DOORBELLS=fast.",
                );
            }
            (_, Some(Conclusion::Incomplete)) => (
                "the self-test could not try them all",
                "Mend what `qedr-rs doctor` finds, and run `enable` again.",
            ),
            (_, Some(Conclusion::NoLink)) => ("no SEND got through", AGAIN_WITH_LINK),
            (_, Some(Conclusion::ShortcutsFailed)) => ("they failed", REQUEST_FOR_REPORT),
            _ => ("a check failed", REQUEST_FOR_REPORT),
        };
        (why.into(), advice)
    }
}
