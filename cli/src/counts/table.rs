//! Live counts for a person to read.

use super::Row;
use super::file::{ByName, Device};
use crate::output::printable;

/// Shown only if some process has such sends.
const SMALL: &str = "SMALL NOT INLINE";

/// Each column's title, and whether it holds numbers.
const COLUMNS: [(&str, bool); 13] = [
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
    (SMALL, true),
    ("ERRORS", false),
];

pub fn render(rows: &[Row], shows_rates: bool) -> String {
    let titles = COLUMNS.map(|(title, _)| match title {
        "SENDS" | SMALL | "ERRORS" if shows_rates => format!("{title}/s"),
        _ => title.into(),
    });
    let lines: Vec<_> = [titles].into_iter().chain(rows.iter().map(cells)).collect();
    let has_small = rows.iter().any(|row| row.totals.small_not_inline > 0);
    let shown = (0..COLUMNS.len()).filter(|&column| COLUMNS[column].0 != SMALL || has_small);
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let shown: Vec<_> = shown.map(|column| (column, width(column).unwrap_or(0))).collect();
    let align = |line: &[String; COLUMNS.len()]| {
        let cells = shown.iter().map(|&(column, width)| {
            let (cell, (_, is_number)) = (&line[column], COLUMNS[column]);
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
        amount(totals.small_not_inline.into()),
        list(errors, ", "),
    ]
}

/// Without those that never happened.
fn commonest_first(counts: &ByName) -> Vec<(&str, u64)> {
    let all = counts.iter().map(|(name, &count)| (&**name, count));
    let mut counts: Vec<_> = all.filter(|&(_, count)| count > 0).collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts
}

fn list(items: impl Iterator<Item = String>, separator: &str) -> String {
    items.reduce(|list, item| list + separator + &item).unwrap_or_else(|| "-".into())
}
