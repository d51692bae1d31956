//! Sums by program and device. Prometheus takes any fall of a counter for a restart from zero, so
//! the counts of a file stay in the sums when the file is removed.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qedr_counts::MAX_FILE_BYTES;
use serde::{Deserialize, Serialize};

use super::file::{self, Device, Process, SUMS_FILE, Totals};
use crate::access;

const VERSION: u32 = 1;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// All the processes that have one name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    #[serde(skip)]
    pub live: u64,
    /// How many of the live ones lack some queue in their counts.
    #[serde(skip)]
    pub incomplete: u64,
    pub devices: Vec<Device>,
}

/// The contents of [`SUMS_FILE`].
#[derive(Default, Serialize, Deserialize)]
pub struct Ended {
    version: u32,
    programs: Vec<Program>,
    /// The files that are in the sums and may still exist, as their removal comes second.
    files: BTreeSet<String>,
}

impl Ended {
    pub fn read(directory: &Path) -> Result<Self> {
        let file = file::open_untrusted(&directory.join(SUMS_FILE))?.take(MAX_FILE_BYTES as u64);
        let ended: Self = serde_json::from_reader(BufReader::new(file)).context("it is damaged")?;
        let version = ended.version;
        ensure!(version == VERSION, "it has version {version}, and this qedr-rs reads {VERSION}");
        Ok(ended)
    }

    /// The sums over these and `processes`.
    pub fn plus<'a>(&self, processes: impl IntoIterator<Item = &'a Process>) -> Vec<Program> {
        let mut programs = self.programs.clone();
        for process in processes.into_iter().filter(|it| !self.files.contains(&it.file)) {
            let new = || Program { name: process.program.clone(), ..Program::default() };
            find_or_add(&mut programs, |it| it.name == process.program, new).add(process);
        }
        programs
    }

    /// Replaces the file in one step, by one that also has the ended ones among `processes`.
    pub fn save_with(&self, processes: &[Process], directory: &Path) -> Result<()> {
        let ended = processes.iter().filter(|process| !process.live);
        let files: BTreeSet<_> = ended.clone().map(|process| process.file.clone()).collect();
        if files.is_empty() {
            return Ok(());
        }
        let json =
            serde_json::to_vec(&Self { version: VERSION, programs: self.plus(ended), files })?;
        let path = directory.join(SUMS_FILE);
        let save = || -> io::Result<()> {
            let mut draft = tempfile::Builder::new().prefix(SUMS_FILE).tempfile_in(directory)?;
            draft.write_all(&json)?;
            access::set_mode(draft.path(), 0o644)?;
            Ok(draft.persist(&path).map(drop)?)
        };
        save().with_context(|| format!("cannot write {path:?}"))
    }
}

impl Program {
    fn add(&mut self, process: &Process) {
        self.live += u64::from(process.live);
        self.incomplete += u64::from(process.live && process.incomplete);
        for Device { name, qps, cqs, totals } in &process.devices {
            let new = || Device { name: name.clone(), qps: 0, cqs: 0, totals: Totals::default() };
            let sum = find_or_add(&mut self.devices, |it| it.name == *name, new);
            (sum.qps, sum.cqs) = (sum.qps.saturating_add(*qps), sum.cqs.saturating_add(*cqs));
            sum.totals.add(totals);
        }
    }
}

fn find_or_add<T>(list: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: impl Fn() -> T) -> &mut T {
    let at = list.iter().position(is_it).unwrap_or(list.len());
    if at == list.len() {
        list.push(new());
    }
    &mut list[at]
}

/// Two removals at once would each leave out the other's files. Any user can hold the lock, so
/// the wait has a limit.
pub fn lock(directory: &Path) -> Result<File> {
    let file = File::open(directory).with_context(|| format!("cannot read {directory:?}"))?;
    let start = Instant::now();
    // Some network file systems cannot lock a directory at all.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        ensure!(start.elapsed() < LONGEST_WAIT, "another process keeps {directory:?} locked");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}
