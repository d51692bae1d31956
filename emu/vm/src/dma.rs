//! The addresses that the NIC model uses: guest-physical ones, and windows onto page lists.
//!
//! The model takes a ring or a region to be contiguous, so each gets a window of its own. As in
//! the firmware, the driver's list is read at each access.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use qedr_emu_api::RingInfo;
use qedr_nic::Unmapped;
use slab::Slab;

use crate::ram::Ram;

pub const PAGE_BYTES: u64 = 4096;
/// Larger than any region. The first window is physical memory.
const WINDOW_BYTES: u64 = 1 << 42;

#[derive(Clone, Copy)]
pub struct PageList {
    pub table: u64,
    pub pages: u64,
    /// If the table lists other tables, how many pages each of those lists. Otherwise 0.
    pub pages_in_leaf: u64,
}

pub struct Dma {
    ram: Ram,
    windows: Slab<PageList>,
}

impl Dma {
    pub fn new(ram: Ram) -> Self {
        Self { ram, windows: Slab::new() }
    }

    /// Returns the window's address.
    pub fn map(&mut self, list: PageList) -> u64 {
        (self.windows.insert(list) as u64 + 1) * WINDOW_BYTES
    }

    pub fn map_ring(&mut self, table: u64, pages: u64) -> RingInfo {
        let address = self.map(PageList { table, pages, pages_in_leaf: 0 });
        RingInfo { address, bytes: pages * PAGE_BYTES }
    }

    /// Closes the window that holds `address`, so that a late access fails.
    pub fn unmap(&mut self, address: u64) {
        self.windows.try_remove((address / WINDOW_BYTES).wrapping_sub(1) as usize);
    }

    fn physical(&self, address: u64) -> Result<u64, Unmapped> {
        let Some(window) = (address / WINDOW_BYTES).checked_sub(1) else { return Ok(address) };
        let page = address % WINDOW_BYTES / PAGE_BYTES;
        let list = self.windows.get(window as usize).filter(|list| page < list.pages);
        let PageList { table, pages_in_leaf, .. } = *list.ok_or(Unmapped)?;
        let entry = |table: u64, index: u64| {
            Ok(self.ram.word(table.saturating_add(8 * index))?.load(Acquire))
        };
        let start = match pages_in_leaf {
            0 => entry(table, page)?,
            _ => entry(entry(table, page / pages_in_leaf)?, page % pages_in_leaf)?,
        };
        Ok(start.saturating_add(address % PAGE_BYTES))
    }

    pub fn word(&self, address: u64) -> Result<&AtomicU64, Unmapped> {
        self.ram.word(self.physical(address)?)
    }

    pub fn load(&self, address: u64) -> Result<u64, Unmapped> {
        Ok(self.word(address)?.load(SeqCst))
    }

    pub fn store(&self, address: u64, value: u64) -> Result<(), Unmapped> {
        self.word(address).map(|word| word.store(value, SeqCst))
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        by_pages(address, into.len()).try_for_each(|(address, part)| {
            let from = self.ram.bytes(self.physical(address)?, part.len())?;
            into[part].iter_mut().zip(from).for_each(|(to, from)| *to = from.load(Acquire));
            Ok(())
        })
    }

    /// The bytes become visible in order.
    pub fn write(&self, address: u64, from: &[u8]) -> Result<(), Unmapped> {
        by_pages(address, from.len()).try_for_each(|(address, part)| {
            let into = self.ram.bytes(self.physical(address)?, part.len())?;
            into.iter().zip(&from[part]).for_each(|(to, from)| to.store(*from, Release));
            Ok(())
        })
    }
}

/// The address of each page's share of a transfer, and its place in the transfer.
fn by_pages(address: u64, length: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (start, at) = (done, address.wrapping_add(done as u64));
        done = length.min(done + (PAGE_BYTES - at % PAGE_BYTES) as usize);
        (start < length).then_some((at, start..done))
    })
}

#[cfg(test)]
#[test]
fn a_window_joins_scattered_pages_and_ends_with_them() {
    let mut dma = Dma::new(Ram::new().unwrap().0);
    // A root at 0x1000, with two leaves of one page each.
    for (entry, value) in [(0x1000, 0x2000), (0x1008, 0x3000), (0x2000, 0x9000), (0x3000, 0x5000)] {
        dma.store(entry, value).unwrap();
    }
    let window = dma.map(PageList { table: 0x1000, pages: 2, pages_in_leaf: 1 });
    dma.write(window + 0xffe, b"abcd").unwrap();
    let mut halves = [[0; 2]; 2];
    dma.read(0x9ffe, &mut halves[0]).and(dma.read(0x5000, &mut halves[1])).unwrap();
    assert_eq!(halves.as_flattened(), b"abcd");
    assert_eq!(dma.write(window + 0x1fff, b"ab"), Err(Unmapped));
    assert_eq!(dma.load(crate::ram::RAM_BYTES as u64), Err(Unmapped));
    dma.unmap(window);
    assert_eq!(dma.load(window), Err(Unmapped));
}
