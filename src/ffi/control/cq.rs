//! Creating, resizing and destroying CQs.

use std::ffi::c_int;
use std::sync::Arc;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use super::context::Context;
use super::domain::Pd;
use super::{NULL_ARGUMENT, UNKNOWN_MASK, only_known};
use crate::dma::CqRing;
use crate::error::{Error, Result};
use crate::ffi::data::Cq;
use crate::ffi::object::{Blank, Body};
use crate::ffi::{created, status};
use crate::queue::completion::{CompletionQueue, LEAST_SLACK, SLACK};
use crate::sync::Sharing;

/// The fields that a plain `ibv_wc` has.
const READABLE: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS;

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    depth: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let (cqe, comp_vector) = (depth as u32, vector as u32);
    let attributes = ibv_cq_init_attr_ex { cqe, channel, comp_vector, ..Default::default() };
    // SAFETY: the verb's contract.
    created("ibv_create_cq", || unsafe { create(context, &attributes) })
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    // SAFETY: the verb's contract.
    created("ibv_create_cq_ex", || unsafe { create(context, attributes) })
}

/// `wanted` is a pointer because an older program's struct ends at the last field that it asks for.
unsafe fn create(
    context: *mut ibv_context,
    wanted: *const ibv_cq_init_attr_ex,
) -> Result<*mut ibv_cq> {
    NULL_ARGUMENT.unless(!wanted.is_null())?;
    // SAFETY: the verb's contract.
    unsafe {
        let mask = (*wanted).comp_mask;
        only_known(mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, UNKNOWN_MASK)?;
        only_known((*wanted).wc_flags, READABLE, "timestamps or other fields that CQEs lack")?;
        let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*wanted).flags } else { 0 };
        only_known(flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, "unsupported CQ flags")?;
        let has_domain = mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
        let domain = has_domain.then(|| Pd::domain((*wanted).parent_domain)).transpose()?;
        Error::invalid("not a parent domain")
            .unless(domain.as_ref().is_none_or(|d| d.is_parent()))?;
        let sharing = match &domain {
            _ if flags != 0 => Sharing::OneThread,
            Some(domain) => domain.sharing(),
            None => Sharing::Threads,
        };

        let ours = Context::of(context);
        let depth = checked_depth(ours, (*wanted).cqe)?;
        let most_slack = if ours.stock_doorbells { 0 } else { SLACK.min(ours.max_cqe - depth) };
        let ring = CqRing::new(depth + most_slack.min(LEAST_SLACK) + 1)?;
        let slack = most_slack.min(ring.slots() - 1 - depth);

        let blank = Blank::<Cq>::new()?;
        let mut command = Command::<ib_uverbs_create_cq, qedr_create_cq_ureq>::default();
        let mut response = Response::<ib_uverbs_create_cq_resp, qedr_create_cq_uresp>::default();
        command.driver =
            qedr_create_cq_ureq { addr: ring.pages().address(), len: ring.pages().bytes() as u64 };
        let (cqe, channel, vector) =
            ((depth + slack) as c_int, (*wanted).channel, (*wanted).comp_vector as c_int);
        command!(ibv_cmd_create_cq(context, cqe, channel, vector, blank.public(); command, response))?;

        let kernel = response.driver;
        match ours.doorbell(kernel.db_offset, kernel.db_rec_addr) {
            Ok(doorbell) => {
                let queue = Arc::new(CompletionQueue::new(ring, slack, kernel.icid, doorbell));
                Ok(Cq::finish(blank, queue, sharing, domain.map(|domain| domain as _)))
            }
            Err(error) => command!(ibv_cmd_destroy_cq(blank.public())).and(Err(error)),
        }
    }
}

fn checked_depth(context: &Context, depth: u32) -> Result<u32> {
    Error::invalid("cqe is not from 1 to max_cqe")
        .unless((1..=context.max_cqe).contains(&depth))?;
    Ok(depth)
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, depth: c_int) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_resize_cq", || unsafe {
        let queue = &Cq::of(cq).queue;
        queue.resize(checked_depth(Context::of((*cq).context), depth as u32)?)?;
        (*cq).cqe = queue.depth() as c_int;
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_destroy_cq", || unsafe {
        command!(ibv_cmd_destroy_cq(cq)).map(|()| Cq::destroy(cq))
    })
}

/// The queue behind a CQ that a QP or an SRQ of `context` is to complete in.
pub unsafe fn queue_of(context: *mut ibv_context, cq: *mut ibv_cq) -> Result<Arc<CompletionQueue>> {
    NULL_ARGUMENT.unless(!cq.is_null())?;
    // SAFETY: the verb's contract. A CQ of this context is one of ours.
    unsafe {
        Error::invalid("the CQ belongs to another context").unless((*cq).context == context)?;
        Ok(Cq::of(cq).queue.clone())
    }
}
