//! The file of `--stats`, from the provider's own counts and the NIC model's.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result};
use qedr_counts::{PLAIN_REASONS, path_hash};
use qedr_emu_api::Stats;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::counts::file::{Process, Totals};
use crate::session::Session;
use crate::settings::{STATS, STATS_DIR};
use crate::{counts, output};

/// A line of the provider's, or a sum of them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Counts {
    edpm: u64,
    ldpm: u64,
    sq_doorbells: u64,
    #[serde(flatten)]
    choices: Choices,
}

/// What only the provider knows.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Choices {
    signals_added: u64,
    small_not_inline: u64,
    /// Why sends took the plain doorbell.
    plain: BTreeMap<String, u64>,
}

impl Counts {
    fn sum(lines: &[u8]) -> Result<Self> {
        let mut sum = Self::default();
        sum.choices.plain.extend(PLAIN_REASONS.map(|(_, reason)| (reason.into(), 0)));
        for line in serde_json::Deserializer::from_slice(lines).into_iter::<Self>() {
            let line = line.context("cannot read the provider's counts")?;
            sum.edpm += line.edpm;
            sum.ldpm += line.ldpm;
            sum.sq_doorbells += line.sq_doorbells;
            sum.choices.signals_added += line.choices.signals_added;
            sum.choices.small_not_inline += line.choices.small_not_inline;
            for (reason, count) in line.choices.plain {
                *sum.choices.plain.entry(reason).or_default() += count;
            }
        }
        Ok(sum)
    }
}

/// The provider's lines for one run, apart from those of any other.
pub struct ProviderLog {
    lines: PathBuf,
    /// Where the processes keep live counts, which outlast one that is killed.
    live_counts: PathBuf,
}

impl ProviderLog {
    /// Has the processes of `command` write theirs in the directory of `session`.
    pub fn attach(command: &mut Command, session: &Session) -> io::Result<Self> {
        let [lines, own] = ["provider-stats", "counts"].map(|name| session.directory().join(name));
        fs::write(&lines, "")?;
        fs::create_dir(&own)?;
        session.let_write(&lines)?;
        session.let_write(&own)?;
        // The user's own directory stays in use, as someone may be watching it.
        let theirs = env::var_os(STATS_DIR).filter(|path| !path.is_empty());
        let live_counts = theirs.map_or(own, PathBuf::from);
        command.env(STATS, &lines).env(STATS_DIR, &live_counts);
        Ok(Self { lines, live_counts })
    }

    /// The lines of this run's processes that did not get to write their own.
    fn unwritten_lines(&self) -> Vec<u8> {
        let ours = path_hash(self.lines.as_os_str().as_bytes());
        // The provider has already named a directory that it could not use.
        let processes = counts::file::read_all(&self.live_counts, |_, _| {}).unwrap_or_default();
        let owing = processes.iter().filter(|process| process.owes_line_to == ours);
        let line = |process: &Process| {
            let Totals { edpm, ldpm, sq_doorbells, signals_added, small_not_inline, plain, .. } =
                process.totals();
            let line = json!({
                "pid": process.pid, "edpm": edpm, "ldpm": ldpm, "sq_doorbells": sq_doorbells,
                "signals_added": signals_added, "small_not_inline": small_not_inline,
                "plain": plain,
            });
            format!("{line}\n")
        };
        owing.map(line).collect::<String>().into()
    }

    /// Gives a line for each process, after adding them to the file that the user named, if any.
    pub fn finish(self) -> Result<Vec<u8>> {
        let mut lines = fs::read(&self.lines)?;
        lines.extend(self.unwritten_lines());
        if let Some(path) = env::var_os(STATS).filter(|path| !path.is_empty())
            && !lines.is_empty()
            && let Err(error) = append(path.as_ref(), &lines)
        {
            let path = path.display();
            output::complain(format_args!("qedr-rs: {STATS}: cannot write {path}: {error}"));
        }
        Ok(lines)
    }
}

fn append(path: &Path, lines: &[u8]) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?.write_all(lines)
}

pub struct StatsFile(File);

impl StatsFile {
    /// Before the command runs, so that a bad path wastes no run.
    pub fn create(path: &Path) -> Result<Self> {
        output::create(path).map(Self)
    }

    /// A card counts nothing for us, so there are only the `lines` of `provider`.
    pub fn write_for_card(self, provider: Option<&Path>, lines: &[u8]) -> Result<()> {
        #[derive(Serialize)]
        struct Contents {
            provider: Option<String>,
            #[serde(flatten)]
            counts: Counts,
        }
        let provider = provider.filter(|_| !lines.is_empty());
        let provider = provider.map(|path| path.to_string_lossy().into_owned());
        self.write(&Contents { provider, counts: Counts::sum(lines)? })
    }

    /// The stock provider has no `lines`.
    pub fn write_for_model(self, stats: &Stats, lines: Option<&[u8]>) -> Result<()> {
        #[derive(Serialize)]
        struct Contents<'a> {
            #[serde(flatten)]
            stats: &'a Stats,
            #[serde(flatten)]
            choices: Option<Choices>,
        }
        let choices = lines.map(Counts::sum).transpose()?.map(|counts| counts.choices);
        self.write(&Contents { stats, choices })
    }

    fn write(mut self, contents: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(contents)?;
        match writeln!(self.0, "{json}") {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the --stats file"),
        }
    }
}
