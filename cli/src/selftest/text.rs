//! The report as text, to paste into a bug report.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use strum::IntoEnumIterator;

use super::checks::{Check, Doorbell, Opcode, Verdict};
use super::report::{CheckReport, EndReport, FirstSend, LinkReport, Outcome, Report, Status};
use super::speed::{MESSAGE_BYTES, Timing};
use super::summary::{self, Summary};

/// The provider's counts that the table of checks shows, and their headings.
const COUNTS: [(&str, &str); 3] = [("edpm", "EDPM"), ("ldpm", "LDPM"), ("sq_doorbells", "plain")];

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "qedr-rs {} selftest", self.version)?;
        let module = self.qedr_module.as_ref().map(|version| format!(", qedr.ko {version}"));
        let Self { kernel, architecture, .. } = self;
        let guest = if self.in_guest { ", in the guest of --vm" } else { "" };
        let module = module.unwrap_or_default();
        writeln!(out, "system      Linux {kernel} {architecture}{module}{guest}")?;
        writeln!(out, "libibverbs  {}", self.libibverbs.describe())?;
        for link in self.links.iter().take(1) {
            if let Some(kind) = link.qp_numbers {
                writeln!(out, "kernel      {kind}")?;
            }
            for library in link.ends[0].port.nic.provider.iter().chain(&link.stock_provider) {
                writeln!(out, "provider    {}", library.display())?;
            }
        }
        for (name, value) in &self.settings {
            writeln!(out, "setting     {name}={value}")?;
        }
        self.links.iter().try_for_each(|link| write!(out, "\n{link}"))?;
        writeln!(out, "\nResult: {}", if self.passed { "passed" } else { "FAILED" })?;
        write!(out, "{}", Summary(&self.links))?;
        summary::write_next_step(out, self)
    }
}

impl Display for LinkReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(
            out,
            "link        {}{}",
            self.kind,
            if self.emulated { ", emulated" } else { "" }
        )?;
        for (label, EndReport { port, gid }) in ["this end ", "other end"].iter().zip(&self.ends) {
            write!(out, "{label}   ")?;
            match port.fastlinq {
                true => write!(out, "{}", port.nic),
                false => write!(out, "{}, not a FastLinQ", port.nic.name),
            }?;
            writeln!(out, ", GID index {} ({})", gid.index, gid.kind)?;
        }
        self.write_checks(out)?;
        self.write_opcodes(out)?;
        self.write_latencies(out)?;
        self.write_speed(out)?;
        write!(out, "{}", self.notes())
    }
}

/// What could not be tried on a link, and each failure.
struct Notes<'a>(&'a LinkReport);

impl Display for Notes<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let LinkReport { checks, first_send, .. } = self.0;
        let notes = BTreeSet::from_iter(checks.iter().flat_map(notes));
        if !notes.is_empty() {
            writeln!(out)?;
        }
        notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
        write_failure_to_send(out, first_send)?;
        checks.iter().try_for_each(|check| write_failure(out, check))
    }
}

fn write_row(
    out: &mut Formatter,
    label: impl ToString,
    width: usize,
    entries: impl IntoIterator<Item = impl ToString>,
) -> fmt::Result {
    let entries = entries.into_iter().map(|entry| format!("{:<width$}", entry.to_string()));
    writeln!(out, "{:<22}{}", label.to_string(), String::from_iter(entries).trim_end())
}

fn word(outcome: &Outcome) -> String {
    match outcome.status {
        Status::Passed => "ok",
        Status::NotTried { .. } => "not tried",
        Status::Failed { .. } => "FAILED",
    }
    .into()
}

impl LinkReport {
    pub fn notes(&self) -> impl Display {
        Notes(self)
    }

    /// Such as `between qedr0 and qedr1`.
    pub fn place(&self) -> String {
        match self.ends.each_ref().map(|end| &end.port.nic.name) {
            [one, other] if one == other => format!("in loopback on {one}"),
            [one, other] => format!("between {one} and {other}"),
        }
    }

    fn outcomes(&self, name: Check) -> Option<[&Outcome; 2]> {
        let check = self.checks.iter().find(|check| check.name == name)?;
        Some([&check.ours, &check.stock])
    }

    fn write_checks(&self, out: &mut Formatter) -> fmt::Result {
        if self.checks.is_empty() {
            return Ok(());
        }
        writeln!(out)?;
        let headings = ["qedr-rs", "stock"].into_iter().chain(COUNTS.map(|(_, heading)| heading));
        write_row(out, "Check", 11, headings)?;
        for CheckReport { name, ours, stock, .. } in &self.checks {
            let count = |key| ours.counts.as_ref()?.get(key).map(ToString::to_string);
            let counts = COUNTS.map(|(key, _)| count(key).unwrap_or("-".into()));
            write_row(out, name, 11, [word(ours), word(stock)].into_iter().chain(counts))?;
        }
        Ok(())
    }

    fn write_opcodes(&self, out: &mut Formatter) -> fmt::Result {
        let columns = [Check::PlainDoorbell, Check::Ldpm, Check::Edpm];
        let columns = columns.map(|name| self.outcomes(name).map(|[ours, _]| ours));
        if columns.iter().flatten().all(|outcome| outcome.opcodes.is_empty()) {
            return Ok(());
        }
        writeln!(out)?;
        write_row(out, "Requests checked", 16, Doorbell::iter())?;
        for opcode in Opcode::iter() {
            let entries = Doorbell::iter().zip(columns).map(|(doorbell, outcome)| {
                let Some(outcome) = outcome.filter(|_| doorbell.carries(opcode)) else {
                    return "-".into();
                };
                let cell = outcome.opcodes.iter().find(|cell| cell.opcode == opcode);
                match cell.map(|cell| &cell.verdict) {
                    Some(Verdict::Passed { requests }) => format!("{requests} ok"),
                    Some(Verdict::Refused) => "refused".into(),
                    Some(Verdict::NotTried { .. }) => "not tried".into(),
                    Some(Verdict::Failed { .. }) => "FAILED".into(),
                    None => word(outcome),
                }
            });
            write_row(out, opcode, 16, entries)?;
        }
        Ok(())
    }

    fn write_latencies(&self, out: &mut Formatter) -> fmt::Result {
        let Some(outcomes) = self.outcomes(Check::Latency) else { return Ok(()) };
        let columns = outcomes.map(|outcome| &outcome.latencies);
        let Some(messages) = columns.iter().find(|times| !times.is_empty()) else { return Ok(()) };
        writeln!(out, "\nSignalled SENDs: half a round trip in µs, median and (99th percentile)")?;
        write_row(out, "", 22, ["qedr-rs", "stock"])?;
        for (index, message) in messages.iter().enumerate() {
            let how = if message.is_inline { ", inline" } else { "" };
            let times = columns.map(|column| match column.get(index) {
                Some(time) => format!("{:.2} ({:.2})", time.median_us, time.p99_us),
                None => "-".into(),
            });
            write_row(out, format!("{} bytes{how}", message.length), 22, times)?;
        }
        Ok(())
    }

    fn write_speed(&self, out: &mut Formatter) -> fmt::Result {
        if let Some(speed) = &self.speed {
            writeln!(
                out,
                "\nOne SEND of {MESSAGE_BYTES} bytes: half a round trip in µs, median of {} rounds \
                 and (their range)",
                speed.rounds
            )?;
            for Timing { case, median_us, least_us, most_us } in &speed.timings {
                writeln!(out, "{case:<30}{median_us:.2} ({least_us:.2} to {most_us:.2})")?;
            }
        }
        if self.emulated && self.outcomes(Check::Latency).is_some() {
            writeln!(out, "These times are the emulator's, and say nothing about a NIC.")?;
        }
        Ok(())
    }
}

fn notes(CheckReport { name, ours, stock, .. }: &CheckReport) -> Vec<String> {
    let mut notes = Vec::new();
    for cell in &ours.opcodes {
        match &cell.verdict {
            Verdict::NotTried { reason } => notes.push(format!("Could not try {reason}.")),
            Verdict::Refused => notes.push(
                "The receiver refused to invalidate a user's key, so SEND_WITH_INV's data was not \
                 checked."
                    .into(),
            ),
            Verdict::Passed { .. } | Verdict::Failed { .. } => {}
        }
    }
    notes.extend(match (&ours.status, &stock.status) {
        (Status::NotTried { reason }, _) => Some(match name {
            Check::Ldpm => format!("Could not try {}: {reason}.", Doorbell::Ldpm),
            Check::Edpm => format!("Could not try {}: {reason}.", Doorbell::Edpm),
            _ => format!("Could not try {name}: {reason}."),
        }),
        (_, Status::NotTried { reason }) => Some(format!("Stock provider: {reason}.")),
        (Status::Passed, Status::Failed { reason }) => {
            Some(format!("Stock provider: {name}: {reason}."))
        }
        _ => None,
    });
    notes
}

fn write_failure_to_send(out: &mut Formatter, first_send: &FirstSend) -> fmt::Result {
    let Status::Failed { reason } = &first_send.ours.status else { return Ok(()) };
    writeln!(out, "\nFAILED: the ports cannot exchange a plain SEND: {reason}.")?;
    match &first_send.stock.status {
        Status::Failed { reason } => {
            writeln!(out, "  They cannot on the stock provider either: {reason}.")
        }
        _ => writeln!(out, "  They can on the stock provider, so the fault is ours."),
    }
}

fn write_failure(out: &mut Formatter, check: &CheckReport) -> fmt::Result {
    let Status::Failed { reason } = &check.ours.status else { return Ok(()) };
    writeln!(out, "\nFAILED: {}, {}: {reason}.", check.name, check.name.describe().0)?;
    writeln!(out, "  The inference: {}.", check.inference)?;
    match &check.stock.status {
        Status::Passed => match check.name.beyond_stock() {
            Some(task) => writeln!(
                out,
                "  Stock cannot {task} either. It passes the rest, so the link is good."
            ),
            None => writeln!(out, "  Stock passes, so the link is good and the fault is ours."),
        },
        Status::Failed { reason } => {
            writeln!(
                out,
                "  Stock fails too, so suspect the link, the card or the system: {reason}."
            )
        }
        Status::NotTried { .. } => writeln!(out, "  Stock could not be tried."),
    }?;
    match &check.avoided_by {
        Some(settings) => writeln!(out, "  {settings} avoids it: with that, the check passed."),
        None => writeln!(out, "  No setting avoids it."),
    }
}
