//! Changing, querying and destroying QPs.

use std::ffi::c_int;
use std::sync::PoisonError;

use rdma_core_sys::kernel::{ib_uverbs_modify_qp, ib_uverbs_query_qp};
use rdma_core_sys::provider::Command;
use rdma_core_sys::verbs::*;

use super::NULL_ARGUMENT;
use super::context::Context;
use crate::error::Result;
use crate::ffi::data::Qp;
use crate::ffi::object::Body;
use crate::ffi::status;

pub unsafe extern "C" fn modify_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_modify_qp", || unsafe {
        NULL_ARGUMENT.unless(!attributes.is_null())?;
        let ours = Qp::of(qp);
        let mut state = ours.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut command = Command::<ib_uverbs_modify_qp>::default();
        command!(ibv_cmd_modify_qp(qp, attributes, mask; command))?;

        // iWARP's connection manager changes the state without telling us, so we follow none.
        let pair = ours.pair.as_ref().filter(|_| !Context::of((*qp).context).iwarp);
        let Some(pair) = pair else { return Ok(()) };
        if mask as u32 & IBV_QP_AV != 0 {
            // When in doubt, do without EDPM.
            pair.send
                .set_loopback(is_loopback((*qp).context, &(*attributes).ah_attr).unwrap_or(true));
        }
        if mask as u32 & IBV_QP_STATE != 0 && *state != (*attributes).qp_state {
            *state = (*attributes).qp_state;
            pair.enter(*state);
        }
        Ok(())
    })
}

unsafe fn is_loopback(context: *mut ibv_context, path: &ibv_ah_attr) -> Result<bool> {
    let mut source = ibv_gid::default();
    // SAFETY: the verb's contract. A GID is plain bytes.
    unsafe {
        command!(ibv_query_gid(context, path.port_num, path.grh.sgid_index.into(), &mut source))?;
        Ok(source.raw == path.grh.dgid.raw)
    }
}

pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
    initial: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_query_qp", || unsafe {
        NULL_ARGUMENT.unless(!attributes.is_null() && !initial.is_null())?;
        // The mask is only a hint, and programs pass -1 for everything.
        let mask = mask & (IBV_QP_RATE_LIMIT - 1) as c_int;
        let mut command = Command::<ib_uverbs_query_qp>::default();
        command!(ibv_cmd_query_qp(qp, attributes, mask, initial; command))?;
        // The kernel does not know what our queues hold.
        let capacity = Qp::of(qp).options.capacity;
        ((*attributes).cap, (*initial).cap) = (capacity, capacity);
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_destroy_qp", || unsafe {
        command!(ibv_cmd_destroy_qp(qp)).map(|()| Qp::destroy(qp))
    })
}
