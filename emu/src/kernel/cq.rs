//! Completion queues.

use nix::Result;
use nix::errno::Errno;
use qedr_hsi::CQE_BYTES;
use qedr_nic::doorbell::CQ_OFFSET;
use rdma_core_sys::kernel::*;

use super::caller::{Caller, DriverData, require};
use super::device::{MAX_CQES, cpus};
use crate::driver::Kind;
use crate::driver::events::EventFile;
use crate::node;
use crate::process::memory::PAGE_BYTES;

const SLOTS_IN_PAGE: u32 = PAGE_BYTES as u32 / CQE_BYTES as u32;

impl Caller<'_> {
    pub(super) fn create_cq(
        &mut self,
        request: ib_uverbs_ex_create_cq,
        data: &DriverData,
    ) -> Result<ib_uverbs_create_cq_resp> {
        require(request.comp_vector < cpus().into(), Errno::EINVAL)?;
        let channel = match request.comp_channel {
            ..0 => None,
            descriptor => Some(node::get_as::<EventFile>(descriptor).ok_or(Errno::EBADF)?),
        };
        require(request.flags == 0, Errno::EOPNOTSUPP)?;
        require(request.cqe <= MAX_CQES && self.nic().cq_count() < self.max_cqs(), Errno::EINVAL)?;

        let slots = (request.cqe + 1).next_multiple_of(SLOTS_IN_PAGE).min(MAX_CQES);
        let qedr_create_cq_ureq { addr, len } = data.request();
        let (page, ring) = (
            self.page()?,
            self.pin_ring(addr, len, u64::from(slots) * CQE_BYTES as u64).or(Err(Errno::EINVAL))?,
        );
        let icid = self.nic().add_cq(page, ring, slots);
        let cq_handle = self.add_with_events(Kind::Cq(icid), vec![], request.user_handle, channel);
        let db_rec_addr = self.record_key(cq_handle, 0);
        data.response.put(&qedr_create_cq_uresp {
            db_offset: CQ_OFFSET,
            icid,
            reserved: 0,
            db_rec_addr,
        })?;
        Ok(ib_uverbs_create_cq_resp { cq_handle, cqe: slots, ..Default::default() })
    }

    pub(super) fn destroy_cq(&mut self, handle: u32) -> Result<ib_uverbs_destroy_cq_resp> {
        self.destroy(Self::cq, handle).map(|reported| ib_uverbs_destroy_cq_resp {
            comp_events_reported: reported.completions,
            async_events_reported: reported.others,
        })
    }
}
