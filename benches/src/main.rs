//! `cargo xtask bench`. It prints Markdown; docs/performance.md has the method.

#[allow(unsafe_code)]
mod calls;
mod cases;
mod chart;
mod contenders;
#[allow(unsafe_code)]
mod control;
#[allow(unsafe_code)]
mod floor;
#[allow(unsafe_code)]
mod kernel;
mod loops;
#[allow(unsafe_code)]
mod memory;
mod meter;
mod peer;
mod teardown;
mod worker;
#[allow(unsafe_code)]
mod workload;

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cases::{Case, Variant, Work};
use clap::Parser;
use contenders::{Contenders, SHORTCUTS_NEED_A_PASS};
use loops::tables::{geometric_mean, least};
use worker::{Provider, Question, Role};

/// Measure both providers' CPU time, doorbell stores and memory
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    part: Option<Part>,
    /// Only the case with this name, or the cases with this in their name
    filter: Option<String>,
    /// Samples of each case from each provider
    #[arg(long, default_value_t = 101, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Also draw the headline cases in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

#[derive(clap::Subcommand)]
enum Part {
    /// Only the loops that real programs run, the wake-ups and the control verbs
    Loops(loops::Options),
}

#[derive(Clone, Copy)]
struct Pair {
    stock: f64,
    ours: f64,
}

struct Row {
    case: Case,
    time: Pair,
    with_stock_doorbells: f64,
    /// Our time in a process that has one thread.
    alone: Option<f64>,
    stores: Option<Pair>,
}

impl Row {
    fn speedup(&self) -> f64 {
        self.time.stock / self.time.ours
    }

    fn speedup_with_stock_doorbells(&self) -> f64 {
        self.time.stock / self.with_stock_doorbells
    }

    fn speedup_alone(&self) -> f64 {
        self.time.stock / self.alone.unwrap_or(self.time.ours)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pair { stock, ours } = self.time;
        let alone =
            self.alone.map_or("|".into(), |ns| format!("{ns:.1} | {:.1}×", self.speedup_alone()));
        let stores = self.stores.map_or("|".into(), |s| format!("{:.2} | {:.2}", s.stock, s.ours));
        let (name, ratio) = (self.case.name, self.speedup());
        let plain = format!(
            "{:.1} | {:.1}×",
            self.with_stock_doorbells,
            self.speedup_with_stock_doorbells()
        );
        write!(
            out,
            "| {name} | {stock:.1} | {ours:.1} | {ratio:.1}× | {plain} | {alone} | {stores} |"
        )
    }
}

const STOCK: Role = Role::of(Provider::Stock);
const OURS: Role = Role::of(Provider::Shortcuts);

fn start(qedr_rs: &Path, roles: &[Role]) -> Result<Contenders> {
    let mut all = Contenders::NONE;
    roles.iter().try_for_each(|role| all.add("", Command::new(qedr_rs), *role))?;
    Ok(all)
}

fn pair(answers: &[f64]) -> Pair {
    Pair { stock: answers[0], ours: answers[1] }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(role) = &options.worker {
        return worker::serve(serde_json::from_str(role)?);
    }
    let qedr_rs = std::env::current_exe()?.with_file_name("qedr-rs");
    let filter = options.filter.as_deref().unwrap_or_default();
    if let Some(Part::Loops(options)) = &options.part {
        return loops::run(&qedr_rs, options);
    }
    let rows = measure_cases(&qedr_rs, filter, options.samples)?;
    let headline: Vec<_> = rows.iter().filter(|row| row.case.is_headline()).collect();
    if options.filter.is_none() {
        print_summary(&headline);
        loops::run(&qedr_rs, &loops::Options::default())?;
        print_teardown(&qedr_rs)?;
        println!("\n| Floor | ns |\n|---|--:|");
        floor::all().iter().for_each(|(name, cost)| println!("| {name} | {cost:.1} |"));
        print_memory(&qedr_rs)?;
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&headline)).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

fn measure_cases(qedr_rs: &Path, filter: &str, samples: u16) -> Result<Vec<Row>> {
    let cases = cases::matching(filter);
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name");

    let mut inert = start(
        qedr_rs,
        &[STOCK, OURS, Role::of(Provider::StockDoorbells), Role { alone: true, ..OURS }],
    )?;
    let mut threaded = Contenders::start(qedr_rs)?;
    let mut live = start(qedr_rs, &[STOCK, OURS].map(|role| Role { live: true, ..role }))?;
    println!(
        "{SHORTCUTS_NEED_A_PASS}\n\n\
         | Case | Stock, ns | Shortcuts, ns | Ratio | Stock's doorbells, ns | Ratio \
         | Shortcuts in one thread, ns | Ratio | Stock, stores | Shortcuts, stores |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    let measure = |(index, case): (usize, Case)| {
        let question = Question::Cost { case: index };
        let workers = if case.variant == Variant::TwoThreads { &mut threaded } else { &mut inert };
        let times = workers.measure(question, samples)?;
        // The number of QPs changes no doorbell, and thousands are slow to connect.
        let counted = !matches!(case.work, Work::RoundRobin(_, 65..));
        let stores = counted.then(|| live.ask_in_turn(question)).transpose()?;
        let row = Row {
            case,
            time: pair(&times),
            with_stock_doorbells: times[2],
            alone: times.get(3).copied(),
            stores: stores.as_deref().map(pair),
        };
        println!("{row}");
        Ok(row)
    };
    cases.into_iter().map(measure).collect()
}

fn print_summary(rows: &[&Row]) {
    let figures = |speedup: fn(&Row) -> f64| {
        let ratios = |wanted: fn(&Case) -> bool| {
            rows.iter().filter(|row| wanted(&row.case)).map(|row| speedup(row)).collect()
        };
        [geometric_mean(ratios(|_| true)), least(ratios(Case::is_edpm)), least(ratios(|_| true))]
    };
    println!(
        "\n| Over the first {} cases | Shortcuts | Stock's doorbells \
         | Shortcuts in one thread |\n|---|--:|--:|--:|",
        rows.len()
    );
    let names = ["Geometric mean", "Least of the EDPM cases", "Least of all"];
    let columns =
        [Row::speedup, Row::speedup_with_stock_doorbells, Row::speedup_alone].map(figures);
    for (index, name) in names.into_iter().enumerate() {
        println!("| {name} | {} |", columns.map(|it| format!("{:.2}×", it[index])).join(" | "));
    }
}

fn print_teardown(qedr_rs: &Path) -> Result<()> {
    let mut workers = Contenders::start(qedr_rs)?;
    println!(
        "\n| Destroying a QP with 16 CQEs waiting | Stock, µs | Shortcuts, µs \
         | Stock's doorbells, µs |\n|---|--:|--:|--:|"
    );
    for qps in [1000, 8000] {
        let times = workers.measure(Question::TeardownCost { qps }, 3)?;
        let cells = Vec::from_iter(times.iter().map(|time| format!("{:.1}", time / 1e3)));
        println!("| Among {qps} | {} |", cells.join(" | "));
    }
    Ok(())
}

fn print_memory(qedr_rs: &Path) -> Result<()> {
    let mut workers = Contenders::start(qedr_rs)?;
    let mut questions = vec![("Context".to_owned(), Question::ContextBytes)];
    // The worst depths: our ledgers double at 257, and at 368 stock's CQ just fills its pages.
    let qp = |depth| (format!("QP, depth {depth}"), Question::QpBytes { depth });
    let cq = |depth| (format!("CQ, depth {depth}"), Question::CqBytes { depth });
    questions.extend([256, 257, 4096].map(qp).into_iter().chain([256, 368, 4096].map(cq)));
    println!(
        "\n| Memory | Stock, KiB | Shortcuts, KiB | Of stock's | Stock's doorbells, KiB \
         | Of stock's |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, question) in questions {
        let bytes: Vec<f64> = workers.ask_in_turn(question)?;
        let cells = |ours: f64| format!("{:.1} | {:.2}", ours / 1024.0, ours / bytes[0]);
        println!(
            "| {name} | {:.1} | {} | {} |",
            bytes[0] / 1024.0,
            cells(bytes[1]),
            cells(bytes[2])
        );
    }
    Ok(())
}
