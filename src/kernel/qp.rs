//! The kernel's commands on one QP, with no regard for what the program believes of it.

use std::ffi::c_int;
use std::marker::PhantomData;

use rdma_core_sys::kernel::{ib_uverbs_modify_qp, ib_uverbs_query_qp};
use rdma_core_sys::provider::Command;
use rdma_core_sys::verbs::*;

use crate::kernel::command;
use crate::os::error::Result;

/// A FastLinQ device has one port.
pub const PORT: u8 = 1;
/// The attributes of a move from RESET to INIT. A move from INIT to INIT takes no others.
pub const TO_INIT: u32 = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

/// A QP that the kernel holds for `'a`.
#[derive(Clone, Copy)]
pub struct KernelQp<'a>(*mut ibv_qp, PhantomData<&'a ibv_qp>);

/// What a QP was created with, and its number. The objects named here outlive the QP.
pub struct Origin {
    pub context: *mut ibv_context,
    pub qp_type: ibv_qp_type,
    pub number: u32,
    pub pd: *mut ibv_pd,
    pub send_cq: *mut ibv_cq,
}

impl<'a> KernelQp<'a> {
    /// # Safety
    /// A command has created or opened a QP in `header`, and both last for `'a`.
    pub unsafe fn from_raw(header: *mut ibv_qp) -> Self {
        Self(header, PhantomData)
    }

    pub fn origin(self) -> Origin {
        let qp = self.0;
        // SAFETY: the header is live, and these fields never change.
        unsafe {
            Origin {
                context: (*qp).context,
                qp_type: (*qp).qp_type,
                number: (*qp).qp_num,
                pd: (*qp).pd,
                send_cq: (*qp).send_cq,
            }
        }
    }

    /// What tells it from every other QP: the address of its `ibv_device`, and its number.
    pub fn device_and_number(self) -> (usize, u32) {
        let Origin { context, number, .. } = self.origin();
        // SAFETY: the context of a live QP is open, and the field never changes.
        (unsafe { (*context).device }.addr(), number)
    }

    pub fn modify(self, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let mut command = Command::<ib_uverbs_modify_qp>::default();
        let attributes = std::ptr::from_ref(attributes).cast_mut();
        // SAFETY: the QP is live, and the attributes are only read.
        unsafe { command!(ibv_cmd_modify_qp(self.0, attributes, mask as c_int; command)) }
    }

    /// Makes a move that takes no attribute: to ERR or to RESET.
    pub fn move_to(self, qp_state: ibv_qp_state) -> Result<()> {
        self.modify(&ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    pub fn move_to_init(self, qp_access_flags: u32) -> Result<()> {
        let (qp_state, port_num) = (IBV_QPS_INIT, PORT);
        self.modify(
            &ibv_qp_attr { qp_state, port_num, qp_access_flags, ..Default::default() },
            TO_INIT,
        )
    }

    /// Leaves the fields that the kernel does not report as they are.
    pub fn query(self, attributes: &mut ibv_qp_attr) -> Result<()> {
        let mut command = Command::<ib_uverbs_query_qp>::default();
        let (all, mut initial) = (IBV_QP_RATE_LIMIT as c_int - 1, ibv_qp_init_attr::default());
        // SAFETY: the QP is live, and the two structs are ours to fill.
        unsafe { command!(ibv_cmd_query_qp(self.0, attributes, all, &mut initial; command)) }
    }

    /// # Safety
    /// If this succeeds, nothing uses the QP afterwards.
    pub unsafe fn destroy(self) -> Result<()> {
        // SAFETY: the QP is live, and the caller gives it up.
        unsafe { command!(ibv_cmd_destroy_qp(self.0)) }
    }

    /// Destroys a QP that the program never saw, and that has not reached RTR. It tries twice, as
    /// nobody can try later: the QP would hold its PD and CQ until the context is closed.
    ///
    /// # Safety
    /// Nothing uses the QP afterwards.
    pub unsafe fn discard(self) -> Result<()> {
        // SAFETY: the caller gives it up. If it stays in the kernel, no event will name its header,
        // as the firmware does not know it.
        unsafe { self.destroy().or_else(|_| self.destroy()) }
    }
}
