//! Live counts for a person to read.

use super::Row;
use super::file::{ByName, Device};

/// Each column's title, and whether it holds numbers.
const COLUMNS: [(&str, bool); 12] = [
    ("PID", true),
    ("PROGRAM", false),
    ("STATE", false),
    ("DEVICE", false),
    ("QPS", true),
    ("CQS", true),
    ("SENDS", true),
    ("EDPM", true),
    ("LDPM", true),
    ("PLAIN", true),
    ("WHY PLAIN", false),
    ("ERRORS", false),
];

pub fn render(rows: &[Row], shows_rates: bool) -> String {
    let titles = COLUMNS.map(|(title, _)| match title {
        "SENDS" | "ERRORS" if shows_rates => format!("{title}/s"),
        _ => title.into(),
    });
    let lines: Vec<_> = [titles].into_iter().chain(rows.iter().map(cells)).collect();
    let widths: [_; COLUMNS.len()] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let align = |line: &[String; COLUMNS.len()]| {
        let cells = line.iter().zip(widths).zip(COLUMNS).map(|((cell, width), (_, is_number))| {
            if is_number { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    lines.iter().map(align).collect()
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    let Row { process, totals, recent } = row;
    let totals = recent.as_ref().map_or(totals, |recent| &recent.added);
    let amount = |count: u128| match recent {
        // Rounded up, so that one error in a long interval still shows.
        Some(recent) => (count as f64 / recent.seconds).ceil().to_string(),
        None => count.to_string(),
    };
    let plain: u128 = totals.plain.values().copied().map(u128::from).sum();
    let sends = u128::from(totals.edpm) + u128::from(totals.ldpm) + plain;
    let share = |part: u128| match sends {
        0 => "-".into(),
        _ => format!("{:.1}%", 100.0 * part as f64 / sends as f64),
    };
    let errors = commonest_first(&totals.errors);
    let errors = errors.iter().map(|&(status, count)| format!("{} {status}", amount(count.into())));
    let state = if process.live { "live" } else { "ended" };
    let total = |of: fn(&Device) -> u64| process.devices.iter().map(of).sum::<u64>().to_string();
    [
        process.pid.to_string(),
        printable(&process.program),
        if process.incomplete { format!("{state},incomplete") } else { state.into() },
        list(process.devices.iter().map(|device| printable(&device.name)), ","),
        total(|device| device.qps),
        total(|device| device.cqs),
        amount(sends),
        share(totals.edpm.into()),
        share(totals.ldpm.into()),
        share(plain),
        commonest_first(&totals.plain).first().map_or("-", |(reason, _)| reason).into(),
        list(errors, ", "),
    ]
}

/// Without those that never happened.
fn commonest_first(counts: &ByName) -> Vec<(&'static str, u64)> {
    let mut counts: Vec<_> = counts.clone().into_iter().filter(|&(_, count)| count > 0).collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts
}

fn list(items: impl Iterator<Item = String>, separator: &str) -> String {
    items.reduce(|list, item| list + separator + &item).unwrap_or_else(|| "-".into())
}

/// Another user's program must not be able to send commands to this terminal.
fn printable(name: &str) -> String {
    name.replace(char::is_control, "?")
}
