//! Reading the files of live counts. Anyone may have put anything in their directory.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use qedr_counts::{
    Count, ERRORS, Kind, MAGIC, MAX_FILE_BYTES, PLAIN_REASONS, RECORD_BYTES, Record, VERSION,
    header,
};
use serde::{Deserialize, Serialize};

/// Holds the counts of the files that were removed. Its drafts have names that begin the same.
pub const SUMS_FILE: &str = "ended.sums";
const FOREIGN: &str = "it is not a file of counts";
const DAMAGED: &str = "it is damaged";

#[derive(Serialize)]
pub struct Process {
    #[serde(skip)]
    pub path: PathBuf,
    /// The file's name, which tells processes apart where their ids do not.
    pub file: String,
    pub pid: u64,
    pub program: String,
    pub live: bool,
    /// When it opened its first device, in seconds since 1970.
    pub started: u64,
    /// Whether some queue is missing from the counts.
    pub incomplete: bool,
    pub devices: Vec<Device>,
    #[serde(skip)]
    pub owes_line_to: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// Those that exist, so none in a process that has ended.
    pub qps: u64,
    pub cqs: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

/// The counts that only rise.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub edpm: u64,
    pub ldpm: u64,
    pub sq_doorbells: u64,
    pub signals_added: u64,
    /// Sends and writes that `QEDR_RS_INLINE=on` could have made inline.
    pub small_not_inline: u64,
    /// Sends that took the plain doorbell, by reason.
    pub plain: ByName,
    /// Completions that failed, by status.
    pub errors: ByName,
}

pub type ByName = BTreeMap<Cow<'static, str>, u64>;

impl Default for Totals {
    fn default() -> Self {
        let plain = PLAIN_REASONS.map(|(_, reason)| (reason.into(), 0)).into();
        let errors = ERRORS.map(|(_, status)| (status.into(), 0)).into();
        Self {
            edpm: 0,
            ldpm: 0,
            sq_doorbells: 0,
            signals_added: 0,
            small_not_inline: 0,
            plain,
            errors,
        }
    }
}

impl Totals {
    fn of_qp(record: &Record) -> Self {
        let get = |count: Count| record.get(count as usize);
        Self {
            edpm: get(Count::Edpm),
            ldpm: get(Count::Ldpm),
            sq_doorbells: get(Count::SqDoorbells),
            signals_added: get(Count::SignalsAdded),
            small_not_inline: get(Count::SmallNotInline),
            plain: PLAIN_REASONS.map(|(count, reason)| (reason.into(), get(count))).into(),
            errors: ByName::new(),
        }
    }

    fn of_cq(record: &Record) -> Self {
        let errors = ERRORS.map(|(word, status)| (status.into(), record.get(word))).into();
        Self { errors, ..Self::default() }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut added = self.clone();
        added.combine(earlier, u64::saturating_sub);
        added
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, by: fn(u64, u64) -> u64) {
        self.edpm = by(self.edpm, other.edpm);
        self.ldpm = by(self.ldpm, other.ldpm);
        self.sq_doorbells = by(self.sq_doorbells, other.sq_doorbells);
        self.signals_added = by(self.signals_added, other.signals_added);
        self.small_not_inline = by(self.small_not_inline, other.small_not_inline);
        for (ours, theirs) in [(&mut self.plain, &other.plain), (&mut self.errors, &other.errors)] {
            for (name, count) in ours {
                *count = by(*count, theirs.get(name).copied().unwrap_or(0));
            }
        }
    }
}

/// Oldest first. Each file that cannot be read goes to `skip`.
pub fn read_all(
    directory: &Path,
    mut skip: impl FnMut(&Path, anyhow::Error),
) -> io::Result<Vec<Process>> {
    let mut processes = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(SUMS_FILE.as_bytes()) {
            continue;
        }
        let path = entry.path();
        match Process::read(&path) {
            Ok(process) => processes.extend(process),
            // Someone has just removed it.
            Err(error) if is_missing(&error) => {}
            Err(error) => skip(&path, error),
        }
    }
    processes.sort_by(|a, b| (a.started, a.pid, &a.file).cmp(&(b.started, b.pid, &b.file)));
    Ok(processes)
}

/// Opens a file that another user may have made, unless it is a link, a FIFO or a device.
pub fn open_untrusted(path: &Path) -> Result<File> {
    ensure!(path.symlink_metadata()?.is_file(), FOREIGN);
    // In case it has become a link or a FIFO since.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    Ok(File::options().read(true).custom_flags(flags).open(path)?)
}

pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::NotFound)
}

impl Process {
    pub fn totals(&self) -> Totals {
        let mut sum = Totals::default();
        self.devices.iter().for_each(|device| sum.add(&device.totals));
        sum
    }

    /// `None` if the process is still writing its header.
    fn read(path: &Path) -> Result<Option<Self>> {
        let file = open_untrusted(path)?;
        // Asked first, so that the counts of a process that has ended are its last.
        let live = is_locked(&file).context("cannot tell whether its process lives")?;
        let mut first = read_bytes(&file, RECORD_BYTES)?;
        first.resize(RECORD_BYTES, 0);
        let first = Record::from_bytes(&first).context(FOREIGN)?;
        match (first.get(header::MAGIC), first.get(header::VERSION)) {
            (MAGIC, VERSION) => {}
            (MAGIC, other) => bail!("it has version {other}, and this qedr-rs reads {VERSION}"),
            (0, _) if live => return Ok(None),
            _ => bail!(FOREIGN),
        }
        let length = usize::try_from(first.get(header::LENGTH)).ok().context(DAMAGED)?;
        ensure!((2 * RECORD_BYTES..=MAX_FILE_BYTES).contains(&length), DAMAGED);
        let rest = read_bytes(&file, length - RECORD_BYTES)?;
        ensure!(RECORD_BYTES + rest.len() == length, "it is cut short");
        Ok(Some(Self {
            path: path.into(),
            file: path.file_name().unwrap_or_default().to_string_lossy().into(),
            pid: first.get(header::PID),
            program: name_in(&first),
            live,
            started: first.get(header::STARTED) / 1_000_000_000,
            incomplete: first.get(header::INCOMPLETE) != 0,
            devices: devices(&rest, live).context(DAMAGED)?,
            owes_line_to: first.get(header::OWES_LINE_TO),
        }))
    }
}

fn devices(records: &[u8], live: bool) -> Option<Vec<Device>> {
    let mut devices = Vec::new();
    for bytes in records.chunks(RECORD_BYTES) {
        let record = Record::from_bytes(bytes)?;
        let tag = record.tag()?;
        let exists = u64::from(live && tag.is_live);
        let (number, known) = (tag.device as usize, devices.len());
        match (tag.kind, devices.get_mut(number)) {
            (Kind::Unused, _) => {}
            (Kind::Device, _) if number == known => {
                let (name, totals) = (name_in(&record), Totals::default());
                devices.push(Device { name, qps: 0, cqs: 0, totals });
            }
            (Kind::Qp, Some(device)) => {
                device.qps += exists;
                device.totals.add(&Totals::of_qp(&record));
            }
            (Kind::Cq, Some(device)) => {
                device.cqs += exists;
                device.totals.add(&Totals::of_cq(&record));
            }
            // Its device was opened while the file was being read.
            (_, None) if live => {}
            _ => return None,
        }
    }
    let names: HashSet<_> = devices.iter().map(|device| &device.name).collect();
    (names.len() == devices.len()).then_some(devices)
}

fn name_in(record: &Record) -> String {
    let name = record.name();
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

fn read_bytes(file: &File, at_most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(at_most);
    file.take(at_most as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// A process holds a write lock on its file until it ends. Unlike its id, that is right in a
/// container, after a reboot, and for a zombie.
fn is_locked(file: &File) -> nix::Result<bool> {
    let (l_type, l_whence) = (libc::F_RDLCK as _, libc::SEEK_SET as _);
    let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(i32::from(lock.l_type) != libc::F_UNLCK)
}
