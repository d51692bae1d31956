//! Creating and destroying queue pairs.

use nix::Result;
use nix::errno::Errno;
use qedr_hsi::MAX_SGES;
use qedr_nic::doorbell::{IWARP_RQ2_OFFSET, SQ_OFFSET, rq_offset};
use qedr_nic::{Attributes, QpId, QpSpec, Receives, Recorded, Sends, State};
use rdma_core_sys::kernel::*;
use rdma_core_sys::verbs::IBV_QPS_INIT;

use super::caller::{Caller, DriverData, require};
use super::device::MAX_WRS;
use super::iwarp::QpAddress;
use crate::bus::Slot;
use crate::driver::{Kind, Qp};
use crate::process::memory::PAGE_BYTES;

const MAX_IWARP_SQ_BYTES: u64 = 1536 * PAGE_BYTES;
const MAX_IWARP_RQ_BYTES: u64 = 512 * PAGE_BYTES;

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
        self.ensure_free_icid()?;

        let ib_uverbs_ex_create_qp { max_send_wr, max_send_sge, max_inline_data, .. } = request;
        let (max_recv_wr, max_recv_sge) = match spec.receives {
            Receives::None => (0, 0),
            _ => (request.max_recv_wr, request.max_recv_sge),
        };
        let mut settings = ib_uverbs_query_qp_resp::default();
        if spec.sends.is_some() {
            (settings.max_send_wr, settings.max_send_sge) = (max_send_wr, max_send_sge);
        }
        if let Receives::Own { .. } = spec.receives {
            (settings.max_recv_wr, settings.max_recv_sge) = (max_recv_wr, max_recv_sge);
        }
        let xrcd = if let Receives::Xrc { domain } = spec.receives { Some(domain) } else { None };
        let (qp, index) = (Qp { qp_type, settings, xrcd, handles: 1 }, self.nic_index());
        let qps = &mut self.machine.drivers[index].qps;
        let id = qps.create(&mut self.machine.nics[index], spec, qp).ok_or(Errno::ENOMEM)?;
        let icid = qps.icid(id).ok_or(Errno::ENOMEM)?;
        self.driver().note_leak(icid);
        if self.context().has_records {
            self.with_qp(id, |nic, icid| {
                [Recorded::Sq(icid), Recorded::Rq(icid)].map(|queue| nic.add_unmapped_record(queue))
            });
        }
        xrcd.map(|domain| self.driver().xrcds[domain as usize].targets.insert(icid, id));
        let qp_handle = self.add_with_events(Kind::Qp(id), uses, request.user_handle, None);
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

    /// A process takes icids in blocks. A QP is known by the even one of its pair.
    fn ensure_free_icid(&mut self) -> Result<()> {
        self.driver().qps.hear_reports();
        loop {
            require(self.driver().qps.count() < self.max_qps(), Errno::ENOMEM)?;
            if self.driver().qps.has_free_icid() {
                return Ok(());
            }
            let (nic, address) = (self.nic_index(), self.address());
            let (icids, port, socket) = self.machine.bus.wire.claim_block(nic, address)?;
            self.machine.service.iter().try_for_each(|service| service.watch(socket, port))?;
            self.driver().supply(icids.step_by(2));
        }
    }

    pub(super) fn move_qp(&mut self, id: QpId, state: State, attributes: Attributes) {
        let (nic, machine) = (self.nic_index(), &mut *self.machine);
        let mut host = Slot { nic, bus: &mut machine.bus };
        let driver = &mut machine.drivers[nic];
        driver.qps.modify(&mut machine.nics[nic], &mut host, id, state, attributes);
        driver.qps.icid(id).inspect(|icid| driver.note_leak(*icid));
    }

    /// Linux moves a connected QP to the error state before it destroys it.
    pub(super) fn flush_if_last_handle(&mut self, id: QpId) {
        let Qp { handles, settings, .. } = &self.driver().qps[id];
        let is_connected = u32::from(settings.qp_state) > IBV_QPS_INIT;
        if *handles == 1 && is_connected && !self.device().iwarp {
            self.move_qp(id, State::Error, Attributes::default());
        }
    }

    pub(super) fn release_qp(&mut self, id: QpId) {
        let (nic, machine) = (self.nic_index(), &mut *self.machine);
        let qps = &mut machine.drivers[nic].qps;
        qps[id].handles -= 1;
        if qps[id].handles == 0 {
            let address = qps.icid(id).map(|icid| QpAddress { nic, icid });
            machine.unpaired.take_if(|unpaired| Some(*unpaired) == address);
            let Qp { xrcd, .. } = qps.destroy(&mut machine.nics[nic], id);
            if let Some((domain, address)) = xrcd.zip(address) {
                let domain = machine.drivers[nic].xrcds.get_mut(domain as usize);
                domain.map(|domain| domain.targets.remove(&address.icid));
            }
            address.inspect(|address| machine.drivers[nic].note_leak(address.icid));
        }
    }
}
