//! The doorbell pages, each access to which faults.

use std::ops::Range;
use std::sync::Mutex;

use super::sync::lock;

/// A mapping of a context's doorbell page.
#[derive(Clone)]
pub struct Page {
    pub addresses: Range<u64>,
    pub nic: usize,
    /// The NIC's number for it.
    pub number: usize,
}

/// Apart from the machine, so that a fault of the program's never waits for that.
pub static PAGES: Mutex<Vec<Page>> = Mutex::new(Vec::new());

pub fn watch(page: Page) {
    let mut pages = lock(&PAGES);
    // One that overlaps has been unmapped.
    let Range { start, end } = page.addresses;
    pages.retain(|old| old.addresses.end <= start || end <= old.addresses.start);
    pages.push(page);
}

pub fn addresses(nic: usize, number: usize) -> Option<Range<u64>> {
    let pages = lock(&PAGES);
    Some(pages.iter().find(|page| (page.nic, page.number) == (nic, number))?.addresses.clone())
}

pub fn forget(nic: usize, number: usize) {
    lock(&PAGES).retain(|page| (page.nic, page.number) != (nic, number));
}

pub fn page_at(address: u64) -> Option<Page> {
    lock(&PAGES).iter().find(|page| page.addresses.contains(&address)).cloned()
}
