//! `qedr-rs stats`: the live counts in a `QEDR_RS_STATS_DIR`.

pub mod file;
mod prometheus;
mod table;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use serde::Serialize;

use self::file::{Process, Totals};
use crate::output;
use crate::process::Ending;

#[derive(clap::Args)]
pub struct Arguments {
    /// The directory that the programs were given in QEDR_RS_STATS_DIR
    #[arg(value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,

    /// Print JSON; with --watch, one line each time
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,

    /// Print Prometheus' text format, as for node_exporter's textfile collector
    #[arg(long)]
    prometheus: bool,

    /// Keep printing, and show rates in place of totals
    #[arg(long)]
    watch: bool,

    /// How often --watch prints
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    #[arg(requires = "watch")]
    interval: Duration,

    /// Remove the files of ended processes, after printing them
    #[arg(long)]
    remove_ended: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it is not from 0.01 to 86400")
}

/// A process, as it is shown.
#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    process: &'a Process,
    /// Over its devices.
    #[serde(flatten)]
    totals: Totals,
    /// Only with `--watch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    recent: Option<Recent>,
}

/// What a process added since the look before.
#[derive(Serialize)]
struct Recent {
    seconds: f64,
    #[serde(flatten)]
    added: Totals,
}

/// One look at the directory.
struct Look {
    at: Instant,
    processes: Vec<Process>,
}

impl Look {
    /// Names each damaged or foreign file that is not among those `named` already.
    fn take(arguments: &Arguments, named: &mut HashSet<PathBuf>) -> Result<Self> {
        let (at, directory) = (Instant::now(), &arguments.directory);
        let processes = file::read_all(directory, |path, error| {
            if named.insert(path.into()) {
                output::complain(format_args!("qedr-rs: skipped {path:?}: {error}"));
            }
        });
        let processes = processes.with_context(|| format!("cannot read {directory:?}"))?;
        Ok(Self { at, processes })
    }

    fn rows(&self, before: Option<&Self>) -> Vec<Row<'_>> {
        let earlier: HashMap<_, _> = before
            .iter()
            .flat_map(|before| &before.processes)
            .map(|process| (&process.file, process.totals()))
            .collect();
        let row = |process| {
            let totals = Process::totals(process);
            let recent = before.map(|before| Recent {
                seconds: (self.at - before.at).as_secs_f64(),
                added: totals.since(earlier.get(&process.file).unwrap_or(&Totals::default())),
            });
            Row { process, totals, recent }
        };
        self.processes.iter().map(row).collect()
    }

    /// Goes on past a file that cannot be removed, such as another user's. False if there was one.
    fn remove_ended(&self, named: &mut HashSet<PathBuf>) -> bool {
        let mut has_removed_all = true;
        for Process { path, .. } in self.processes.iter().filter(|process| !process.live) {
            let error = fs::remove_file(path).err().filter(|e| e.kind() != ErrorKind::NotFound);
            has_removed_all &= error.is_none();
            if let Some(error) = error.filter(|_| named.insert(path.clone())) {
                output::complain(format_args!("qedr-rs: cannot remove {path:?}: {error}"));
            }
        }
        has_removed_all
    }
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    let named = &mut HashSet::new();
    let mut before = arguments.watch.then(|| Look::take(&arguments, named)).transpose()?;
    loop {
        if arguments.watch {
            thread::sleep(arguments.interval);
        }
        let look = Look::take(&arguments, named)?;
        if !output::print_if_read(render(&arguments, &look.rows(before.as_ref()))?)? {
            return Ok(Ending::SUCCESS);
        }
        let has_failed = arguments.remove_ended && !look.remove_ended(named);
        if !arguments.watch {
            return Ok(Ending::Code(has_failed.into()));
        }
        before = Some(look);
    }
}

fn render(arguments: &Arguments, processes: &[Row]) -> Result<String> {
    #[derive(Serialize)]
    struct Json<'a> {
        processes: &'a [Row<'a>],
    }
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
    Ok(match (arguments.json, arguments.watch) {
        _ if arguments.prometheus => prometheus::render(processes),
        (true, true) => serde_json::to_string(&Json { processes })? + "\n",
        (true, false) => serde_json::to_string_pretty(&Json { processes })? + "\n",
        (false, true) if io::stdout().is_terminal() => {
            CLEAR_SCREEN.to_owned() + &table::render(processes, true)
        }
        (false, true) => table::render(processes, true) + "\n",
        (false, false) => table::render(processes, false),
    })
}
