//! The QP numbers that stay taken when this process ends, however it ends.
//!
//! Each process has its own blocks of numbers, and its own model of the kernel. So that a leak
//! lasts for the run, it is noted in a file, where the next owner of the block finds it.

use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use qedr_emu_api::config::LEAKS_FILE;

use crate::process::{errno, memory};
use crate::run::Run;

/// A bit for each icid of one NIC.
pub struct Leaks(&'static [AtomicU64; (1 << u16::BITS) / 64]);

impl Leaks {
    pub fn open(run: &Run, nic: usize) -> Result<Self> {
        let path = run.directory.join(format!("{LEAKS_FILE}{nic}"));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        memory::map_counters(&file.map_err(errno)?).map(Self)
    }

    pub fn contains(&self, icid: u16) -> bool {
        let (word, bit) = self.place(icid);
        word.load(Relaxed) & bit != 0
    }

    pub fn set(&self, icid: u16, leaks: bool) {
        let (word, bit) = self.place(icid);
        if leaks {
            word.fetch_or(bit, Relaxed);
        } else {
            word.fetch_and(!bit, Relaxed);
        }
    }

    fn place(&self, icid: u16) -> (&AtomicU64, u64) {
        (&self.0[usize::from(icid / 64)], 1 << (icid % 64))
    }
}
