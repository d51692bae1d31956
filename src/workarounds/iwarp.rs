//! RESET on iWARP.
//!
//! An iWARP QP is a TCP connection, which the kernel's connection manager opens and closes. The
//! kernel accepts a move to RESET, but never tells the firmware (`qed_iwarp_modify_qp`). The
//! connection would go on, and the NIC would fill buffers that the program has taken back.

use rdma_core_sys::verbs::*;

use crate::kernel::qp::KernelQp;
use crate::os::error::Result;

/// Comes before a move to RESET. It takes a QP that is in use to ERR, which the firmware obeys: it
/// closes the connection and flushes the requests.
pub fn stop_if_in_use(qp: KernelQp, has_receives: bool) -> Result<()> {
    let mut now = ibv_qp_attr::default();
    qp.query(&mut now)?;
    let is_in_use = now.qp_state != IBV_QPS_ERR && (now.qp_state >= IBV_QPS_RTS || has_receives);
    if is_in_use { qp.move_to(IBV_QPS_ERR) } else { Ok(()) }
}
