//! `cargo xtask bench loops`: what a message costs in the loops that real programs run.

#[allow(unsafe_code)]
pub mod contention;
pub mod tables;
#[allow(unsafe_code)]
pub mod timing;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use qedr_tests::loops::{Loop, PROGRAMS, VARIED, WAKE_UPS};
use tempfile::TempDir;

use crate::contenders::{Contenders, SHORTCUTS_NEED_A_PASS, typical};
use crate::control::TASKS;
use crate::kernel::Cost;
use crate::meter::median;
use crate::worker::{Provider, Question, Role, Worker};
use contention::Contention;

const CONTENTION: &str = "two-posters";
const SAMPLES: u16 = 21;
const QUICK_SAMPLES: u16 = 5;
/// Enough for a profiler's samples, and a few seconds under Valgrind.
const PROFILED_MESSAGES: u64 = 1_000_000;

#[derive(clap::Args, Default)]
pub struct Options {
    /// Only what has one of these in its name, such as "rpc", "ucx", "wake-up" or "control"
    filters: Vec<String>,
    /// Take fewer samples, and leave out the instructions and the threads
    #[arg(long)]
    quick: bool,
    /// Only count instructions by verb, fences and bursts
    #[arg(long, conflicts_with = "quick")]
    instructions: bool,
    /// Also measure the qedr-rs and the libraries in this directory, such as an earlier build's
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,
    /// Also measure the shortcuts with QEDR_RS_STATS_DIR set
    #[arg(long)]
    live_counts: bool,
    /// Run the one chosen loop on the stock provider
    #[arg(long, requires = "profiler")]
    stock: bool,
    /// Run the one chosen loop on our provider with stock's doorbells
    #[arg(long, requires = "profiler", conflicts_with = "stock")]
    stock_doorbells: bool,
    /// Run the one chosen loop with its CQEs out of the cache
    #[arg(long, requires = "profiler")]
    cold: bool,
    /// Run a million messages of one loop under this, such as `valgrind --tool=callgrind`
    #[arg(last = true, conflicts_with_all = ["instructions", "against", "live_counts"])]
    profiler: Vec<String>,
}

impl Options {
    /// A filter that is a whole name picks nothing else.
    fn names(&self, name: &str) -> bool {
        let matches = |filter: String| match Loop::named(&filter) {
            Some(_) => name == filter,
            None => name.contains(&filter),
        };
        self.filters.iter().map(|filter| filter.to_lowercase()).any(matches)
    }

    fn wants(&self, name: &str) -> bool {
        self.filters.is_empty() || self.names(name)
    }

    fn chosen(&self, loops: &[Loop]) -> Vec<Loop> {
        loops.iter().copied().filter(|shape| self.wants(shape.name)).collect()
    }

    fn samples(&self) -> u16 {
        if self.quick { QUICK_SAMPLES } else { SAMPLES }
    }
}

pub fn run(qedr_rs: &Path, options: &Options) -> Result<()> {
    check_filters(&options.filters)?;
    let chosen = options.chosen(&Vec::from_iter(Loop::all()));
    if !options.profiler.is_empty() {
        return profile(qedr_rs, options, &chosen);
    }
    let live_counts = TempDir::new()?;
    let mut contenders = Contenders::start(qedr_rs)?;
    if options.live_counts {
        let mut command = Command::new(qedr_rs);
        command.env("QEDR_RS_STATS_DIR", live_counts.path());
        contenders.add("Live counts", command, Role::of(Provider::Shortcuts))?;
    }
    if let Some(other) = &options.against {
        for (name, provider) in [
            ("Other's shortcuts", Provider::Emulated),
            ("Other with stock's doorbells", Provider::StockDoorbells),
        ] {
            contenders.add(name, Command::new(other.join("qedr-rs")), Role::of(provider))?;
        }
    }
    println!("\n{SHORTCUTS_NEED_A_PASS}");
    if !options.instructions {
        for (title, loops) in
            [("Loops", PROGRAMS), ("Varied loops", VARIED), ("Wake-ups", WAKE_UPS)]
        {
            time_loops(&mut contenders, title, &options.chosen(loops), options.samples())?;
        }
    }
    if !options.quick {
        count_instructions(&mut contenders, &chosen)?;
    }
    if options.names(CONTENTION)
        || options.wants(CONTENTION) && !options.quick && !options.instructions
    {
        time_contention(&mut contenders)?;
    }
    if !options.instructions {
        // Only a device that is opened with no setting looks for a pass.
        contenders.add("Default", Command::new(qedr_rs), Role::of(Provider::Default))?;
        time_control(&mut contenders, options)?;
    }
    Ok(())
}

fn check_filters(filters: &[String]) -> Result<()> {
    let names = Loop::all().map(|shape| shape.name).chain(TASKS.map(|(_, name, _)| name));
    let names = Vec::from_iter(names.chain([CONTENTION]));
    for filter in filters {
        ensure!(
            names.iter().any(|name| name.contains(&filter.to_lowercase())),
            "no loop has {filter:?} in its name: there are {}",
            names.join(", ")
        );
    }
    Ok(())
}

fn profile(qedr_rs: &Path, options: &Options, chosen: &[Loop]) -> Result<()> {
    let &[Loop { name, .. }] = chosen else { bail!("a profiler needs the name of one loop") };
    let provider = match (options.stock, options.stock_doorbells) {
        (true, _) => Provider::Stock,
        (_, true) => Provider::StockDoorbells,
        _ => Provider::Shortcuts,
    };
    let mut worker = Worker::start(Command::new(qedr_rs), Role::of(provider), &options.profiler)?;
    worker.ask(Question::LoopRun { name, cold: options.cold, messages: PROFILED_MESSAGES })
}

fn time_loops(
    contenders: &mut Contenders,
    title: &str,
    loops: &[Loop],
    samples: u16,
) -> Result<()> {
    for (cache, cold) in [("warm", false), ("cold", true)].into_iter().filter(|_| !loops.is_empty())
    {
        let row = |shape: &Loop| {
            Ok((
                *shape,
                contenders.measure(Question::LoopCost { name: shape.name, cold }, samples)?,
            ))
        };
        let rows = loops.iter().map(row).collect::<Result<Vec<_>>>()?;
        tables::print_times(&format!("{title}, {cache}"), &contenders.names, &rows);
    }
    Ok(())
}

fn count_instructions(contenders: &mut Contenders, loops: &[Loop]) -> Result<()> {
    if !loops.is_empty() {
        tables::print_instructions_header(&contenders.names);
    }
    for shape @ Loop { name, .. } in loops {
        let counts = contenders.ask_together(Question::LoopCounts { name })?;
        let tallies = contenders.ask_together(Question::LoopTally { name })?;
        tables::print_instructions(shape, &counts, &tallies);
    }
    Ok(())
}

fn time_control(contenders: &mut Contenders, options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for (task, name, description) in TASKS.into_iter().filter(|(_, name, _)| options.wants(name)) {
        let turns = (0..options.samples()).map(|_| contenders.ask_in_turn(Question::Control(task)));
        let turns: Vec<Vec<Cost>> = turns.collect::<Result<_>>()?;
        let times = turns.iter().map(|turn| turn.iter().map(|it| it.nanoseconds).collect());
        let costs = typical(&Vec::from_iter(times)).into_iter().zip(&turns[0]);
        let costs = costs.map(|(nanoseconds, first)| Cost { nanoseconds, ..*first });
        rows.push((format!("`{name}`: {description}"), costs.collect()));
    }
    if !rows.is_empty() {
        tables::print_control(&contenders.names, &rows);
    }
    Ok(())
}

fn time_contention(contenders: &mut Contenders) -> Result<()> {
    let turns = (0..QUICK_SAMPLES).map(|_| contenders.ask_in_turn(Question::Contention));
    let turns: Vec<Vec<Contention>> = turns.collect::<Result<_>>()?;
    let medians = |index: usize| {
        let of = |figure: fn(&Contention) -> f64| {
            median(turns.iter().map(|turn| figure(&turn[index])).collect())
        };
        Contention {
            messages_per_microsecond: of(|it| it.messages_per_microsecond),
            slow_poll_nanoseconds: of(|it| it.slow_poll_nanoseconds),
        }
    };
    let all = Vec::from_iter((0..contenders.names.len()).map(medians));
    tables::print_contention(&contenders.names, &all);
    Ok(())
}
