//! An SRQ has no doorbell. The NIC reads two counters from our memory whenever it wants a receive
//! (`qedr_post_srq_recv`, in Linux's `qedr/verbs.c`).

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
        // Without this, the NIC could see the new counts before the WQEs that they stand for.
        barrier::before_publishing();
        // SAFETY: the start of a page is aligned, and `&mut self` makes this the only writer.
        unsafe { self.0.start().cast::<u64>().write_volatile(zerocopy::transmute!(producers)) };
    }
}
