//! `cargo xtask bench`. It prints Markdown; docs/performance.md has the method.

#[allow(unsafe_code)]
mod calls;
mod cases;
mod chart;
#[allow(unsafe_code)]
mod floor;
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
use meter::median;
use worker::{Question, Role, Worker};

/// Measure both providers' CPU time, doorbell stores and memory
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    part: Option<Part>,
    /// Only the cases with this in their name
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
    /// Only the loops that real programs run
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
    /// Our time in a process that has one thread.
    alone: Option<f64>,
    stores: Option<Pair>,
}

impl Row {
    fn speedup(&self) -> f64 {
        self.time.stock / self.time.ours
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
        write!(out, "| {name} | {stock:.1} | {ours:.1} | {ratio:.1}× | {alone} | {stores} |")
    }
}

const STOCK: Role = Role { stock: true, live: false, alone: false };
const OURS: Role = Role { stock: false, ..STOCK };

fn start(qedr_rs: &Path, roles: &[Role]) -> Result<Vec<Worker>> {
    roles.iter().map(|role| Worker::start(Command::new(qedr_rs), *role, &[])).collect()
}

/// Each worker's median. They take turns, so that a change in the machine's speed reaches all.
fn ask(workers: &mut [Worker], question: Question, samples: u16) -> Result<Vec<f64>> {
    let mut answers = vec![Vec::new(); workers.len()];
    for _ in 0..samples {
        for (worker, answers) in workers.iter_mut().zip(&mut answers) {
            answers.push(worker.ask(question)?);
        }
    }
    Ok(answers.into_iter().map(median).collect())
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
    let filter = options.filter.as_deref().unwrap_or_default().to_lowercase();
    if let Some(Part::Loops(options)) = &options.part {
        return loops::run(&qedr_rs, options);
    }
    let rows = measure_cases(&qedr_rs, &filter, options.samples)?;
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
    let mut cases: Vec<_> = cases::all().into_iter().enumerate().collect();
    cases.retain(|(_, case)| case.name.to_lowercase().contains(filter));
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name");

    let mut inert = start(qedr_rs, &[STOCK, OURS, Role { alone: true, ..OURS }])?;
    let mut live = start(qedr_rs, &[STOCK, OURS].map(|role| Role { live: true, ..role }))?;
    println!(
        "| Case | Stock, ns | Ours, ns | Ratio | One thread, ns | Ratio | Stock, stores | Ours, stores |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let measure = |(index, case): (usize, Case)| {
        let question = Question::Cost { case: index };
        let timed = if case.variant == Variant::TwoThreads { 2 } else { 3 };
        let times = ask(&mut inert[..timed], question, samples)?;
        // The number of QPs changes no doorbell, and thousands are slow to connect.
        let counted = !matches!(case.work, Work::RoundRobin(_, 65..));
        let stores = counted.then(|| ask(&mut live, question, 1)).transpose()?;
        let row = Row {
            case,
            time: pair(&times),
            alone: times.get(2).copied(),
            stores: stores.as_deref().map(pair),
        };
        println!("{row}");
        Ok(row)
    };
    cases.into_iter().map(measure).collect()
}

fn print_summary(rows: &[&Row]) {
    let figures = |speedup: fn(&Row) -> f64| {
        let logarithms: f64 = rows.iter().map(|row| speedup(row).ln()).sum();
        let least = |wanted: fn(&Case) -> bool| {
            let wanted = rows.iter().filter(|row| wanted(&row.case));
            wanted.map(|row| speedup(row)).fold(f64::MAX, f64::min)
        };
        [(logarithms / rows.len() as f64).exp(), least(Case::is_edpm), least(|_| true)]
    };
    println!("\n| Over the first {} cases | Ratio | One thread |\n|---|--:|--:|", rows.len());
    let names = ["Geometric mean", "Least of the EDPM cases", "Least of all"];
    let ratios = figures(Row::speedup).into_iter().zip(figures(Row::speedup_alone));
    for (name, (ratio, alone)) in names.into_iter().zip(ratios) {
        println!("| {name} | {ratio:.2}× | {alone:.2}× |");
    }
}

fn print_teardown(qedr_rs: &Path) -> Result<()> {
    let mut workers = start(qedr_rs, &[STOCK, OURS])?;
    println!("\n| Destroying a QP with 16 CQEs waiting | Stock, µs | Ours, µs |\n|---|--:|--:|");
    for qps in [1000, 8000] {
        let Pair { stock, ours } = pair(&ask(&mut workers, Question::TeardownCost { qps }, 3)?);
        println!("| Among {qps} | {:.1} | {:.1} |", stock / 1e3, ours / 1e3);
    }
    Ok(())
}

fn print_memory(qedr_rs: &Path) -> Result<()> {
    let mut workers = start(qedr_rs, &[STOCK, OURS])?;
    let mut questions = vec![("Context".to_owned(), Question::ContextBytes)];
    // The worst depths: our ledgers double at 257, and at 368 stock's CQ just fills its pages.
    let qp = |depth| (format!("QP, depth {depth}"), Question::QpBytes { depth });
    let cq = |depth| (format!("CQ, depth {depth}"), Question::CqBytes { depth });
    questions.extend([256, 257, 4096].map(qp).into_iter().chain([256, 368, 4096].map(cq)));
    println!("\n| Memory | Stock, KiB | Ours, KiB | Ours / stock |\n|---|--:|--:|--:|");
    for (name, question) in questions {
        let Pair { stock, ours } = pair(&ask(&mut workers, question, 1)?);
        println!("| {name} | {:.1} | {:.1} | {:.2} |", stock / 1024.0, ours / 1024.0, ours / stock);
    }
    Ok(())
}
