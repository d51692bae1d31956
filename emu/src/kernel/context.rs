//! A user context: what it is told about the NIC, its mappings, and its end.

use std::ops::Range;
use std::os::fd::RawFd;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config::{Device, KernelLimit};
use qedr_hsi::{DPM_WINDOW_STRIDE, MAX_INLINE_ROCE, MAX_SGES, MAX_SQ_WQE_ELEMENTS};
use qedr_nic::{LDPM_LIMIT, QpId, Recorded};
use rdma_core_sys::kernel::*;

use super::caller::{Caller, DriverData, require};
use super::device::{MAX_CQES, MAX_WRS, cpus};
use crate::driver::Kind;
use crate::driver::events::EventFile;
use crate::process::memory::{self, PAGE_BYTES};
use crate::process::trap;

/// The key of the doorbell page. Those of the recovery records follow it, two for each handle.
const DOORBELL_KEY: u64 = 0;
const EDPM_TRANSACTION_BYTES: u8 = 64;

fn windows(device: &Device) -> u16 {
    device.dpm_windows.unwrap_or(cpus())
}

fn doorbell_bytes(device: &Device) -> u64 {
    u64::from(windows(device).max(4)).next_power_of_two() * DPM_WINDOW_STRIDE as u64
}

fn dpm_flags(device: &Device) -> u32 {
    let roce = QEDR_DPM_TYPE_ROCE_ENHANCED | QEDR_DPM_TYPE_ROCE_LEGACY;
    if device.has(KernelLimit::NoDpm) {
        QEDR_DPM_TYPE_NONE
    } else if device.iwarp {
        QEDR_DPM_TYPE_IWARP_LEGACY
    } else if device.has(KernelLimit::NoEdpmMode) {
        roce
    } else {
        roce | QEDR_DPM_TYPE_ROCE_EDPM_MODE
    }
}

impl Caller<'_> {
    pub(super) fn page(&mut self) -> Result<usize> {
        self.context().page.ok_or(Errno::EINVAL)
    }

    /// Returns the number of completion vectors.
    pub(super) fn get_context(&mut self, data: &DriverData) -> Result<u32> {
        require(self.context().page.is_none(), Errno::EINVAL)?;
        let (device, asked) =
            (self.device(), data.request::<qedr_alloc_ucontext_req>().context_flags);
        let grants = |flag: u32, unless| asked & flag != 0 && !device.has(unless);
        let mut response = qedr_alloc_ucontext_resp {
            db_pa: DOORBELL_KEY,
            db_size: doorbell_bytes(device) as u32,
            max_send_wr: MAX_WRS,
            max_recv_wr: MAX_WRS,
            max_srq_wr: MAX_WRS,
            // Linux gives the largest WQE's elements here, and never fills in the SRQ's limit.
            sges_per_send_wr: MAX_SQ_WQE_ELEMENTS as u32,
            sges_per_recv_wr: MAX_SGES as u32,
            max_cqes: MAX_CQES,
            dpm_flags: dpm_flags(device) as u8,
            wids_enabled: 1,
            wid_count: windows(device),
            ..Default::default()
        };
        if grants(QEDR_SUPPORT_DPM_SIZES, KernelLimit::NoDpmSizes) {
            response.dpm_flags |= QEDR_DPM_SIZES_SET as u8;
            response.ldpm_limit_size = LDPM_LIMIT as u16;
            response.edpm_trans_size = EDPM_TRANSACTION_BYTES;
            response.edpm_limit_size = MAX_INLINE_ROCE as u16;
        }
        data.response.put(&response)?;
        let edpm_mode = grants(QEDR_ALLOC_UCTX_EDPM_MODE, KernelLimit::NoEdpmMode);
        self.context().page = Some(self.nic().add_page(windows(device), edpm_mode));
        self.context().has_records = grants(QEDR_ALLOC_UCTX_DB_REC, KernelLimit::NoRecovery);
        Ok(cpus().into())
    }

    pub(super) fn open_async_events(&mut self) -> Result<RawFd> {
        let (file, descriptor) = EventFile::open()?;
        self.context().async_events.get_or_insert(file);
        Ok(descriptor)
    }

    /// The mmap key of the recovery record of an object's first or second queue, or 0 for none.
    pub(super) fn record_key(&mut self, handle: u32, queue: u64) -> u64 {
        let key = doorbell_bytes(self.device()) + (2 * u64::from(handle) + queue) * PAGE_BYTES;
        if self.context().has_records { key } else { 0 }
    }

    pub(super) fn mmap(&mut self, key: u64, length: usize) -> Result<u64> {
        let (device, page) = (self.device(), self.page()?);
        let bytes = (length as u64).checked_next_multiple_of(PAGE_BYTES).ok_or(Errno::EINVAL)?;
        if key == DOORBELL_KEY {
            require(bytes == doorbell_bytes(device), Errno::EINVAL)?;
            let start = match device.inert {
                true => memory::map_pages(length)?,
                false => memory::map_doorbells(length, self.nic_index())?,
            };
            trap::watch(trap::Page {
                addresses: start..start + bytes,
                nic: self.nic_index(),
                number: page,
            });
            return Ok(start);
        }
        let (queue, qp) =
            self.recorded_queue(key).filter(|_| bytes == PAGE_BYTES).ok_or(Errno::EINVAL)?;
        let address = memory::map_pages(length)?;
        match qp {
            Some(id) => self.with_qp(id, |nic, _| nic.set_record(queue, address)),
            None => self.nic().set_record(queue, address),
        }
        Ok(address)
    }

    pub fn doorbell_addresses(&mut self) -> Result<Range<u64>> {
        trap::addresses(self.nic_index(), self.page()?).ok_or(Errno::ENOENT)
    }

    fn recorded_queue(&mut self, key: u64) -> Option<(Recorded, Option<QpId>)> {
        let index = key.checked_sub(doorbell_bytes(self.device()))? / PAGE_BYTES;
        let (handle, queue) = (u32::try_from(index / 2).ok()?, index % 2);
        match (self.kind(handle).ok().filter(|_| self.record_key(handle, queue) == key)?, queue) {
            (Kind::Cq(icid), 0) => Some((Recorded::Cq(icid), None)),
            (Kind::Qp(id), _) => self.with_qp(id, |nic, icid| {
                let info = nic.qp_info(icid)?;
                let queues =
                    [info.sq.and(Some(Recorded::Sq(icid))), info.rq.and(Some(Recorded::Rq(icid)))];
                Some((queues[queue as usize]?, Some(id)))
            }),
            _ => None,
        }
    }

    /// Writes no flush CQEs: the program may have freed its rings, which Linux would have pinned.
    pub(super) fn close(mut self) {
        let handles: Vec<_> = self.context().objects.iter().map(|(handle, _)| handle).collect();
        for handle in handles {
            self.release(handle as u32);
        }
        if let Ok(page) = self.page() {
            self.nic().remove_page(page);
            trap::forget(self.nic_index(), page);
        }
        self.machine.contexts.remove(self.context);
    }
}
