//! Calls into the emulator that is loaded in this process.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::stats::Counters;

/// A ring in this process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingInfo {
    pub address: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CqInfo {
    pub icid: u16,
    pub ring: RingInfo,
    /// What the kernel granted. The NIC fills one fewer.
    pub slots: u32,
    /// Where the provider mapped the recovery record, if it did.
    pub record: Option<u64>,
}

/// An SQ or an RQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueInfo {
    pub icid: u16,
    pub ring: RingInfo,
    /// Where the provider mapped the recovery record, if it did.
    pub record: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpInfo {
    /// The provider's value for the `qp_handle` of CQEs.
    pub cqe_handle: u64,
    pub sq: Option<QueueInfo>,
    pub rq: Option<QueueInfo>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SrqInfo {
    pub id: u16,
    pub ring: RingInfo,
    /// The address of the `rdma_srq_producers`.
    pub producers: u64,
}

/// The kernel objects that this process holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub contexts: usize,
    pub pds: usize,
    pub mrs: usize,
    pub cqs: usize,
    pub qps: usize,
    pub srqs: usize,
    pub xrcds: usize,
}

/// What the functions here send to the emulator's `qedr_emu_call`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Cq { cmd_fd: RawFd, handle: u32 },
    Qp { cmd_fd: RawFd, handle: u32 },
    Srq { cmd_fd: RawFd, handle: u32 },
    DoorbellPage { cmd_fd: RawFd },
    Counters,
    Objects,
    FailCommand(u64),
    FailMmap(u64),
    TakeNextFreedNumber { cmd_fd: RawFd },
    BorrowFreedNumbers { cmd_fd: RawFd },
    NumbersElsewhere { cmd_fd: RawFd },
}

/// Takes a [`Call`] as JSON and writes the answer as JSON. Returns its length, or minus an errno.
pub type Entry = unsafe extern "C" fn(*const u8, usize, *mut u8, usize) -> isize;

pub fn cq(cmd_fd: RawFd, handle: u32) -> io::Result<CqInfo> {
    call(&Call::Cq { cmd_fd, handle })
}

pub fn qp(cmd_fd: RawFd, handle: u32) -> io::Result<QpInfo> {
    call(&Call::Qp { cmd_fd, handle })
}

pub fn srq(cmd_fd: RawFd, handle: u32) -> io::Result<SrqInfo> {
    call(&Call::Srq { cmd_fd, handle })
}

/// The addresses at which the provider mapped the context's doorbell page.
pub fn doorbell_page(cmd_fd: RawFd) -> io::Result<Range<u64>> {
    call(&Call::DoorbellPage { cmd_fd })
}

/// This process's counts so far, over all its NICs.
pub fn counters() -> io::Result<Counters> {
    call(&Call::Counters)
}

pub fn objects() -> io::Result<Objects> {
    call(&Call::Objects)
}

/// Fails the `nth` kernel command from now with ENOMEM: 1 is the next, and 0 cancels.
pub fn fail_command(nth: u64) -> io::Result<()> {
    call(&Call::FailCommand(nth))
}

/// Fails the `nth` mmap of a device from now with ENOMEM: 1 is the next, and 0 cancels.
pub fn fail_mmap(nth: u64) -> io::Result<()> {
    call(&Call::FailMmap(nth))
}

/// Has the next QP number that a RESET frees on the context's NIC taken at once, and for good, as
/// if by another process.
pub fn take_next_freed_number(cmd_fd: RawFd) -> io::Result<()> {
    call(&Call::TakeNextFreedNumber { cmd_fd })
}

/// From now on, after each RESET on the context's NIC, has the lowest free QP number taken as if by
/// another process, and given back once the next QP has been created.
pub fn borrow_freed_numbers(cmd_fd: RawFd) -> io::Result<()> {
    call(&Call::BorrowFreedNumbers { cmd_fd })
}

/// How many of the NIC's QP numbers this process has passed over because others had their blocks.
pub fn numbers_elsewhere(cmd_fd: RawFd) -> io::Result<u32> {
    call(&Call::NumbersElsewhere { cmd_fd })
}

/// Whether this process runs under the emulator.
pub fn is_emulated() -> bool {
    entry().is_some()
}

fn entry() -> Option<Entry> {
    // SAFETY: the name is a C string, and the emulator defines that symbol as an `Entry`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"qedr_emu_call".as_ptr())) }
}

fn call<T: DeserializeOwned>(call: &Call) -> io::Result<T> {
    let entry =
        entry().ok_or_else(|| io::Error::other("not running under `qedr-rs run --emulate`"))?;
    let request = serde_json::to_vec(call)?;
    let mut answer = [0; 4096];
    // SAFETY: each pointer comes with the length of its buffer.
    let length =
        unsafe { entry(request.as_ptr(), request.len(), answer.as_mut_ptr(), answer.len()) };
    match usize::try_from(length) {
        Ok(length) => Ok(serde_json::from_slice(&answer[..length])?),
        Err(_) => Err(io::Error::from_raw_os_error(-length as i32)),
    }
}
