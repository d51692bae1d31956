//! Protection domains and memory regions.

use nix::Result;
use nix::errno::Errno;
use qedr_nic::{Access, Region};
use rdma_core_sys::kernel::*;

use super::caller::{Caller, DriverData, require};
use super::device::MAX_PDS;
use crate::driver::Kind;
use crate::process::memory::{self, PAGE_BYTES};

const REMOTE_CHANGE: u32 = IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC;
const REMOTE: u32 = REMOTE_CHANGE | IB_UVERBS_ACCESS_REMOTE_READ;
const KNOWN: u32 = (2 * IB_UVERBS_ACCESS_HUGETLB - 1) | IB_UVERBS_ACCESS_OPTIONAL_RANGE;

impl Caller<'_> {
    pub(super) fn alloc_pd(&mut self, data: &DriverData) -> Result<ib_uverbs_alloc_pd_resp> {
        let pds = &mut self.driver().pds;
        require(pds.len() < MAX_PDS, Errno::EINVAL)?;
        data.response.put(&qedr_alloc_pd_uresp { pd_id: pds.vacant_key() as u32, reserved: 0 })?;
        let kind = Kind::Pd(pds.insert(()) as u32);
        Ok(ib_uverbs_alloc_pd_resp { pd_handle: self.add(kind, vec![]), ..Default::default() })
    }

    pub(super) fn reg_mr(&mut self, request: ib_uverbs_reg_mr) -> Result<ib_uverbs_reg_mr_resp> {
        let ib_uverbs_reg_mr { start, length, hca_va, pd_handle, access_flags, .. } = request;
        let has = |flags: u32| access_flags & flags != 0;
        require(start % PAGE_BYTES == hca_va % PAGE_BYTES && !has(!KNOWN), Errno::EINVAL)?;
        require(has(IB_UVERBS_ACCESS_LOCAL_WRITE) || !has(REMOTE_CHANGE), Errno::EINVAL)?;
        require(!has(IB_UVERBS_ACCESS_ON_DEMAND), Errno::EINVAL)?;
        let pd = self.pd(pd_handle)?;
        let is_written = has(IB_UVERBS_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_MW_BIND);
        self.pin(start, length, is_written).or(Err(Errno::EFAULT))?;
        memory::leave_edges_to_children(start, length);
        let region =
            Region { pd, address: start, iova: hca_va, length, access: Access(access_flags) };
        let key = self.nic().add_region(region).ok_or(Errno::ENOMEM)?;
        Ok(ib_uverbs_reg_mr_resp {
            mr_handle: self.add(Kind::Mr(key), vec![pd_handle]),
            lkey: key,
            rkey: if has(REMOTE) { key } else { 0 },
            ..Default::default()
        })
    }
}
