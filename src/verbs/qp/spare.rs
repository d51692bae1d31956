//! QPs that exist only for their numbers. The NIC never hears of them, as they do not reach RTR.

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use super::commands::{KernelQp, Origin};
use crate::error::Result;
use crate::hw::pages::Pages;
use crate::verbs::kernel::command;
use crate::verbs::object::{Blank, Body};

/// The XRC domain that a target was created or opened in, which the target keeps alive. It is NULL
/// for any other QP.
#[derive(Clone, Copy)]
pub struct TargetDomain(*mut ibv_xrcd);

// SAFETY: the pointer is only passed to libibverbs, which takes a domain from any thread.
unsafe impl Send for TargetDomain {}

impl TargetDomain {
    /// # Safety
    /// The result is used only with a live target of `xrcd`.
    pub unsafe fn new(xrcd: *mut ibv_xrcd) -> Self {
        Self(xrcd)
    }
}

/// Creates spares from the objects that one of the program's QPs keeps alive.
pub struct Spares<'a> {
    beside: KernelQp<'a>,
    domain: TargetDomain,
    /// The kernel wants a ring, though nothing will read it.
    ring: Pages,
}

/// It starts in RESET. Dropping it destroys it as it is, which on Linux frees no number in RESET.
pub struct Spare(Blank<NoQueues>);

struct NoQueues;

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for NoQueues {
    type Header = provider::Qp;
    type Public = ibv_qp;
}

impl<'a> Spares<'a> {
    pub fn beside(qp: KernelQp<'a>, domain: TargetDomain) -> Result<Self> {
        Ok(Self { beside: qp, domain, ring: Pages::zeroed(1)? })
    }

    /// An XRC target has no PD or CQ, so its spares are targets too. An XRC sender's are RC QPs,
    /// as Linux would not free a sender's number.
    pub fn create(&self) -> Result<Spare> {
        let Origin { context, qp_type, pd, send_cq, .. } = self.beside.origin();
        let mut wanted = match qp_type {
            IBV_QPT_XRC_RECV => ibv_qp_init_attr_ex {
                comp_mask: IBV_QP_INIT_ATTR_XRCD,
                qp_type,
                xrcd: self.domain.0,
                ..Default::default()
            },
            _ => ibv_qp_init_attr_ex {
                comp_mask: IBV_QP_INIT_ATTR_PD,
                qp_type: IBV_QPT_RC,
                cap: ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, ..Default::default() },
                pd,
                send_cq,
                recv_cq: send_cq,
                ..Default::default()
            },
        };
        let (at, bytes) = (self.ring.address(), self.ring.bytes() as u64);
        let driver = qedr_create_qp_ureq {
            sq_addr: at,
            sq_len: bytes,
            rq_addr: at,
            rq_len: bytes,
            ..Default::default()
        };
        let mut command = Command::<ib_uverbs_create_qp, _> { driver, ..Default::default() };
        let mut response = Response::<ib_uverbs_create_qp_resp, qedr_create_qp_uresp>::default();
        let blank = Blank::<NoQueues>::new()?;
        let header = blank.raw_header();
        // SAFETY: the live QP keeps the objects in `wanted` alive, and the header is blank.
        unsafe { command!(ibv_cmd_create_qp_ex(context, header, &mut wanted; command, response)) }?;
        Ok(Spare(blank))
    }
}

impl Spare {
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

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: it is being dropped. If the kernel refuses, it raises no event that names the
        // header, and destroys the QP with the context. It would keep the PD until then, hence the
        // second try.
        let _ = unsafe { self.qp().destroy().or_else(|_| self.qp().destroy()) };
    }
}
