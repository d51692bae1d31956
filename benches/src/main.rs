//! `cargo xtask bench`. It prints Markdown; docs/performance.md has the method.

#[allow(unsafe_code)]
mod calls;
mod cases;
mod chart;
#[allow(unsafe_code)]
mod floor;
#[allow(unsafe_code)]
mod memory;
mod meter;
#[allow(unsafe_code)]
mod nic;
mod worker;
#[allow(unsafe_code)]
mod workload;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cases::{Case, Work};
use clap::Parser;
use meter::median;
use worker::{Question, Role, Worker};

/// Measure both providers' CPU time, doorbell stores and memory
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Only the cases with this in their name
    filter: Option<String>,
    /// Samples of each case from each provider
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Also draw the headline cases in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

#[derive(Clone, Copy)]
struct Pair {
    stock: f64,
    ours: f64,
}

struct Row {
    case: Case,
    time: Pair,
    stores: Option<Pair>,
}

impl Row {
    fn speedup(&self) -> f64 {
        self.time.stock / self.time.ours
    }
}

/// The stock provider's worker, then ours.
struct Workers([Worker; 2]);

impl Workers {
    fn start(qedr_rs: &Path, live: bool) -> Result<Self> {
        let start = |stock| Worker::start(qedr_rs, Role { stock, live });
        Ok(Self([start(true)?, start(false)?]))
    }

    /// They take turns, so that a change in the machine's speed reaches both.
    fn ask(&mut self, question: Question, samples: u16) -> Result<Pair> {
        let [stock, ours] = &mut self.0;
        let turn = |_| Ok((stock.ask(question)?, ours.ask(question)?));
        let (stock, ours) = (0..samples).map(turn).collect::<Result<_>>()?;
        Ok(Pair { stock: median(stock), ours: median(ours) })
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(role) = &options.worker {
        return worker::serve(serde_json::from_str(role)?);
    }
    let qedr_rs = std::env::current_exe()?.with_file_name("qedr-rs");
    let rows = measure_cases(&qedr_rs, &options)?;
    let headline: Vec<_> = rows.iter().filter(|row| row.case.is_headline()).collect();
    if options.filter.is_none() {
        print_summary(&headline);
        println!("\n| Floor | ns |\n|---|--:|");
        floor::all().iter().for_each(|(name, cost)| println!("| {name} | {cost:.1} |"));
        print_memory(&qedr_rs)?;
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&headline)).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

fn measure_cases(qedr_rs: &Path, options: &Options) -> Result<Vec<Row>> {
    let filter = options.filter.as_deref().unwrap_or_default().to_lowercase();
    let mut cases: Vec<_> = cases::all().into_iter().enumerate().collect();
    cases.retain(|(_, case)| case.name.to_lowercase().contains(&filter));
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name");

    let (mut inert, mut live) = (Workers::start(qedr_rs, false)?, Workers::start(qedr_rs, true)?);
    println!("| Case | Stock, ns | Ours, ns | Ratio | Stock, stores | Ours, stores |");
    println!("|---|--:|--:|--:|--:|--:|");
    let measure = |(index, case): (usize, Case)| {
        let question = Question::Cost { case: index };
        let time = inert.ask(question, options.samples)?;
        // The number of QPs changes no doorbell, and thousands are slow to connect.
        let counted = !matches!(case.work, Work::RoundRobin(_, 65..));
        let row = Row { case, time, stores: counted.then(|| live.ask(question, 1)).transpose()? };
        let stores = row.stores.map_or("|".into(), |s| format!("{:.2} | {:.2}", s.stock, s.ours));
        let Pair { stock, ours } = time;
        println!("| {} | {stock:.1} | {ours:.1} | {:.1}× | {stores} |", case.name, row.speedup());
        Ok(row)
    };
    cases.into_iter().map(measure).collect()
}

fn print_summary(rows: &[&Row]) {
    let mean = (rows.iter().map(|row| row.speedup().ln()).sum::<f64>() / rows.len() as f64).exp();
    let least = |wanted: fn(&Case) -> bool| {
        rows.iter()
            .filter(|row| wanted(&row.case))
            .map(|row| row.speedup())
            .fold(f64::MAX, f64::min)
    };
    println!("\n| Over the first {} cases | Ratio | Target |\n|---|--:|--:|", rows.len());
    let figures = [
        ("Geometric mean", mean, 3.0),
        ("Least of the EDPM cases", least(Case::is_edpm), 3.0),
        ("Least of all", least(|_| true), 1.3),
    ];
    for (name, ratio, target) in figures {
        let verdict = if ratio >= target { "met" } else { "MISSED" };
        println!("| {name} | {ratio:.2}× | {target}×, {verdict} |");
    }
}

fn print_memory(qedr_rs: &Path) -> Result<()> {
    let mut workers = Workers::start(qedr_rs, false)?;
    let mut questions = vec![("Context".to_owned(), Question::ContextBytes)];
    // The worst depths: our ledgers double at 257, and at 383 the slack adds a fourth page to a CQ.
    let qp = |depth| (format!("QP, depth {depth}"), Question::QpBytes { depth });
    let cq = |depth| (format!("CQ, depth {depth}"), Question::CqBytes { depth });
    questions.extend([256, 257, 4096].map(qp).into_iter().chain([256, 383, 4096].map(cq)));
    println!("\n| Memory | Stock, KiB | Ours, KiB | Ours / stock |\n|---|--:|--:|--:|");
    for (name, question) in questions {
        let Pair { stock, ours } = workers.ask(question, 1)?;
        println!("| {name} | {:.1} | {:.1} | {:.2} |", stock / 1024.0, ours / 1024.0, ours / stock);
    }
    Ok(())
}
