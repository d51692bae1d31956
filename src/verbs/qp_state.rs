//! What the control verbs know of a QP's state. That depends on who else can change it.

use rdma_core_sys::verbs::{IBV_QPS_RESET, IBV_QPT_XRC_RECV, ibv_qp, ibv_qp_state, ibv_qp_type};

use crate::kernel::qp::KernelQp;
use crate::os::error::Result;
use crate::os::lock::{Lock, LockMode};
use crate::workarounds::hidden_state::HiddenState;
use crate::workarounds::number;
use crate::workarounds::xrc_target::XrcTarget;

pub enum QpState {
    /// An RC QP or an XRC sender on RoCE. `state` is the one that the program last asked for.
    Roce { state: ibv_qp_state, kernel: HiddenState },
    /// Other processes may change its state.
    XrcTarget(XrcTarget),
    /// The kernel's connection manager changes its state without telling us.
    Iwarp,
}

impl QpState {
    /// Runs `command`, perhaps more than once. If this fails, the kernel has no new QP.
    ///
    /// # Safety
    /// Each time that `command` succeeds, it has created a QP of `qp_type` in `header`, which
    /// nothing else uses.
    pub unsafe fn create(
        is_iwarp: bool,
        qp_type: ibv_qp_type,
        header: *mut ibv_qp,
        mut command: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        if is_iwarp {
            return command().map(|()| Self::Iwarp);
        }
        let is_target = qp_type == IBV_QPT_XRC_RECV;
        // SAFETY: the caller vouches for the command, and has yet to hand the QP out.
        let kernel = unsafe {
            number::create(header, is_target, command)?;
            HiddenState::adopt(KernelQp::from_raw(header))
        }?;
        Ok(match is_target {
            true => Self::XrcTarget(XrcTarget::created(kernel)),
            false => Self::Roce { state: IBV_QPS_RESET, kernel },
        })
    }

    pub fn locked(self) -> Lock<Self> {
        Lock::new(self, LockMode::any_thread())
    }

    pub fn prepare_to_destroy(&mut self, qp: KernelQp) {
        match self {
            Self::Roce { kernel, .. } => kernel.prepare_to_destroy(qp),
            Self::XrcTarget(target) => target.prepare_to_destroy(qp),
            Self::Iwarp => {}
        }
    }
}
