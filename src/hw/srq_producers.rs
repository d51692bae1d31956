//! The counters that the NIC reads in place of an SRQ doorbell.

use qedr_hsi::RdmaSrqProducers;

use super::barrier;
use super::pages::Pages;
use crate::os::error::Result;

pub struct SrqProducers(Pages);

impl SrqProducers {
    pub fn new() -> Result<Self> {
        Pages::zeroed(size_of::<RdmaSrqProducers>()).map(Self)
    }

    pub fn pages(&self) -> &Pages {
        &self.0
    }

    /// One store, so the NIC never sees one counter ahead of the other.
    #[inline(always)]
    pub fn publish(&mut self, producers: RdmaSrqProducers) {
        barrier::before_publishing();
        // SAFETY: the start of a page is aligned, and `&mut self` makes this the only writer.
        unsafe { self.0.start().cast::<u64>().write_volatile(zerocopy::transmute!(producers)) };
    }
}
