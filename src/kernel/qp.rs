//! The kernel's commands on one QP, with no regard for what the program believes of it.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::os::fd::RawFd;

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

/// Tries a step up to three times. It is for a step that nobody can try again later, and whose
/// failure would cost the port a QP number or leave a QP in the kernel.
pub fn insist<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    step().or_else(|_| step()).or_else(|_| step())
}

impl<'a> KernelQp<'a> {
    /// # Safety
    /// A command has created or opened a QP in `header`, and both last for `'a`.
    pub unsafe fn from_raw(header: *mut ibv_qp) -> Self {
        Self(header, PhantomData)
    }

    pub fn context(self) -> *mut ibv_context {
        // SAFETY: the header is live, and the field never changes.
        unsafe { (*self.0).context }
    }

    pub fn qp_type(self) -> ibv_qp_type {
        // SAFETY: the header is live, and the field never changes.
        unsafe { (*self.0).qp_type }
    }

    pub fn number(self) -> u32 {
        // SAFETY: the header is live, and the field never changes.
        unsafe { (*self.0).qp_num }
    }

    /// Both outlive the QP. An XRC target has neither.
    pub fn pd_and_send_cq(self) -> (*mut ibv_pd, *mut ibv_cq) {
        // SAFETY: the header is live, and the fields never change.
        unsafe { ((*self.0).pd, (*self.0).send_cq) }
    }

    pub fn device_file(self) -> RawFd {
        // SAFETY: the context of a live QP is open, and the field never changes.
        unsafe { (*self.context()).cmd_fd }
    }

    /// What tells it from every other QP: the address of its `ibv_device`, and its number.
    pub fn device_and_number(self) -> (usize, u32) {
        // SAFETY: the context of a live QP is open, and the field never changes.
        (unsafe { (*self.context()).device }.addr(), self.number())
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

    /// libibverbs then waits until the program has acknowledged each of the QP's events that it has
    /// read. The thread can be cancelled in that wait, unless the caller has postponed that.
    ///
    /// # Safety
    /// If this succeeds, nothing uses the QP afterwards.
    pub unsafe fn destroy(self) -> Result<()> {
        // SAFETY: the QP is live, and the caller gives it up.
        unsafe { command!(ibv_cmd_destroy_qp(self.0)) }
    }

    /// Destroys a QP that the program never saw, and that has carried no request.
    ///
    /// # Safety
    /// Nothing uses the QP afterwards.
    pub unsafe fn discard(self) -> Result<()> {
        // SAFETY: the caller gives it up. If it stays in the kernel, no event will name its header,
        // as it has no request and no peer that could cause one.
        unsafe { insist(|| self.destroy()) }
    }
}
