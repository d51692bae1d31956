//! The end of the report: what the results mean, in plain words, and what to do next.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;

use super::checks::Check;
use super::conclusion::Conclusion;
use super::report::{LinkReport, Report, Status};

/// Every result on a card is news, so this is asked after a pass too.
pub const REQUEST_FOR_REPORT: &str = "Please put the output of `qedr-rs selftest --json` in an \
                                      issue of this project, with the template \"Self-test report\".";

/// What passed on these links, what did not, and what was gained on the first.
pub struct Summary<'a>(pub &'a [LinkReport]);

impl Summary<'_> {
    /// The checks whose status on our provider is as wanted, on any link.
    fn names(&self, is_wanted: impl Fn(&Status) -> bool) -> Vec<String> {
        let all = self.0.iter().flat_map(|link| &link.checks);
        let wanted = Vec::from_iter(all.filter(|it| is_wanted(&it.ours.status)).map(|it| it.name));
        let in_order = Check::value_variants().iter().filter(|check| wanted.contains(check));
        in_order.map(Check::to_string).collect()
    }

    fn gains(&self) -> Vec<String> {
        let Some(link) = self.0.first() else { return Vec::new() };
        let reason = match &link.speed {
            None => "Nothing was timed.",
            Some(_) if link.emulated => "The NIC is a model, so no conclusion is drawn from times.",
            Some(_) if link.conclusion.is_failure() => "Times do not count while a check fails.",
            Some(speed) if speed.comparisons.is_empty() => "There was nothing to compare with.",
            Some(speed) => return speed.comparisons.iter().map(|it| it.in_words()).collect(),
        };
        vec![reason.into()]
    }
}

impl Display for Summary<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let checks = || self.0.iter().flat_map(|link| &link.checks);
        let passed = checks().filter(|check| check.ours.has_passed()).count();
        let total = self.0.len() * Check::value_variants().len();
        write_lines(out, "Passed", [format!("{passed} of {total} checks.")])?;
        let failed = self.names(|status| matches!(status, Status::Failed { .. }));
        let not_tried = self.names(|status| matches!(status, Status::NotTried { .. }));
        let listed = |names: Vec<_>| (!names.is_empty()).then(|| names.join(", ") + ".");
        write_lines(out, "Failed", listed(failed))?;
        let left_out = total - checks().count();
        let left_out = (left_out > 0).then(|| format!("{left_out} checks were not run."));
        write_lines(out, "Not tried", listed(not_tried).into_iter().chain(left_out))?;
        write_lines(out, "Gained", self.gains())?;
        let worst = self.0.iter().map(|link| link.conclusion).max();
        write_lines(out, "Verdict", worst.map(meaning))
    }
}

fn meaning(conclusion: Conclusion) -> &'static str {
    match conclusion {
        Conclusion::Passed => "The provider works here, and so does every shortcut.",
        Conclusion::Incomplete => {
            "Nothing failed, but too little was tried to trust the shortcuts."
        }
        Conclusion::NoLink => "The ports do not reach each other, so nothing is known yet.",
        Conclusion::ShortcutsFailed => {
            "The shortcuts are not safe here. The checks that failed pass with stock's doorbells."
        }
        Conclusion::NoWorseThanStock => {
            "A check fails, but none shows that stock does better than this provider with stock's \
             doorbells."
        }
        Conclusion::WorseThanStock => {
            "Do not use this provider here. Even with stock's doorbells it fails where stock works."
        }
    }
}

pub fn write_next_step(out: &mut Formatter, report: &Report) -> fmt::Result {
    let Some(link) = report.links.iter().find(|link| link.conclusion == report.conclusion) else {
        return Ok(());
    };
    let step = match report.conclusion {
        Conclusion::Passed if link.emulated => {
            "On a host with a card, run `qedr-rs selftest` and then `sudo qedr-rs enable`.".into()
        }
        Conclusion::Passed => {
            "`sudo qedr-rs enable` makes this provider the default, with the shortcuts.".into()
        }
        Conclusion::Incomplete if link.checks.len() < Check::value_variants().len() => {
            "`qedr-rs selftest` without --check runs every check.".into()
        }
        Conclusion::Incomplete => {
            "`qedr-rs doctor` shows the devices and settings. Or `sudo qedr-rs enable` tests again \
             with no settings."
                .into()
        }
        Conclusion::NoLink => format!(
            "Choose ports that reach each other with --device and --gid-index. One port is enough \
             for a test in loopback: `qedr-rs selftest --device {}`.",
            link.ends[0].port.nic.name
        ),
        Conclusion::ShortcutsFailed | Conclusion::NoWorseThanStock => {
            "`sudo qedr-rs enable` makes this provider the default, without the shortcuts.".into()
        }
        Conclusion::WorseThanStock => {
            "Stay with stock. If you have enabled this provider, run `sudo qedr-rs disable`.".into()
        }
    };
    let is_news = !link.emulated && report.conclusion != Conclusion::Incomplete;
    write_lines(out, "Next", [&*step].into_iter().chain(is_news.then_some(REQUEST_FOR_REPORT)))
}

/// Only the first line has the label.
fn write_lines(
    out: &mut Formatter,
    label: &str,
    lines: impl IntoIterator<Item = impl Display>,
) -> fmt::Result {
    let mut label = format!("{label}:");
    lines
        .into_iter()
        .try_for_each(|line| writeln!(out, "  {:<11}{line}", std::mem::take(&mut label)))
}
