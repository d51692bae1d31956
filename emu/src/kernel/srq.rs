//! Shared receive queues.

use nix::Result;
use nix::errno::Errno;
use qedr_hsi::{MAX_SGES, RdmaSrqProducers};
use qedr_nic::{SrqSpec, Xrc};
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::{IBV_SRQ_LIMIT, IBV_SRQ_MAX_WR};

use super::caller::{Caller, DriverData, require};
use super::device::MAX_WRS;
use crate::driver::{Kind, Srq};

impl Caller<'_> {
    pub(super) fn create_srq(
        &mut self,
        request: ib_uverbs_create_xsrq,
        data: &DriverData,
    ) -> Result<ib_uverbs_create_srq_resp> {
        let ib_uverbs_create_xsrq { pd_handle, xrcd_handle, cq_handle, max_wr, max_sge, .. } =
            request;
        let (xrc, uses) = match request.srq_type {
            IB_UVERBS_SRQT_BASIC => (None, vec![pd_handle]),
            IB_UVERBS_SRQT_XRC => {
                let xrc = Xrc { domain: self.xrcd(xrcd_handle)?, cq: self.cq(cq_handle)? };
                (Some(xrc), vec![pd_handle, xrcd_handle, cq_handle])
            }
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let pd = self.pd(pd_handle)?;
        require(max_wr <= MAX_WRS, Errno::EINVAL)?;

        let qedr_create_srq_ureq { prod_pair_addr: producers, srq_addr, srq_len } = data.request();
        let ring = self.pin_ring(srq_addr, srq_len, 0).or(Err(Errno::EFAULT))?;
        self.pin(producers, size_of::<RdmaSrqProducers>() as u64, true).or(Err(Errno::EFAULT))?;
        let id = self.nic().add_srq(SrqSpec { pd, ring, producers, xrc }).ok_or(Errno::EFAULT)?;
        let srq = Srq { id, is_xrc: xrc.is_some(), max_wr, limit: 0 };
        let srq_handle = self.add_with_events(Kind::Srq(srq), uses, request.user_handle, None);
        data.response.put(&qedr_create_srq_uresp { srq_id: id, ..Default::default() })?;
        let srqn = if srq.is_xrc { id.into() } else { 0 };
        Ok(ib_uverbs_create_srq_resp { srq_handle, max_wr, max_sge, srqn, ..Default::default() })
    }

    pub(super) fn modify_srq(&mut self, request: ib_uverbs_modify_srq) -> Result<()> {
        let (srq, limit) = (self.srq(request.srq_handle)?, request.srq_limit);
        require(request.attr_mask & IBV_SRQ_MAX_WR == 0, Errno::EINVAL)?;
        if request.attr_mask & IBV_SRQ_LIMIT != 0 {
            require(limit < srq.max_wr, Errno::EINVAL)?;
            self.nic().set_srq_limit(srq.id, limit);
            self.context().objects[request.srq_handle as usize].kind =
                Kind::Srq(Srq { limit, ..srq });
        }
        Ok(())
    }

    /// Linux gives the device's limits, not the queue's.
    pub(super) fn query_srq(&mut self, handle: u32) -> Result<ib_uverbs_query_srq_resp> {
        let srq_limit = self.srq(handle)?.limit;
        Ok(ib_uverbs_query_srq_resp {
            max_wr: MAX_WRS,
            max_sge: MAX_SGES as u32,
            srq_limit,
            reserved: 0,
        })
    }
}
