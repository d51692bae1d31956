//! Counting, for `QEDR_RS_STATS` and `QEDR_RS_STATS_DIR`.
//!
//! Each SQ and each CQ has a [`Tally`]: a record of its own, which it adds to under its own lock.
//! The process's [`Book`] owns the records, and a total is a sum over them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock};

pub use qedr_counts::Count;
use qedr_counts::{Kind, MAX_FILE_BYTES, Name, RECORD_BYTES, Record, Tag, error_word, header};
use rdma_core_sys::verbs::ibv_wc_status;

use super::file::{CountFile, private_records};
use crate::hw::pages::page_size;
use crate::os::error::{Error, Result, require};
use crate::os::heap::try_box;
use crate::os::mutex::lock;

/// One queue's counts. While it exists, the queue counts as live.
pub struct Tally {
    record: &'static Record,
    home: &'static Pool,
    not_sync: PhantomData<Cell<()>>,
}

impl Tally {
    /// `None` if nothing is counted, or if there is no memory for it.
    pub fn for_qp(device: Option<&'static Device>) -> Option<Self> {
        device.and_then(|device| device.qps.take(true))
    }

    /// As [`for_qp`](Self::for_qp).
    pub fn for_cq(device: Option<&'static Device>) -> Option<Self> {
        device.and_then(|device| device.cqs.take(true))
    }

    /// For a ring that a CQ gets when it grows: its errors count, but it is not one more CQ.
    pub fn for_added_ring(device: Option<&'static Device>) -> Option<Self> {
        device.and_then(|device| device.cqs.take(false))
    }

    /// For a QP's tally.
    #[inline(always)]
    pub fn add(&mut self, count: Count, amount: u64) {
        self.record.add(count as usize, amount);
    }

    /// For a CQ's tally: one completion that the program is given. A success adds nothing.
    #[inline(always)]
    pub fn add_error(&mut self, status: ibv_wc_status) {
        if let Some(word) = error_word(status) {
            self.record.add(word, 1);
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.record.set_tag(self.home.tag);
        lock(&self.home.spares).records.push(self.record);
    }
}

/// One device's part of a [`Book`].
pub struct Device {
    name: Name,
    qps: Pool,
    cqs: Pool,
}

/// The records of one device's QPs, or of its CQs.
struct Pool {
    book: &'static Book,
    /// That of a record which no queue has.
    tag: Tag,
    spares: Mutex<Spares>,
}

/// The records of destroyed queues. There is room for all, so that destruction never allocates.
#[derive(Default)]
struct Spares {
    records: Vec<&'static Record>,
    made: usize,
}

impl Pool {
    fn take(&'static self, is_live: bool) -> Option<Tally> {
        let record = self.spare_or_new().inspect_err(|error| self.book.fall_short(error)).ok()?;
        record.set_tag(Tag { is_live, ..self.tag });
        Some(Tally { record, home: self, not_sync: PhantomData })
    }

    fn spare_or_new(&self) -> Result<&'static Record> {
        let spares = &mut *lock(&self.spares);
        if let Some(record) = spares.records.pop() {
            return Ok(record);
        }
        spares.records.try_reserve(spares.made + 1)?;
        self.book.new_record().inspect(|_| spares.made += 1)
    }
}

/// All the counts of one process. It lasts as long as the process does.
pub struct Book {
    file: Option<CountFile>,
    /// The records, each piece as long as all before it. They are outside the lock, so that a
    /// program that exits from a signal handler can still add them up.
    pieces: [OnceLock<&'static [Record]>; MOST_PIECES],
    unused: Mutex<Unused>,
    devices: Mutex<Vec<&'static Device>>,
    /// Told the first time that a queue is left out of the file.
    complain: fn(&Error),
}

/// Enough to reach [`MAX_FILE_BYTES`] from one small page.
const MOST_PIECES: usize = (MAX_FILE_BYTES / 4096).ilog2() as usize + 1;

struct Unused {
    /// The end of the last piece.
    records: &'static [Record],
    /// The length of all the pieces.
    bytes: usize,
    /// False once the file could not grow.
    is_in_file: bool,
}

impl Book {
    /// With a file, which comes with its first page, or in private memory.
    pub fn new(file: Option<(CountFile, &'static [Record])>, complain: fn(&Error)) -> Result<Self> {
        let (file, first) = match file {
            Some((file, first)) => (Some(file), first),
            None => (None, private_records(page_size())?),
        };
        let (records, bytes) = (first.get(1..).unwrap_or_default(), size_of_val(first));
        let book = Self {
            pieces: std::array::from_fn(|at| if at == 0 { first.into() } else { OnceLock::new() }),
            unused: Mutex::new(Unused { records, bytes, is_in_file: file.is_some() }),
            devices: Mutex::default(),
            file,
            complain,
        };
        book.header().inspect(|first| first.set(header::LENGTH, bytes as u64));
        Ok(book)
    }

    pub fn header(&self) -> Option<&Record> {
        self.records().next()
    }

    pub fn file(&self) -> Option<&CountFile> {
        self.file.as_ref()
    }

    /// The device with that name, which is added if it is new.
    pub fn device(&'static self, name: &Name) -> Option<&'static Device> {
        let mut devices = lock(&self.devices);
        let known = devices.iter().copied().find(|device| device.name == *name);
        known.or_else(|| {
            self.add_device(&mut devices, name).inspect_err(|error| self.fall_short(error)).ok()
        })
    }

    /// Over every QP that the process has had.
    pub fn total(&self, count: Count) -> u64 {
        let is_of_qp = |record: &&Record| record.tag().is_some_and(|tag| tag.kind == Kind::Qp);
        let counts = self.records().skip(1).filter(is_of_qp).map(|qp| qp.get(count as usize));
        counts.fold(0, u64::wrapping_add)
    }

    fn records(&self) -> impl Iterator<Item = &'static Record> + '_ {
        self.pieces.iter().map_while(OnceLock::get).copied().flatten()
    }

    fn add_device(
        &'static self,
        devices: &mut Vec<&'static Device>,
        name: &Name,
    ) -> Result<&'static Device> {
        let tag = |kind| Tag { kind, is_live: false, device: devices.len() as u32 };
        let pool = |kind| Pool { book: self, tag: tag(kind), spares: Mutex::default() };
        let device = try_box(Device { name: *name, qps: pool(Kind::Qp), cqs: pool(Kind::Cq) })?;
        let tag = tag(Kind::Device);
        devices.try_reserve(1)?;
        let (record, device) = (self.new_record()?, &*Box::leak(device));
        record.set_name(name);
        record.set_tag(tag);
        devices.push(device);
        Ok(device)
    }

    fn new_record(&self) -> Result<&'static Record> {
        let mut unused = lock(&self.unused);
        if unused.records.is_empty() {
            self.double(&mut unused)?;
        }
        unused.records.split_off_first().ok_or(Error::OUT_OF_MEMORY)
    }

    /// If the file cannot grow, counting goes on in private memory, for `QEDR_RS_STATS`.
    fn double(&self, unused: &mut Unused) -> Result<()> {
        let bytes = unused.bytes;
        require(2 * bytes <= MAX_FILE_BYTES, Error::no_memory("there are too many queues"))?;
        let in_file = self.file.as_ref().filter(|_| unused.is_in_file).and_then(|file| {
            file.extend(bytes, bytes).inspect_err(|error| self.fall_short(error)).ok()
        });
        unused.is_in_file = in_file.is_some();
        let piece = in_file.map_or_else(|| private_records(bytes), Ok)?;
        (unused.records, unused.bytes) = (piece, bytes + piece.len() * RECORD_BYTES);
        if let Some(free) = self.pieces.iter().find(|piece| piece.get().is_none()) {
            free.get_or_init(|| piece);
        }
        if let Some(first) = self.header().filter(|_| unused.is_in_file) {
            first.set(header::LENGTH, unused.bytes as u64);
        }
        Ok(())
    }

    fn fall_short(&self, error: &Error) {
        if let Some(first) = self.header().filter(|first| first.get(header::INCOMPLETE) == 0) {
            first.set(header::INCOMPLETE, 1);
            (self.complain)(error);
        }
    }
}
