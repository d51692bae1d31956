//! `cargo xtask bench loops`: what a message costs in the loops that real programs run.

#[allow(unsafe_code)]
pub mod contention;
#[allow(unsafe_code)]
pub mod timing;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Result, bail, ensure};
use qedr_tests::Tally;
use qedr_tests::loops::{ALL, Counts, MAIN};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::meter::median;
use crate::worker::{Question, Role, Worker};
use crate::{OURS, STOCK};
use contention::Contention;

const CONTENTION: &str = "two-posters";
const SAMPLES: u16 = 21;
/// Enough for a profiler's samples, and a few seconds under Valgrind.
const PROFILED_MESSAGES: u64 = 1_000_000;

#[derive(clap::Args, Default)]
pub struct Options {
    /// Only the loops with this in their name, such as "rpc"
    filter: Option<String>,
    /// Only count instructions, by verb
    #[arg(long)]
    instructions: bool,
    /// Also measure the qedr-rs and the libraries in this directory, such as an earlier build's
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,
    /// Also measure with QEDR_RS_STATS_DIR set
    #[arg(long)]
    live_counts: bool,
    /// Run the one chosen loop on the stock provider
    #[arg(long, requires = "profiler")]
    stock: bool,
    /// Run the one chosen loop with its CQEs out of the cache
    #[arg(long, requires = "profiler")]
    cold: bool,
    /// Run a million messages of one loop under this, such as `valgrind --tool=callgrind`
    #[arg(last = true, conflicts_with_all = ["instructions", "against", "live_counts"])]
    profiler: Vec<String>,
}

/// The providers under test. The first is stock, which the others are compared with.
struct Contenders {
    names: Vec<String>,
    workers: Vec<Worker>,
    _live_counts: TempDir,
}

impl Contenders {
    fn start(qedr_rs: &Path, options: &Options) -> Result<Self> {
        let directory = TempDir::new()?;
        let mut all = vec![
            ("stock".to_owned(), Command::new(qedr_rs), STOCK),
            ("ours".to_owned(), Command::new(qedr_rs), OURS),
        ];
        if options.live_counts {
            let mut command = Command::new(qedr_rs);
            command.env("QEDR_RS_STATS_DIR", directory.path());
            all.push(("ours with live counts".to_owned(), command, OURS));
        }
        if let Some(other) = &options.against {
            all.push((other.display().to_string(), Command::new(other.join("qedr-rs")), OURS));
        }
        let names = all.iter().map(|(name, ..)| name.clone()).collect();
        let workers = all.into_iter().map(|(_, command, role)| Worker::start(command, role, &[]));
        Ok(Self { names, workers: workers.collect::<Result<_>>()?, _live_counts: directory })
    }

    /// For what does not depend on time, so that all can work at once.
    fn ask_together<T: DeserializeOwned + Send>(&mut self, question: Question) -> Result<Vec<T>> {
        thread::scope(|scope| {
            let workers = self.workers.iter_mut();
            let asked = Vec::from_iter(workers.map(|it| scope.spawn(move || it.ask(question))));
            asked.into_iter().map(|answer| answer.join().expect("no panic")).collect()
        })
    }
}

/// One loop's figures, with one of each for every contender.
struct Row {
    index: usize,
    /// Nanoseconds, warm and cold.
    times: [Vec<f64>; 2],
    counts: Vec<Counts>,
    tallies: Vec<Tally>,
}

pub fn run(qedr_rs: &Path, options: &Options) -> Result<()> {
    let filter = options.filter.as_deref().unwrap_or_default().to_lowercase();
    let chosen = Vec::from_iter((0..ALL.len()).filter(|index| ALL[*index].name.contains(&filter)));
    let wants_contention = CONTENTION.contains(&filter);
    ensure!(
        !chosen.is_empty() || wants_contention,
        "no loop has {filter:?} in its name: there are {}, {CONTENTION}",
        ALL.map(|shape| shape.name).join(", ")
    );
    if !options.profiler.is_empty() {
        return profile(qedr_rs, options, &chosen);
    }
    let mut contenders = Contenders::start(qedr_rs, options)?;
    if options.instructions {
        return print_instructions(&mut contenders, &chosen);
    }
    if !chosen.is_empty() {
        let rows = chosen.iter().map(|index| measure(&mut contenders, *index));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        for (contender, name) in contenders.names.iter().enumerate().skip(1) {
            print_loops(&rows, contender, name);
        }
    }
    if wants_contention {
        print_contention(&mut contenders)?;
    }
    Ok(())
}

fn profile(qedr_rs: &Path, options: &Options, chosen: &[usize]) -> Result<()> {
    let &[index] = chosen else { bail!("a profiler needs the name of one loop") };
    let role = Role { stock: options.stock, ..OURS };
    let mut worker = Worker::start(Command::new(qedr_rs), role, &options.profiler)?;
    worker.ask(Question::LoopRun { index, cold: options.cold, messages: PROFILED_MESSAGES })
}

fn measure(contenders: &mut Contenders, index: usize) -> Result<Row> {
    let mut time =
        |cold| crate::ask(&mut contenders.workers, Question::LoopCost { index, cold }, SAMPLES);
    Ok(Row {
        index,
        times: [time(false)?, time(true)?],
        counts: contenders.ask_together(Question::LoopCounts { index })?,
        tallies: contenders.ask_together(Question::LoopTally { index })?,
    })
}

fn print_loops(rows: &[Row], contender: usize, name: &str) {
    println!(
        "\n| Loop: stock, {name} | Warm, ns | Ratio | Cold, ns | Ratio | Instructions | By burst \
         | Fences | PCIe reads saved |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    let speedup = |times: &Vec<f64>| times[0] / times[contender];
    for Row { index, times, counts, tallies } in rows {
        let both = |figure: &dyn Fn(usize) -> String| figure(0) + ", " + &figure(contender);
        let [warm, cold] = times.each_ref().map(|times| {
            format!("{} | {:.2}×", both(&|it| format!("{:.1}", times[it])), speedup(times))
        });
        let reads = |it: usize| tallies[it].pcie_reads as f64 / tallies[it].sends as f64;
        println!(
            "| {} | {warm} | {cold} | {} | {} | {} | {:.2} |",
            ALL[*index].description,
            both(&|it| format!("{:.0}", counts[it].instructions())),
            both(&|it| format!("{:.0}%", 100.0 * (1.0 - reads(it)))),
            both(&|it| format!("{:.2}", counts[it].fences)),
            reads(0) - reads(contender),
        );
    }
    for count in [MAIN, ALL.len()].into_iter().filter(|_| rows.len() == ALL.len()) {
        let ratios = |column: usize| rows[..count].iter().map(move |it| speedup(&it.times[column]));
        let mean = [0, 1].map(|it| (ratios(it).map(f64::ln).sum::<f64>() / count as f64).exp());
        let least = [0, 1].map(|it| ratios(it).fold(f64::MAX, f64::min));
        for (figure, [warm, cold]) in [("Geometric mean", mean), ("Least", least)] {
            println!("| {figure} of the first {count} | | {warm:.2}× | | {cold:.2}× | | | | |");
        }
    }
}

fn print_instructions(contenders: &mut Contenders, chosen: &[usize]) -> Result<()> {
    println!("| Instructions: {} | Poll | Send | Receive | All |", contenders.names.join(", "));
    println!("|---|--:|--:|--:|--:|");
    for &index in chosen {
        let counts: Vec<Counts> = contenders.ask_together(Question::LoopCounts { index })?;
        let cell = |figure: &dyn Fn(&Counts) -> f64| {
            Vec::from_iter(counts.iter().map(|it| format!("{:.0}", figure(it)))).join(", ")
        };
        let verbs = [0, 1, 2].map(|verb| cell(&|it| it.by_verb[verb])).join(" | ");
        println!("| {} | {verbs} | {} |", ALL[index].name, cell(&Counts::instructions));
    }
    Ok(())
}

fn print_contention(contenders: &mut Contenders) -> Result<()> {
    let mut samples = vec![Vec::<Contention>::new(); contenders.workers.len()];
    for _ in 0..5 {
        for (worker, samples) in contenders.workers.iter_mut().zip(&mut samples) {
            samples.push(worker.ask(Question::Contention)?);
        }
    }
    println!(
        "\n| Two posters and a poller on one CQ | Messages a µs | Of stock's \
         | A poll's 99.9th percentile, ns | Of stock's |\n|---|--:|--:|--:|--:|"
    );
    let medians = |samples: &[Contention]| {
        let of = |figure: fn(&Contention) -> f64| median(samples.iter().map(figure).collect());
        (of(|it| it.messages_per_microsecond), of(|it| it.slow_poll_nanoseconds))
    };
    let (stock_rate, stock_tail) = medians(&samples[0]);
    for (name, samples) in contenders.names.iter().zip(&samples) {
        let (rate, tail) = medians(samples);
        let (rate_ratio, tail_ratio) = (rate / stock_rate, tail / stock_tail);
        println!("| {name} | {rate:.1} | {rate_ratio:.2}× | {tail:.0} | {tail_ratio:.2}× |");
    }
    Ok(())
}
