//! Gives each SQ and each CQ a record to count in.
//!
//! When a queue is destroyed, its record keeps its counts and goes to the device's next queue of
//! that kind. So a sum never falls, and there are only as many records as queues that existed at once.

use std::cell::Cell;
use std::marker::PhantomData;

pub use qedr_counts::Count;
use qedr_counts::{Kind, Name, Record, Tag, error_word, header};
use rdma_core_sys::verbs::ibv_wc_status;

use super::file::Records;
use crate::os::error::{Error, Result};
use crate::os::lock::{Lock, LockMode, Patience};
use crate::os::log;

/// One queue's record. Only one thread at a time adds to it, so it needs no atomic addition.
pub struct Tally {
    record: &'static Record,
    counts: &'static ProcessCounts,
    not_sync: PhantomData<Cell<()>>,
}

impl Tally {
    /// `None` if nothing is counted, or if there is no room for a record.
    pub fn for_qp(device: Option<DeviceCounts>) -> Option<Self> {
        device?.tally(Kind::Qp, true)
    }

    /// As [`for_qp`](Self::for_qp).
    pub fn for_cq(device: Option<DeviceCounts>) -> Option<Self> {
        device?.tally(Kind::Cq, true)
    }

    /// For a ring that a CQ gets when it grows: its errors count, but it is not one more CQ.
    pub fn for_added_ring(device: Option<DeviceCounts>) -> Option<Self> {
        device?.tally(Kind::Cq, false)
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
        // A forked child finds no tag in an inherited record, and has no use for the record.
        let Some(tag) = self.record.tag().filter(|tag| tag.kind != Kind::Unused) else { return };
        self.record.set_tag(Tag { is_live: false, ..tag });
        if let Ok(mut allocator) = self.counts.allocator.lock(Patience::Limited)
            && let Some(free) = allocator.free_records(tag)
        {
            free.push(self.record);
        }
    }
}

/// Where the queues of one device are counted.
#[derive(Clone, Copy)]
pub struct DeviceCounts {
    counts: &'static ProcessCounts,
    number: u32,
}

impl DeviceCounts {
    fn tally(self, kind: Kind, is_live: bool) -> Option<Tally> {
        let (counts, tag) = (self.counts, Tag { kind, is_live, device: self.number });
        let record = counts.take_record(tag).inspect_err(|error| counts.leave_out(error)).ok()?;
        record.set_tag(tag);
        Some(Tally { record, counts, not_sync: PhantomData })
    }
}

/// All the counts of one process.
pub struct ProcessCounts {
    /// These are outside the lock, so that a program that exits from a signal handler can still
    /// add them up.
    pub(super) records: Records,
    allocator: Lock<Allocator>,
}

struct Allocator {
    /// How many records have been given out, the header among them.
    used: usize,
    devices: Vec<DeviceRecords>,
}

struct DeviceRecords {
    name: Name,
    /// The records of destroyed QPs, and those of destroyed CQs.
    free: [Vec<&'static Record>; 2],
}

impl Allocator {
    fn free_records(&mut self, tag: Tag) -> Option<&mut Vec<&'static Record>> {
        let [of_qps, of_cqs] = &mut self.devices.get_mut(tag.device as usize)?.free;
        Some(if tag.kind == Kind::Qp { of_qps } else { of_cqs })
    }
}

impl ProcessCounts {
    pub(super) fn new(records: Records) -> Self {
        let counts = Self {
            records,
            allocator: Lock::new(Allocator { used: 1, devices: vec![] }, LockMode::any_thread()),
        };
        counts.publish_length();
        counts
    }

    pub(super) fn header(&self) -> Option<&Record> {
        self.records.all().first()
    }

    /// The device with that name, which is added if it is new.
    pub(super) fn device(&'static self, name: &Name) -> Option<DeviceCounts> {
        let allocator = &mut *self.allocator.lock(Patience::Endless).ok()?;
        let known = allocator.devices.iter().position(|device| device.name == *name);
        let number = known.map_or_else(|| self.add_device(allocator, name), |at| Ok(at as u32));
        Some(DeviceCounts {
            counts: self,
            number: number.inspect_err(|it| self.leave_out(it)).ok()?,
        })
    }

    /// The sum over every QP that the process has had.
    pub(super) fn total(&self, count: Count) -> u64 {
        let is_of_qp = |record: &&Record| record.tag().is_some_and(|tag| tag.kind == Kind::Qp);
        let of_qps = self.records.all().iter().skip(1).filter(is_of_qp);
        of_qps.map(|record| record.get(count as usize)).fold(0, u64::wrapping_add)
    }

    fn add_device(&'static self, allocator: &mut Allocator, name: &Name) -> Result<u32> {
        allocator.devices.try_reserve(1)?;
        let (record, device) = (self.new_record(allocator)?, allocator.devices.len() as u32);
        record.set_name(name);
        record.set_tag(Tag { kind: Kind::Device, is_live: false, device });
        allocator.devices.push(DeviceRecords { name: *name, free: Default::default() });
        Ok(device)
    }

    fn take_record(&'static self, tag: Tag) -> Result<&'static Record> {
        let allocator = &mut *self.allocator.lock(Patience::Endless)?;
        let used = allocator.used;
        let free = allocator.free_records(tag).ok_or(Error::OUT_OF_MEMORY)?;
        if let Some(record) = free.pop() {
            return Ok(record);
        }
        // The list has room for every record, so that destroying a queue never allocates.
        free.try_reserve(used)?;
        self.new_record(allocator)
    }

    fn new_record(&'static self, allocator: &mut Allocator) -> Result<&'static Record> {
        if allocator.used == self.records.all().len() {
            self.records.grow()?;
            self.publish_length();
        }
        let record = self.records.all().get(allocator.used).ok_or(Error::OUT_OF_MEMORY)?;
        allocator.used += 1;
        Ok(record)
    }

    fn publish_length(&self) {
        let bytes = size_of_val(self.records.all()) as u64;
        self.header().inspect(|first| first.set(header::LENGTH, bytes));
    }

    /// A queue that gets no record still works. The user is told once.
    fn leave_out(&self, error: &Error) {
        if let Some(first) = self.header().filter(|first| first.get(header::INCOMPLETE) == 0) {
            first.set(header::INCOMPLETE, 1);
            log::complain(format_args!("the counts leave out some queues: {error}"));
        }
    }
}
