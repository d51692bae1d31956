//! A process that has one provider loaded, and takes measurements on request.

use std::io::{self, BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Barrier;
use std::thread;

use anyhow::{Context as _, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use qedr_client::Context;
use qedr_tests::loops::{Counts, Loop, Program};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cases::{self, Variant};
use crate::control::{self, Task};
use crate::loops::{contention, timing};
use crate::meter::{Meter, median};
use crate::workload::Workload;
use crate::{memory, teardown};

/// Rounds in a sample. Their median leaves out those that were preempted.
const ROUNDS: usize = 101;
const TALLIED_MESSAGES: u64 = 8192;
const DOORBELLS: &str = "QEDR_RS_DOORBELLS";
const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Question<'a> {
    /// Nanoseconds or doorbell stores for each request of a case.
    Cost {
        case: usize,
    },
    /// Nanoseconds for each message of a loop.
    LoopCost {
        name: &'a str,
        cold: bool,
    },
    LoopCounts {
        name: &'a str,
    },
    LoopTally {
        name: &'a str,
    },
    /// Measures nothing, for a profiler to watch.
    LoopRun {
        name: &'a str,
        cold: bool,
        messages: u64,
    },
    Control(Task),
    Contention,
    TeardownCost {
        qps: u32,
    },
    ContextBytes,
    CqBytes {
        depth: u32,
    },
    QpBytes {
        depth: u32,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Provider {
    Stock,
    /// Ours, as a card gets it once it has passed the self-test.
    Shortcuts,
    /// Ours, as a card gets it until then.
    StockDoorbells,
    /// Ours, which looks for a pass of the self-test, as it does on a card.
    Default,
    /// Ours, as `qedr-rs run --emulate` sets it up. That is with the shortcuts in every build, though
    /// not every build knows the word that asks for them.
    Emulated,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Role {
    pub provider: Provider,
    /// Counts stores on the trapping emulator, instead of timing on the inert one.
    pub live: bool,
    /// Starts no idle second thread, so that our locks need no atomic instruction.
    pub alone: bool,
}

impl Role {
    pub const fn of(provider: Provider) -> Self {
        Self { provider, live: false, alone: false }
    }
}

pub struct Worker {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    /// `command` is a `qedr-rs`, which starts the worker through `profiler` if there is one.
    pub fn start(mut command: Command, role: Role, profiler: &[String]) -> Result<Self> {
        match role.provider {
            Provider::Stock | Provider::Emulated => command.env_remove(DOORBELLS),
            Provider::Default => command.env(DOORBELLS, "default"),
            Provider::Shortcuts => command.env(DOORBELLS, "fast"),
            Provider::StockDoorbells => command.env(DOORBELLS, "stock"),
        };
        command.args(["run", "--emulate"]);
        command.args((role.provider == Provider::Stock).then_some("--stock"));
        command.args(if role.live { &["--nics", "2"][..] } else { &["--inert"] });
        command.arg("--").args(profiler).arg(std::env::current_exe()?);
        command.args(["--worker", &serde_json::to_string(&role)?]);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process =
            started.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let answers = BufReader::new(process.stdout.take().context("no pipe")?).lines();
        Ok(Self { process, answers })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: Question) -> Result<T> {
        let line = serde_json::to_string(&question)?;
        writeln!(self.process.stdin.as_ref().context("no pipe")?, "{line}")?;
        Ok(serde_json::from_str(&self.answers.next().context("a worker ended early")??)?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.process.wait();
    }
}

pub fn serve(role: Role) -> Result<()> {
    if !role.alone {
        thread::spawn(|| {
            loop {
                thread::park()
            }
        });
    }
    let context = Context::open_index(0)?;
    let library = context.provider()?;
    ensure!(
        library.ends_with("libqedr_rs.so") == (role.provider != Provider::Stock),
        "the device is served by {}",
        library.display()
    );
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let cpus: Vec<_> =
        (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
    let mut prepared: Option<(usize, Vec<Workload>)> = None;
    let mut sleeper: Option<(bool, Program)> = None;
    for line in io::stdin().lines() {
        let line = line?;
        let answer = match serde_json::from_str(&line)? {
            Question::Cost { case } => {
                prepared.take_if(|(last, _)| *last != case);
                let (_, workloads) = match &mut prepared {
                    Some(prepared) => prepared,
                    None => prepared.insert((case, prepare(&context, case, role)?)),
                };
                json!(sample(workloads, role.live, &cpus)?)
            }
            Question::LoopCost { name, cold } => {
                pin_to(&cpus[..1])?;
                // A new program has its queues at new addresses, which evens out their luck with the
                // caches. But the CQ of a program that sleeps is never freed, so that one is kept.
                let kept = sleeper
                    .take()
                    .filter(|(was_cold, it)| (*was_cold, it.shape.name) == (cold, name));
                let mut program =
                    kept.map_or_else(|| program(&context, name, cold), |(_, it)| Ok(it))?;
                let cost = timing::nanoseconds(&mut program);
                sleeper = program.shape.sleeps.then_some((cold, program));
                json!(cost)
            }
            Question::LoopCounts { name } => {
                pin_to(&cpus)?;
                json!(Counts::of(&context, shape(name)?)?)
            }
            Question::LoopTally { name } => {
                json!(program(&context, name, false)?.tally(TALLIED_MESSAGES))
            }
            Question::LoopRun { name, cold, messages } => {
                let mut program = program(&context, name, cold)?;
                program.run(messages / program.shape.messages_in_a_round, &mut ());
                json!(null)
            }
            Question::Control(task) => {
                pin_to(&cpus[..1])?;
                json!(control::cost(&context, task)?)
            }
            Question::Contention => {
                pin_to(&cpus[..cpus.len().min(2)])?;
                json!(contention::measure(&context)?)
            }
            Question::TeardownCost { qps } => json!(teardown::cost(&context, qps)?),
            Question::ContextBytes => json!(memory::context()?),
            Question::CqBytes { depth } => json!(memory::cq(&context, depth)?),
            Question::QpBytes { depth } => json!(memory::qp(&context, depth)?),
        };
        println!("{answer}");
    }
    Ok(())
}

fn shape(name: &str) -> Result<Loop> {
    Loop::named(name).with_context(|| format!("no loop is named {name}"))
}

fn program(context: &Context, name: &str, cold: bool) -> Result<Program> {
    let mut program = Program::new(context, shape(name)?)?;
    if cold {
        program.make_cold();
    }
    Ok(program)
}

/// A workload for each thread.
fn prepare(context: &Context, index: usize, role: Role) -> io::Result<Vec<Workload>> {
    let mut case = cases::all()[index];
    if role.provider == Provider::Stock
        && matches!(case.variant, Variant::Extended | Variant::ThreadDomain)
    {
        case.variant = Variant::Classic;
    }
    let threads = if case.variant == Variant::TwoThreads { 2 } else { 1 };
    (0..threads).map(|_| Workload::new(context, case, role.live)).collect()
}

/// Both providers are timed on the same CPUs, as no two are equally busy.
fn pin_to(cpus: &[usize]) -> io::Result<()> {
    let mut only = CpuSet::new();
    cpus.iter().try_for_each(|cpu| only.set(*cpu))?;
    Ok(sched_setaffinity(THIS_THREAD, &only)?)
}

fn median_cost(mut round: impl FnMut(&mut Meter) -> io::Result<()>) -> io::Result<f64> {
    let cost = |_| {
        let mut meter = Meter::new(false);
        round(&mut meter).map(|()| meter.per_request())
    };
    (0..ROUNDS).map(cost).collect::<io::Result<_>>().map(median)
}

fn sample(workloads: &mut [Workload], live: bool, cpus: &[usize]) -> io::Result<f64> {
    if live {
        let mut meter = Meter::new(true);
        (0..4).try_for_each(|_| workloads[0].round(&mut meter))?;
        return Ok(meter.per_request());
    }
    let start = Barrier::new(workloads.len());
    let run = |workload: &mut Workload, cpu: usize| {
        pin_to(&[cpus[cpu % cpus.len()]])?;
        start.wait();
        median_cost(|meter| workload.round(meter))
    };
    let (first, others) = workloads.split_first_mut().expect("a workload");
    thread::scope(|scope| {
        let spawn = |(other, cpu)| scope.spawn(move || run(other, cpu));
        let others: Vec<_> = others.iter_mut().zip(1..).map(spawn).collect();
        let mut costs = vec![run(first, 0)];
        costs.extend(others.into_iter().map(|other| other.join().expect("no panic")));
        costs.into_iter().sum::<io::Result<f64>>()
    })
    .map(|sum: f64| sum / workloads.len() as f64)
}
