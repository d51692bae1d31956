//! The self-test's result, as text to paste into a bug report.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::{env, fs};

use anyhow::Result;
use strum::IntoEnumIterator;

use super::checks::{Cell, Doorbell, Opcode, Verdict};
use super::end::Round;
use crate::libibverbs::Libibverbs;

pub struct Report {
    pub libibverbs: Libibverbs,
    pub two_hosts: bool,
    pub plain: Round,
    pub dpm: Result<Round>,
    /// For comparison only: it cannot fail the test.
    pub stock: Result<Round>,
}

fn failures(round: &Round) -> impl Iterator<Item = String> {
    let describe =
        |cell: &Cell| Some(format!("{} by {}, {}", cell.opcode, cell.doorbell, cell.failure()?));
    round.cells.iter().filter_map(describe)
}

fn troubles(round: &Result<Round>) -> Vec<String> {
    round
        .as_ref()
        .map_or_else(|error| vec![format!("{error:#}")], |round| failures(round).collect())
}

impl Report {
    pub fn has_failed(&self) -> bool {
        !self.our_failures().is_empty()
    }

    fn our_failures(&self) -> Vec<String> {
        failures(&self.plain).chain(troubles(&self.dpm)).collect()
    }

    fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.plain.cells.iter().chain(self.dpm.iter().flat_map(|round| &round.cells))
    }

    fn is_emulated(&self) -> bool {
        self.plain.ends.iter().any(|end| end.is_emulated)
    }

    fn write_setting(&self, out: &mut Formatter) -> fmt::Result {
        let [near, far] = &self.plain.ends;
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        writeln!(out, "qedr-rs {} selftest", env!("CARGO_PKG_VERSION"))?;
        writeln!(out, "system      Linux {} {}", kernel.trim(), env::consts::ARCH)?;
        writeln!(out, "libibverbs  {}", self.libibverbs.describe())?;
        for round in [&self.plain].into_iter().chain(&self.stock) {
            let path = round.ends[0].nic.provider.clone().unwrap_or_default();
            writeln!(out, "provider    {}", path.display())?;
        }
        if let Ok(setting) = env::var("QEDR_RS_DOORBELLS") {
            writeln!(out, "setting     QEDR_RS_DOORBELLS={setting}")?;
        }
        let link = match () {
            () if self.two_hosts => "two hosts",
            () if near.gid == far.gid => "loopback",
            () => "two ports",
        };
        writeln!(out, "link        {link}{}", if self.is_emulated() { ", emulated" } else { "" })?;
        for (label, end) in [("this end ", near), ("other end", far)] {
            let index = end.nic.gid_index.unwrap_or_default();
            writeln!(out, "{label}   {}, GID index {index}", end.nic)?;
        }
        Ok(())
    }

    fn write_matrix(&self, out: &mut Formatter) -> fmt::Result {
        let mut row = |label: String, entry: &dyn Fn(Doorbell) -> String| {
            let entries: String = Doorbell::iter().map(|d| format!("{:<16}", entry(d))).collect();
            writeln!(out, "{label:<22}{}", entries.trim_end())
        };
        row("Requests checked".into(), &|doorbell| doorbell.to_string())?;
        for opcode in Opcode::iter() {
            row(opcode.to_string(), &|doorbell| {
                let cell = self.cells().find(|c| (c.opcode, c.doorbell) == (opcode, doorbell));
                match cell.map(|cell| &cell.verdict) {
                    Some(Verdict::Passed { requests }) => format!("{requests} ok"),
                    Some(Verdict::Refused) => "refused".into(),
                    Some(Verdict::NotTried(_)) => "not tried".into(),
                    Some(Verdict::Failed(_)) => "FAILED".into(),
                    None => "-".into(),
                }
            })?;
        }
        Ok(())
    }

    fn write_latencies(&self, out: &mut Formatter) -> fmt::Result {
        let [ours, stock] = [&self.dpm, &self.stock]
            .map(|round| round.as_ref().map_or(&[][..], |round| &round.latencies));
        let messages = if ours.is_empty() { stock } else { ours };
        if messages.is_empty() {
            return Ok(());
        }
        writeln!(out, "\nSEND latency: half a round trip in µs, median and (99th percentile)")?;
        writeln!(out, "{:<22}{:<20}stock", "", "qedr-rs")?;
        for (index, message) in messages.iter().enumerate() {
            let how = if message.is_inline { ", inline" } else { "" };
            let [ours, stock] = [ours, stock].map(|column| match column.get(index) {
                Some(time) => format!("{:.2} ({:.2})", time.median_us, time.p99_us),
                None => "-".into(),
            });
            writeln!(out, "{:<22}{ours:<20}{stock}", format!("{} bytes{how}", message.length))?;
        }
        if self.is_emulated() {
            writeln!(out, "These times are the emulator's, and say nothing about a NIC.")?;
        }
        Ok(())
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let ours = self.cells().filter_map(|cell| match &cell.verdict {
            Verdict::NotTried(reason) => Some(format!("Could not try {reason}.")),
            Verdict::Refused => Some(
                "The receiver refused to invalidate a user's key, so SEND_WITH_INV's data was not \
                 checked."
                    .into(),
            ),
            _ => None,
        });
        let stock = troubles(&self.stock).into_iter().map(|why| format!("Stock provider: {why}."));
        let failures = self.our_failures().into_iter().map(|why| format!("FAILED: {why}."));
        ours.collect::<BTreeSet<_>>().into_iter().chain(stock).chain(failures)
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.write_setting(out)?;
        writeln!(out)?;
        self.write_matrix(out)?;
        self.write_latencies(out)?;
        writeln!(out)?;
        self.notes().try_for_each(|note| writeln!(out, "{note}"))?;
        writeln!(out, "Result: {}", if self.has_failed() { "FAILED" } else { "passed" })
    }
}
