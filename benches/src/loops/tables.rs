//! Prints what the contenders measured, as Markdown. Each row has a figure for each contender.

use qedr_tests::Tally;
use qedr_tests::loops::{Counts, Loop};

use super::contention::Contention;
use crate::kernel::Cost;

fn print_header(first: &str, columns: impl IntoIterator<Item = String>) {
    let columns = Vec::from_iter(columns);
    println!("\n| {first} | {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len()));
}

fn print_row(first: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {first} | {} |", Vec::from_iter(cells).join(" | "));
}

/// One cell with a figure of every contender.
fn cell<T>(all: &[T], decimals: usize, figure: impl Fn(&T) -> f64) -> String {
    Vec::from_iter(all.iter().map(|it| format!("{:.decimals$}", figure(it)))).join(", ")
}

pub fn print_times(title: &str, names: &[String], rows: &[(Loop, Vec<f64>)]) {
    let columns = |name| [format!("{name}, ns"), "Saved, ns".into(), "Ratio".into()];
    print_header(
        title,
        [format!("{}, ns", names[0])].into_iter().chain(names[1..].iter().flat_map(columns)),
    );
    for (shape, times) in rows {
        let stock = times[0];
        let cells = |ours: &f64| {
            [format!("{ours:.1}"), format!("{:.1}", stock - ours), format!("{:.2}×", stock / ours)]
        };
        let first = format!("`{}`: {}", shape.name, shape.description);
        print_row(
            &first,
            [format!("{stock:.1}")].into_iter().chain(times[1..].iter().flat_map(cells)),
        );
    }
    let print_summary = |first: &str, rows: &[&(Loop, Vec<f64>)], of: fn(Vec<f64>) -> f64| {
        let ratios = |index: usize| rows.iter().map(|(_, times)| times[0] / times[index]).collect();
        let cells = |index| [String::new(), String::new(), format!("{:.2}×", of(ratios(index)))];
        print_row(first, [String::new()].into_iter().chain((1..names.len()).flat_map(cells)));
    };
    let all = Vec::from_iter(rows);
    let with_reply = Vec::from_iter(rows.iter().filter(|(shape, _)| shape.has_reply()));
    if all.len() > 1 {
        print_summary("Geometric mean", &all, geometric_mean);
        print_summary("Least", &all, least);
    }
    if (1..all.len()).contains(&with_reply.len()) {
        print_summary("Least of the loops with a reply", &with_reply, least);
    }
}

pub fn geometric_mean(ratios: Vec<f64>) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

pub fn least(ratios: Vec<f64>) -> f64 {
    ratios.into_iter().fold(f64::MAX, f64::min)
}

pub fn print_instructions_header(names: &[String]) {
    let columns = ["Poll", "Send", "Receive", "Event and arming", "All", "Fences", "By burst, %"];
    print_header(&format!("Instructions: {}", names.join(", ")), columns.map(String::from));
}

pub fn print_instructions(shape: &Loop, counts: &[Counts], tallies: &[Tally]) {
    let by_verb = (0..4).map(|verb| cell(counts, 0, |it| it.by_verb[verb]));
    let bursts = |it: &Tally| 100.0 * (it.edpm + it.ldpm) as f64 / it.sends.max(1) as f64;
    let totals = [
        cell(counts, 0, Counts::instructions),
        cell(counts, 2, |it| it.fences),
        cell(tallies, 0, bursts),
    ];
    print_row(&format!("`{}`", shape.name), by_verb.chain(totals));
}

pub fn print_control(names: &[String], rows: &[(String, Vec<Cost>)]) {
    let columns = ["µs", "Of stock's", "Kernel commands"].map(String::from);
    print_header(&format!("Control verbs: {}", names.join(", ")), columns);
    for (first, costs) in rows {
        let cells = [
            cell(costs, 1, |it| it.nanoseconds / 1e3),
            cell(costs, 2, |it| it.nanoseconds / costs[0].nanoseconds),
            cell(costs, 0, |it| it.commands),
        ];
        print_row(first, cells);
    }
}

pub fn print_contention(names: &[String], all: &[Contention]) {
    let columns = ["Messages a µs", "Of stock's", "A poll's 99.9th percentile, ns", "Of stock's"];
    print_header("Two posters and a poller on one CQ", columns.map(String::from));
    for (name, one) in names.iter().zip(all) {
        let (rate, tail) = (one.messages_per_microsecond, one.slow_poll_nanoseconds);
        print_row(
            name,
            [
                format!("{rate:.1}"),
                format!("{:.2}×", rate / all[0].messages_per_microsecond),
                format!("{tail:.0}"),
                format!("{:.2}×", tail / all[0].slow_poll_nanoseconds),
            ],
        );
    }
}
