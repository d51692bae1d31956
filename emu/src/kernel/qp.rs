//! Creating and destroying queue pairs.

use std::cmp::Reverse;

use nix::Result;
use nix::errno::Errno;
use qedr_hsi::MAX_SGES;
use qedr_nic::doorbell::{IWARP_RQ2_OFFSET, SQ_OFFSET, rq_offset};
use qedr_nic::{QpSpec, Receives, Sends, State};
use rdma_core_sys::kernel::*;

use super::device::MAX_WRS;
use super::iwarp::QpAddress;
use super::objects::Kind;
use super::{Caller, DriverData, require};
use crate::memory::PAGE_BYTES;

const MAX_IWARP_SQ_BYTES: u64 = 1536 * PAGE_BYTES;
const MAX_IWARP_RQ_BYTES: u64 = 512 * PAGE_BYTES;

pub struct Qp {
    pub qp_type: u32,
    /// What the program has asked for. The state here does not follow errors that the NIC meets.
    pub settings: ib_uverbs_query_qp_resp,
    pub xrcd: Option<u32>,
    pub handles: usize,
}

impl Caller<'_> {
    pub(super) fn create_qp(
        &mut self,
        request: ib_uverbs_ex_create_qp,
        data: &DriverData,
    ) -> Result<ib_uverbs_create_qp_resp> {
        self.check_qp(&request)?;
        let qp_type = u32::from(request.qp_type);
        let (spec, uses) = match qp_type {
            IB_UVERBS_QPT_XRC_TGT => (self.xrc_target(request.pd_handle)?, vec![request.pd_handle]),
            _ => self.with_rings(&request, data.request())?,
        };
        let icid = self.take_icid()?;
        self.nic().add_qp(icid, spec);

        let ib_uverbs_ex_create_qp {
            max_send_wr, max_send_sge, max_inline_data, sq_sig_all, ..
        } = request;
        let (max_recv_wr, max_recv_sge) = match spec.receives {
            Receives::None => (0, 0),
            _ => (request.max_recv_wr, request.max_recv_sge),
        };
        let settings = ib_uverbs_query_qp_resp {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            sq_sig_all,
            ..Default::default()
        };
        let xrcd = if let Receives::Xrc { domain } = spec.receives { Some(domain) } else { None };
        self.driver().qps.insert(icid, Qp { qp_type, settings, xrcd, handles: 1 });
        let qp_handle = self.add_with_events(Kind::Qp(icid), uses, request.user_handle, None);
        if spec.sends.is_some() {
            data.response.put(&self.describe_doorbells(qp_handle, icid, spec.receives))?;
        }
        let qpn = self.nic().qp_number(icid);
        Ok(ib_uverbs_create_qp_resp {
            qp_handle,
            qpn,
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            ..Default::default()
        })
    }

    fn check_qp(&self, request: &ib_uverbs_ex_create_qp) -> Result<()> {
        let is_offered = match request.qp_type.into() {
            IB_UVERBS_QPT_RC => true,
            IB_UVERBS_QPT_XRC_INI | IB_UVERBS_QPT_XRC_TGT => !self.device().iwarp,
            _ => false,
        };
        require(
            is_offered && request.create_flags == 0 && request.comp_mask == 0,
            Errno::EOPNOTSUPP,
        )?;
        let fits = request.max_send_wr <= MAX_WRS
            && request.max_send_sge.max(request.max_recv_sge) <= MAX_SGES as u32
            && request.max_inline_data <= self.max_inline();
        require(fits, Errno::EINVAL)
    }

    /// The driver sees none of the provider's request, so the handle in its CQEs is 0.
    fn xrc_target(&mut self, xrcd_handle: u32) -> Result<QpSpec> {
        let receives = Receives::Xrc { domain: self.xrcd(xrcd_handle)? };
        Ok(QpSpec { page: self.page()?, pd: u32::MAX, cqe_handle: 0, sends: None, receives })
    }

    /// Also gives the handles that the QP uses.
    fn with_rings(
        &mut self,
        request: &ib_uverbs_ex_create_qp,
        rings: qedr_create_qp_ureq,
    ) -> Result<(QpSpec, Vec<u32>)> {
        let (pd, send_cq) = (self.pd(request.pd_handle)?, self.cq(request.send_cq_handle)?);
        let mut uses = vec![request.pd_handle, request.send_cq_handle];
        let receives = if u32::from(request.qp_type) == IB_UVERBS_QPT_XRC_INI {
            Receives::None
        } else if request.is_srq != 0 {
            let srq = self.srq(request.srq_handle)?;
            require(!srq.is_xrc, Errno::EINVAL)?;
            uses.extend([request.recv_cq_handle, request.srq_handle]);
            Receives::Shared { srq: srq.id, cq: self.cq(request.recv_cq_handle)? }
        } else {
            uses.push(request.recv_cq_handle);
            let cq = self.cq(request.recv_cq_handle)?;
            Receives::Own { ring: self.pin_ring(rings.rq_addr, rings.rq_len, 0)?, cq }
        };
        let sends =
            Some(Sends { ring: self.pin_ring(rings.sq_addr, rings.sq_len, 0)?, cq: send_cq });
        let is_long = rings.sq_len > MAX_IWARP_SQ_BYTES || rings.rq_len > MAX_IWARP_RQ_BYTES;
        require(!(self.device().iwarp && is_long), Errno::ENOMEM)?;
        let cqe_handle = u64::from(rings.qp_handle_hi) << 32 | u64::from(rings.qp_handle_lo);
        Ok((QpSpec { page: self.page()?, pd, cqe_handle, sends, receives }, uses))
    }

    fn describe_doorbells(
        &mut self,
        handle: u32,
        icid: u16,
        receives: Receives,
    ) -> qedr_create_qp_uresp {
        let mut response = qedr_create_qp_uresp {
            qp_id: self.nic().qp_number(icid),
            atomic_supported: self.has_atomics().into(),
            sq_db_offset: SQ_OFFSET,
            sq_icid: self.nic().sq_icid(icid),
            sq_db_rec_addr: self.record_key(handle, 0),
            ..Default::default()
        };
        if let Receives::Own { .. } = receives {
            let iwarp = self.device().iwarp;
            response.rq_db_offset = rq_offset(iwarp);
            response.rq_db2_offset = if iwarp { IWARP_RQ2_OFFSET } else { 0 };
            response.rq_icid = icid;
            response.rq_db_rec_addr = self.record_key(handle, 1);
        }
        response
    }

    /// The lowest that this process has free. They are even, and 0 is the kernel's own QP.
    fn take_icid(&mut self) -> Result<u16> {
        require(self.driver().qps.len() < self.max_qps(), Errno::ENOMEM)?;
        if self.driver().free_icids.is_empty() {
            let (nic, address) = (self.nic_index(), self.address());
            let (icids, port, socket) = self.machine.bus.wire.claim_block(nic, address)?;
            self.machine.service.iter().try_for_each(|service| service.watch(socket, port))?;
            self.driver()
                .free_icids
                .extend(icids.step_by(2).filter(|icid| *icid != 0).map(Reverse));
        }
        self.driver().free_icids.pop().map(|icid| icid.0).ok_or(Errno::ENOMEM)
    }

    /// Linux moves a connected QP to the error state before it destroys it.
    pub(super) fn flush_if_last_handle(&mut self, icid: u16) {
        if self.driver().qps[&icid].handles == 1 && !self.device().iwarp {
            let (nic, mut host) = self.machine.nic(self.nic_index());
            nic.modify_qp(&mut host, icid, State::Error, Default::default());
        }
    }

    pub(super) fn release_qp(&mut self, icid: u16) {
        let driver = self.driver();
        if let Some(qp) = driver.qps.get_mut(&icid).filter(|qp| qp.handles > 1) {
            qp.handles -= 1;
            return;
        }
        driver.qps.remove(&icid);
        driver.free_icids.push(Reverse(icid));
        self.nic().remove_qp(icid);
        let address = QpAddress { nic: self.nic_index(), icid };
        self.machine.unpaired.take_if(|unpaired| *unpaired == address);
    }
}
