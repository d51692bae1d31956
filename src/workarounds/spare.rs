//! *Spares*: QPs that we create only for their numbers. The NIC never hears of them, as they do not
//! reach RTR.
//!
//! A spare is an XRC target, which takes its number from the same pool as any other QP. A target
//! has no rings (`qedr_create_user_qp`), so it needs none of the process's locked memory. Only on a
//! kernel without XRC is a spare an RC QP.

use std::marker::PhantomData;
use std::mem;

use qedr_hsi::RdmaPwmVal16Data;
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use crate::hw::pages::{Pages, page_size};
use crate::kernel::qp::{KernelQp, insist};
use crate::kernel::{command, open_xrcd};
use crate::os::error::{Error, Result};
use crate::os::heap::try_box;

/// Creates spares on the device of one of the program's QPs.
pub struct Spares<'a> {
    beside: KernelQp<'a>,
    kind: Kind,
}

enum Kind {
    XrcTarget(OwnDomain),
    /// These use the PD and the CQ of the program's QP. The kernel wants a ring, which nothing reads.
    Rc {
        ring: Pages,
    },
}

/// An XRC domain for spares alone. Linux lists a domain's targets by number (`create_xrc_qp_user`).
/// A spare in the program's domain would take the place of the program's target on that list.
struct OwnDomain(Box<provider::Xrcd>);

/// A spare starts in RESET, and dropping it destroys it. On Linux, one that is destroyed in RESET
/// leaves its number taken, and one that has been parked frees it.
pub struct Spare<'a>(*mut provider::Qp, PhantomData<&'a Kind>);

impl<'a> Spares<'a> {
    pub fn beside(qp: KernelQp<'a>) -> Result<Self> {
        let kind = match OwnDomain::beside(qp) {
            Ok(domain) => Kind::XrcTarget(domain),
            Err(error) if matches!(error.errno, libc::ENOMEM | libc::EAGAIN) => return Err(error),
            // Kernels have refused an unknown command with several different errors.
            Err(_) => Kind::Rc { ring: Pages::zeroed(1)? },
        };
        Ok(Self { beside: qp, kind })
    }

    /// Whether `create` may have failed because the port has no free number. An RC spare gets the
    /// same error from the memlock limit, and a cgroup's limit gives EAGAIN (`rdmacg_try_charge`).
    pub fn is_port_full(&self, error: Error) -> bool {
        error.errno == libc::ENOMEM && matches!(self.kind, Kind::XrcTarget(_))
    }

    pub fn create(&self) -> Result<Spare<'_>> {
        let mut wanted = ibv_qp_init_attr_ex::default();
        let mut command = Command::<ib_uverbs_create_qp, qedr_create_qp_ureq>::default();
        let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
        match &self.kind {
            Kind::XrcTarget(domain) => {
                (wanted.comp_mask, wanted.qp_type) = (IBV_QP_INIT_ATTR_XRCD, IBV_QPT_XRC_RECV);
                wanted.xrcd = std::ptr::from_ref(&*domain.0).cast_mut().cast();
            }
            Kind::Rc { ring } => {
                let ((pd, cq), rings) = (self.beside.pd_and_send_cq(), &mut command.driver);
                (wanted.comp_mask, wanted.qp_type) = (IBV_QP_INIT_ATTR_PD, IBV_QPT_RC);
                (wanted.pd, wanted.send_cq, wanted.recv_cq) = (pd, cq, cq);
                (wanted.cap.max_send_wr, wanted.cap.max_recv_wr) = (1, 1);
                (rings.sq_addr, rings.sq_len) = (ring.address(), ring.bytes() as u64);
                (rings.rq_addr, rings.rq_len) = (rings.sq_addr, rings.sq_len);
            }
        }
        // SAFETY: zeros are a valid header. The objects in `wanted` are ours or the live QP's, and
        // the command only reads them.
        let header = unsafe {
            let (context, mut header) = (self.beside.context(), try_box(mem::zeroed())?);
            command!(ibv_cmd_create_qp_ex(context, &mut *header, &mut wanted; command, response))?;
            header
        };
        self.fill_recovery_record(&response.driver);
        Ok(Spare(Box::into_raw(header), PhantomData))
    }

    /// If the NIC drops doorbells, the kernel rings every recovery record (`qed_db_recovery_ring`).
    /// A blank one would tell the NIC that the QP with icid 0 has posted no receives.
    fn fill_recovery_record(&self, new: &qedr_create_qp_uresp) {
        let (device, key) = (self.beside.device_file(), new.rq_db_rec_addr);
        if let Some(Ok(page)) = (key != 0).then(|| Pages::from_kernel(device, key, page_size())) {
            let record = RdmaPwmVal16Data { icid: new.rq_icid.into(), value: 0.into() };
            // SAFETY: the record is the start of the page, which is writable.
            unsafe { page.start().cast().write_volatile(record) };
        }
    }
}

impl OwnDomain {
    fn beside(qp: KernelQp) -> Result<Self> {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut unnamed = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: zeros are a valid header, and the context of a live QP is open.
        unsafe {
            let mut header = try_box(mem::zeroed())?;
            open_xrcd(qp.context(), &mut *header, &mut unnamed).map(|()| Self(header))
        }
    }
}

impl Drop for OwnDomain {
    fn drop(&mut self) {
        // If the kernel refuses, the domain goes with the context.
        // SAFETY: `beside` had the kernel fill the header, and no spare outlives the domain.
        let _ = unsafe { command!(ibv_cmd_close_xrcd(&mut *self.0)) };
    }
}

impl Spare<'_> {
    pub fn qp(&self) -> KernelQp<'_> {
        // SAFETY: `create` had the kernel fill the header, and only dropping destroys the QP.
        unsafe { KernelQp::from_raw(self.0.cast()) }
    }

    pub fn number(&self) -> u32 {
        self.qp().number()
    }

    /// Moves it to INIT, so that its number is freed when it is dropped or the process dies.
    pub fn parked(self) -> Result<Self> {
        insist(|| self.qp().move_to_init(0)).map(|()| self)
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the QP again, and its header came from a box.
        unsafe {
            let _ = self.qp().discard();
            drop(Box::from_raw(self.0));
        }
    }
}
