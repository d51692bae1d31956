//! The shared receive queue (SRQ): one pool of buffers for many QPs.
//!
//! Its receives can complete in any order and in several CQs. So each WQE starts with a header that
//! holds its `wr_id`, which the NIC copies into the CQE (`rdma_srq_wqe_header`). An XRC SRQ is the
//! same, but for having a CQ of its own.

use qedr_hsi::{MAX_SGES, RdmaSrqProducers, RdmaSrqSge, RdmaSrqWqeHeader};
use rdma_core_sys::verbs::ibv_sge;
use zerocopy::transmute;

use super::cq::CompletionQueue;
use super::ledger::SrqLedger;
use super::receive::Receives;
use super::request::refuse;
use super::teardown::CqBinding;
use crate::hw::pages::Pages;
use crate::hw::srq_producers::SrqProducers;
use crate::hw::work_ring::WorkRing;
use crate::os::cpu::atomic::Ordering::Release;
use crate::os::error::{self, Refusal};
use crate::os::heap::Shared;
use crate::os::lock::{Lock, LockMode};

/// What an SRQ's lock guards.
pub struct SrqPoster {
    /// How many receives have been staged, and how many elements they took.
    receives: u32,
    elements: u32,
    /// The queue was full at this many receives, when we last looked at the ledger.
    full_at: u32,
    depth: u32,
    ledger: Shared<SrqLedger>,
    ring: WorkRing,
    producers: SrqProducers,
}

impl Receives for SrqPoster {
    const VERB: &str = "ibv_post_srq_recv";

    #[inline(always)]
    fn stage(&mut self, wr_id: u64, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        if self.receives == self.full_at {
            // The NIC fetches WQEs in order. So each completion frees one more of the oldest.
            self.full_at = self.ledger.freed().wrapping_add(self.depth);
            if self.receives == self.full_at {
                return refuse(Refusal::Full);
            }
        }
        let (wr_id, num_sges) = (wr_id.into(), sges.len() as u8);
        self.receives = self.receives.wrapping_add(1);
        self.elements = self.elements.wrapping_add(1 + u32::from(num_sges));
        self.ring.append(
            #[inline(always)]
            |ring| {
                ring.push(transmute!(RdmaSrqWqeHeader { wr_id, num_sges, reserved: [0; 7] }));
                for sge in sges {
                    let (addr, length, l_key) =
                        (sge.addr.into(), sge.length.into(), sge.lkey.into());
                    ring.push(transmute!(RdmaSrqSge { addr, length, l_key }));
                }
            },
        );
        Ok(())
    }

    #[inline(always)]
    fn post_staged(&mut self) {
        let (sge_prod, wqe_prod) = (self.elements.into(), self.receives.into());
        self.ledger.posted.store(self.receives, Release);
        self.producers.publish(RdmaSrqProducers { sge_prod, wqe_prod });
    }

    #[inline(always)]
    fn posts_one_by_one(&self) -> bool {
        false
    }
}

#[repr(C)]
pub struct SharedReceiveQueue {
    pub poster: Lock<SrqPoster>,
    pub(super) ledger: Shared<SrqLedger>,
    pub depth: u16,
    /// An XRC SRQ's row in its CQ.
    xrc: Option<CqBinding>,
}

impl SharedReceiveQueue {
    pub fn new(depth: u16, mode: LockMode) -> error::Result<Self> {
        let ledger = Shared::new(SrqLedger::default())?;
        let poster = SrqPoster {
            receives: 0,
            elements: 0,
            full_at: depth.into(),
            depth: depth.into(),
            ledger: ledger.clone(),
            ring: WorkRing::new(depth, 1 + MAX_SGES)?,
            producers: SrqProducers::new()?,
        };
        Ok(Self { poster: Lock::new(poster, mode), ledger, depth, xrc: None })
    }

    /// The ring's pages, and those of the counters.
    pub fn pages(&mut self) -> (&Pages, &Pages) {
        let poster = self.poster.get_mut();
        (poster.ring.pages(), poster.producers.pages())
    }

    /// What tells it from every other SRQ that exists.
    pub fn identity(&self) -> usize {
        std::ptr::from_ref(&*self.ledger).addr()
    }

    /// Lets XRC CQEs in `cq` name this SRQ by `id`.
    pub fn complete_in(&mut self, cq: &Shared<CompletionQueue>, id: u16) -> error::Result<()> {
        self.xrc = Some(CqBinding::for_xrc_srq(cq, id, &self.ledger)?);
        Ok(())
    }

    /// Follows the kernel's destroy.
    pub fn destroy(self) {
        if let Some(binding) = &self.xrc {
            let _ = binding.remove_queue();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_srq_fills_and_empties_across_the_wrap_of_its_counts() {
        let mut srq = SharedReceiveQueue::new(4, LockMode::any_thread()).unwrap();
        let (poster, start) = (srq.poster.get_mut(), u32::MAX - 5);
        (poster.receives, poster.elements, poster.full_at) = (start, u32::MAX - 2, start);
        srq.ledger.free(start, true);
        for round in 1..=3 {
            let staged = (0..9).take_while(|_| poster.stage(0, &[ibv_sge::default()]).is_ok());
            assert_eq!(staged.count(), 4);
            poster.post_staged();
            let counts = (poster.receives, poster.elements);
            assert_eq!(counts, (start.wrapping_add(4 * round), 8 * round - 3));
            srq.ledger.free_up_to(9, true);
        }
    }
}
