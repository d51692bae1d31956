//! `qedr-rs stats`: the live counts in a `QEDR_RS_STATS_DIR`.

pub mod file;
mod prometheus;
mod sums;
mod table;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use serde::Serialize;

use self::file::{Process, SUMS_FILE, Totals};
use self::sums::Ended;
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

    /// With --prometheus: sum by program and device, so that a restart makes no new series
    #[arg(long, requires = "prometheus")]
    sum: bool,

    /// Keep printing, and show rates in place of totals
    #[arg(long)]
    watch: bool,

    /// How often --watch prints
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    #[arg(requires = "watch")]
    interval: Duration,

    /// Remove the files of ended processes, after printing them; with --sum, their counts stay in the sums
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
    /// What is kept of removed files, if the directory is used with `--sum`.
    ended: Option<Ended>,
    skipped_files: usize,
}

impl Look {
    /// Names each damaged or foreign file that is not among those `named` already.
    fn take(arguments: &Arguments, named: &mut HashSet<PathBuf>) -> Result<Self> {
        let (at, directory) = (Instant::now(), &arguments.directory);
        let mut skipped_files = 0;
        let mut skip = |path: &Path, error: anyhow::Error| {
            skipped_files += 1;
            if named.insert(path.into()) {
                output::complain(format_args!("qedr-rs: skipped {path:?}: {error}"));
            }
        };
        let processes = file::read_all(directory, &mut skip);
        let processes = processes.with_context(|| format!("cannot read {directory:?}"))?;
        // Read last, so that a file which is being removed is in one or the other.
        let ended = match Ended::read(directory) {
            Ok(ended) => Some(ended),
            Err(error) => {
                if !file::is_missing(&error) {
                    skip(&directory.join(SUMS_FILE), error);
                }
                arguments.sum.then(Ended::default)
            }
        };
        Ok(Self { at, processes, ended, skipped_files })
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
    fn remove_ended(&self, directory: &Path, named: &mut HashSet<PathBuf>) -> Result<bool> {
        if let Some(ended) = &self.ended {
            ended.save_with(&self.processes, directory)?;
        }
        let mut has_removed_all = true;
        for Process { path, .. } in self.processes.iter().filter(|process| !process.live) {
            let error = fs::remove_file(path).err().filter(|e| e.kind() != ErrorKind::NotFound);
            has_removed_all &= error.is_none();
            if let Some(error) = error.filter(|_| named.insert(path.clone())) {
                output::complain(format_args!("qedr-rs: cannot remove {path:?}: {error}"));
            }
        }
        Ok(has_removed_all)
    }
}

pub fn run(arguments: Arguments) -> Result<Ending> {
    let named = &mut HashSet::new();
    let mut before = arguments.watch.then(|| Look::take(&arguments, named)).transpose()?;
    loop {
        if arguments.watch {
            thread::sleep(arguments.interval);
        }
        let _lock = arguments.remove_ended.then(|| sums::lock(&arguments.directory)).transpose()?;
        let look = Look::take(&arguments, named)?;
        if !output::print_if_read(render(&arguments, &look, before.as_ref())?)? {
            return Ok(Ending::SUCCESS);
        }
        let has_failed =
            arguments.remove_ended && !look.remove_ended(&arguments.directory, named)?;
        if !arguments.watch {
            return Ok(Ending::Code(has_failed.into()));
        }
        before = Some(look);
    }
}

fn render(arguments: &Arguments, look: &Look, before: Option<&Look>) -> Result<String> {
    #[derive(Serialize)]
    struct Json<'a> {
        processes: &'a [Row<'a>],
    }
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
    if let Some(ended) = look.ended.as_ref().filter(|_| arguments.sum) {
        return Ok(prometheus::by_program(&ended.plus(&look.processes), look.skipped_files));
    }
    if arguments.prometheus {
        return Ok(prometheus::by_process(&look.processes, look.skipped_files));
    }
    let processes = &look.rows(before)[..];
    Ok(match (arguments.json, arguments.watch) {
        (true, true) => serde_json::to_string(&Json { processes })? + "\n",
        (true, false) => serde_json::to_string_pretty(&Json { processes })? + "\n",
        (false, true) if io::stdout().is_terminal() => {
            CLEAR_SCREEN.to_owned() + &table::render(processes, true)
        }
        (false, true) => table::render(processes, true) + "\n",
        (false, false) => table::render(processes, false),
    })
}
