//! QPs that exist only for their numbers. The NIC never hears of them, as they do not reach RTR.

use std::marker::PhantomData;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use crate::hw::pages::Pages;
use crate::kernel::qp::{KernelQp, Origin};
use crate::kernel::{command, open_xrcd};
use crate::os::error::Result;
use crate::verbs::domain::Xrcd;
use crate::verbs::object::{Blank, Body};

/// Creates spares on the device of one of the program's QPs.
pub struct Spares<'a> {
    beside: KernelQp<'a>,
    kind: Kind,
}

enum Kind {
    /// RC QPs, with the PD and the CQ of the program's QP. They serve for an XRC sender too, whose
    /// number Linux would not free. The kernel wants a ring, though nothing will read it.
    Rc { ring: Pages },
    /// An XRC target has no PD or CQ, so its spares are targets too.
    Target(OwnDomain),
}

/// An XRC domain for spares alone. Linux lists a domain's targets by number, so destroying a spare
/// in the program's domain would take the program's target off that list, and nobody could open it.
struct OwnDomain(Blank<Xrcd>);

/// It starts in RESET. Dropping it destroys it as it is, which on Linux frees no number in RESET.
pub struct Spare<'a>(Blank<NoQueues>, PhantomData<&'a Kind>);

struct NoQueues;

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for NoQueues {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

impl<'a> Spares<'a> {
    pub fn beside(qp: KernelQp<'a>) -> Result<Self> {
        let kind = match qp.origin().qp_type {
            IBV_QPT_XRC_RECV => Kind::Target(OwnDomain::beside(qp)?),
            _ => Kind::Rc { ring: Pages::zeroed(1)? },
        };
        Ok(Self { beside: qp, kind })
    }

    pub fn create(&self) -> Result<Spare<'_>> {
        let Origin { context, pd, send_cq, .. } = self.beside.origin();
        let (mut wanted, mut driver) =
            (ibv_qp_init_attr_ex::default(), qedr_create_qp_ureq::default());
        match &self.kind {
            Kind::Target(domain) => {
                (wanted.comp_mask, wanted.qp_type) = (IBV_QP_INIT_ATTR_XRCD, IBV_QPT_XRC_RECV);
                wanted.xrcd = domain.0.public();
            }
            Kind::Rc { ring } => {
                (wanted.comp_mask, wanted.qp_type) = (IBV_QP_INIT_ATTR_PD, IBV_QPT_RC);
                (wanted.pd, wanted.send_cq, wanted.recv_cq) = (pd, send_cq, send_cq);
                (wanted.cap.max_send_wr, wanted.cap.max_recv_wr) = (1, 1);
                let extent = (ring.address(), ring.bytes() as u64);
                (driver.sq_addr, driver.sq_len) = extent;
                (driver.rq_addr, driver.rq_len) = extent;
            }
        }
        let mut command = Command::<ib_uverbs_create_qp, _> { driver, ..Default::default() };
        let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
        let blank = Blank::<NoQueues>::new()?;
        let header = blank.raw_header();
        // SAFETY: the objects in `wanted` are ours or the live QP's, and the header is blank.
        unsafe { command!(ibv_cmd_create_qp_ex(context, header, &mut wanted; command, response)) }?;
        Ok(Spare(blank, PhantomData))
    }
}

impl OwnDomain {
    fn beside(qp: KernelQp) -> Result<Self> {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut unnamed = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        let (blank, context) = (Blank::<Xrcd>::new()?, qp.origin().context);
        // SAFETY: the context of a live QP is open, and the header is blank.
        unsafe { open_xrcd(context, blank.raw_header(), &mut unnamed) }?;
        Ok(Self(blank))
    }
}

impl Drop for OwnDomain {
    fn drop(&mut self) {
        let close = || -> Result<()> {
            // SAFETY: `beside` had the kernel fill the header, and no spare outlives the domain.
            unsafe { command!(ibv_cmd_close_xrcd(self.0.raw_header())) }
        };
        // If the kernel refuses, the domain goes with the context.
        let _ = close();
    }
}

impl Spare<'_> {
    pub fn qp(&self) -> KernelQp<'_> {
        // SAFETY: `create` had the kernel fill the header, and only dropping destroys the QP.
        unsafe { KernelQp::from_raw(self.0.public()) }
    }

    pub fn number(&self) -> u32 {
        self.qp().origin().number
    }

    /// Moves it to INIT, so that its number is freed when it is dropped or the process dies.
    pub fn parked(self) -> Result<Self> {
        // The second try is for the number's sake, as nothing frees it once the spare is gone.
        self.qp().move_to_init(0).or_else(|_| self.qp().move_to_init(0)).map(|()| self)
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        // SAFETY: it is being dropped.
        let _ = unsafe { self.qp().discard() };
    }
}
