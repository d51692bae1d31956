//! Changing, querying and destroying QPs.

use std::ffi::c_int;

use rdma_core_sys::kernel::ib_uverbs_query_qp;
use rdma_core_sys::provider::Command;
use rdma_core_sys::verbs::*;

use super::context::OpenContext;
use super::kernel::command;
use super::object::{Doomed, Object};
use super::outcome::{NULL_ARGUMENT, status};
use super::qp_number::tell_kernel;
use super::queues::Qp;
use crate::queue::pair::Modification;

pub extern "C" fn modify_qp(
    qp: Object<Qp>,
    attributes: Option<&ibv_qp_attr>,
    mask: c_int,
) -> c_int {
    status("ibv_modify_qp", || {
        let (attributes, mask) = (attributes.ok_or(NULL_ARGUMENT)?, mask as u32);
        let context = OpenContext::of(qp.not_inherited()?);
        // RESET would lose an SRQ's receive that a message is filling. ERR completes it, and the
        // kernel goes that way itself to destroy a QP.
        let is_reset = mask == IBV_QP_STATE && attributes.qp_state == IBV_QPS_RESET;
        let in_error = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        let enter_error = || tell_kernel(qp, &in_error, mask);
        // iWARP's connection manager changes the state without telling us, so we follow none.
        let Some(pair) = qp.pair().ok().filter(|_| !context.iwarp) else {
            if is_reset && !context.iwarp {
                // It is an XRC target, whose state other processes change. RESET refuses this.
                let _ = enter_error();
            }
            return tell_kernel(qp, attributes, mask);
        };
        let change = Modification {
            state: (mask & IBV_QP_STATE != 0).then_some(attributes.qp_state),
            is_loopback: (mask & IBV_QP_AV != 0).then(|| is_loopback(context, &attributes.ah_attr)),
        };
        pair.modify(change, |before| {
            if is_reset && qp.has_srq && matches!(before, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQD) {
                enter_error()?;
            }
            qp.number.modify(qp, before, attributes, mask)
        })
    })
}

/// When in doubt, do without EDPM.
fn is_loopback(context: OpenContext, path: &ibv_ah_attr) -> bool {
    // SAFETY: both members of the union are plain bytes.
    let destination = unsafe { path.grh.dgid.raw };
    context.source_gid(path).ok().is_none_or(|source| source == destination)
}

pub extern "C" fn query_qp(
    qp: Object<Qp>,
    attributes: Option<&mut ibv_qp_attr>,
    mask: c_int,
    initial: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    status("ibv_query_qp", || {
        let (attributes, initial) = attributes.zip(initial).ok_or(NULL_ARGUMENT)?;
        // The mask is only a hint, and programs pass -1 for everything.
        let mask = mask & (IBV_QP_RATE_LIMIT - 1) as c_int;
        let mut command = Command::<ib_uverbs_query_qp>::default();
        // SAFETY: the QP is live, and the two structs are ours to fill.
        qp.not_inherited()?.number.query(attributes, |attributes| unsafe {
            command!(ibv_cmd_query_qp(qp.public(), attributes, mask, initial; command))
        })?;
        // The kernel does not know what our queues hold, and says that every QP signals all.
        (attributes.cap, initial.cap) = (qp.capacity, qp.capacity);
        initial.sq_sig_all = qp.sq_sig_all.into();
        Ok(())
    })
}

pub extern "C" fn destroy_qp(qp: Doomed<Qp>) -> c_int {
    // SAFETY: the header is live, and the command that created or opened the QP filled it.
    let release = |qp: Object<Qp>| unsafe { command!(ibv_cmd_destroy_qp(qp.public())) };
    status("ibv_destroy_qp", || qp.destroy(release))
}
