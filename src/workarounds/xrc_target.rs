//! The hidden state of an XRC target, which several processes may share.
//!
//! An XRC target is the receiving end of an XRC connection. It has no queues: it delivers to the
//! SRQs of its domain. Any process that has the domain can get a *handle* of the target with
//! `ibv_open_qp`, and change its state. So a handle asks the kernel before each step.
//!
//! The kernel has a target in INIT or ERR while the program has it in RESET, as with any
//! [`HiddenState`]. Other handles see only the kernel's state, and must infer the program's:
//!
//! - INIT with [`PARKED_ACCESS`] reads as RESET. A program may have asked for just those flags, so
//!   only the handle that parked the target refuses a move from there to RTR.
//! - ERR reads as ERR, as it has no room for a mark. A move from there to INIT is allowed, in case
//!   another handle has reset the target.

use std::time::Instant;

use rdma_core_sys::verbs::*;

use super::hidden_state::{HiddenState, PARKED_ACCESS, check_move};
use super::query::{REMOTE_ACCESS, decode_firmware_gid};
use crate::kernel::qp::KernelQp;
use crate::os::error::Result;

/// One handle of a target.
pub struct XrcTarget {
    hidden: HiddenState,
    /// The state that this handle last asked for, if the kernel's still agrees with it.
    asked: Option<ibv_qp_state>,
}

impl XrcTarget {
    /// For the handle that created the target.
    pub fn created(hidden: HiddenState) -> Self {
        Self { hidden, asked: Some(IBV_QPS_RESET) }
    }

    pub fn opened() -> Self {
        Self { hidden: HiddenState::new(IBV_QPS_UNKNOWN), asked: None }
    }

    pub fn modify(&mut self, qp: KernelQp, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let shown = self.query(qp, &mut ibv_qp_attr::default())?;
        let to = if mask & IBV_QP_STATE != 0 { attributes.qp_state } else { shown };
        let from = match (self.asked, self.hidden.in_kernel, to) {
            (Some(asked), ..) => asked,
            (None, IBV_QPS_ERR, IBV_QPS_INIT) => IBV_QPS_RESET,
            (None, in_kernel, _) => in_kernel,
        };
        check_move(qp, from, to, mask)?;
        match to {
            IBV_QPS_RESET if self.hidden.in_kernel == IBV_QPS_INIT => self.hidden.park(qp)?,
            IBV_QPS_RESET => self.hidden.reset(qp)?,
            IBV_QPS_ERR => self.hidden.enter_error(qp)?,
            _ => {
                if from == IBV_QPS_RESET {
                    self.hidden.leave_reset(qp)?;
                }
                self.hidden.tell(qp, &ibv_qp_attr { qp_state: to, ..*attributes }, mask)?;
                self.hidden.set.record(attributes, mask);
            }
        }
        // Another handle may reset a target in ERR without a trace, so that state is not remembered.
        self.asked = Some(to).filter(|to| *to != IBV_QPS_ERR);
        Ok(())
    }

    /// Also returns the state in the answer.
    pub fn query(&mut self, qp: KernelQp, answer: &mut ibv_qp_attr) -> Result<ibv_qp_state> {
        qp.query(answer)?;
        let is_parked = answer.qp_state == IBV_QPS_INIT
            && answer.qp_access_flags & REMOTE_ACCESS == PARKED_ACCESS;
        let is_as_we_left_it = answer.qp_state == self.hidden.in_kernel
            && (answer.qp_state != IBV_QPS_INIT || is_parked);
        self.asked = self.asked.filter(|_| is_as_we_left_it);
        self.follow_number(answer);
        self.hidden.in_kernel = answer.qp_state;

        let state = self.asked.unwrap_or(if is_parked { IBV_QPS_RESET } else { answer.qp_state });
        (answer.qp_state, answer.cur_qp_state) = (state, state);
        // The kernel keeps only the flags for remote access, and always adds LOCAL_WRITE.
        let local = self.hidden.set.access_flags() & !REMOTE_ACCESS;
        let flags = answer.qp_access_flags & REMOTE_ACCESS | local;
        answer.qp_access_flags = if state == IBV_QPS_RESET { 0 } else { flags };
        decode_firmware_gid(&mut answer.ah_attr.grh.dgid);
        Ok(state)
    }

    pub fn prepare_to_destroy(&mut self, qp: KernelQp) {
        // Another handle may since have taken the target out of the kernel's RESET.
        if self.hidden.in_kernel == IBV_QPS_RESET {
            let _ = self.query(qp, &mut ibv_qp_attr::default());
        }
        self.hidden.prepare_to_destroy(qp);
    }

    /// A target that has been used rests in the kernel's RESET only if some handle could not take
    /// its number back. An unused one is there because the stock provider has just created it.
    fn follow_number(&mut self, seen: &ibv_qp_attr) {
        let is_used = seen.dest_qp_num != 0 || seen.qp_access_flags & REMOTE_ACCESS != 0;
        if seen.qp_state != IBV_QPS_RESET {
            self.hidden.number_freed_at = None;
        } else if is_used && self.hidden.in_kernel != IBV_QPS_RESET {
            self.hidden.number_freed_at = Some(Instant::now());
        }
    }
}
