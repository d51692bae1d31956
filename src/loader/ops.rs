//! Our verbs, and how to tell which slot of libibverbs' ops table each belongs in.
//!
//! A provider gives libibverbs its verbs as an array of functions, the *ops table*. The slots move
//! whenever a release adds a verb. But libibverbs copies most functions from the table to a public
//! place that never moves, and that shows which slot was which.

use std::mem::offset_of;

use rdma_core_sys::verbs::{ibv_context, ibv_context_ops, verbs_context};

use crate::verbs::{
    address_handle, async_event, context, cq, domain, poll, post_recv, post_send, qp, qp_create,
    region, srq,
};

/// What shows that a function was put in an op's slot.
#[derive(Clone, Copy)]
pub enum Sign {
    /// It is copied to this offset from the `ibv_context`.
    CopiedTo(isize),
    CalledByCloseDevice,
    CalledByQueryPort,
    /// Nothing shows it. But in every release, its slot follows that of the op before it in our list.
    NextSlot,
}

macro_rules! in_context {
    ($field:ident) => {
        Sign::CopiedTo(
            (offset_of!(ibv_context, ops) + offset_of!(ibv_context_ops, $field)) as isize,
        )
    };
}

/// A `verbs_context` ends with the `ibv_context`, and gains new fields at its start. So a field's
/// distance from the `ibv_context` never changes.
macro_rules! in_extension {
    ($field:ident) => {
        Sign::CopiedTo(
            offset_of!(verbs_context, $field) as isize
                - offset_of!(verbs_context, context) as isize,
        )
    };
}

pub const OPS: usize = 37;

/// C passes raw pointers. Our functions receive them as types that state what C promises of each.
pub fn ops() -> [(*const (), Sign); OPS] {
    [
        (context::free_context as _, Sign::CalledByCloseDevice),
        (context::query_device as _, in_extension!(query_device_ex)),
        (context::query_port as _, Sign::CalledByQueryPort),
        (async_event::async_event as _, in_context!(_compat_async_event)),
        (domain::alloc_pd as _, in_context!(_compat_alloc_pd)),
        (domain::alloc_parent_domain as _, in_extension!(alloc_parent_domain)),
        (domain::dealloc_pd as _, in_context!(_compat_dealloc_pd)),
        (domain::alloc_td as _, in_extension!(alloc_td)),
        (domain::dealloc_td as _, in_extension!(dealloc_td)),
        (domain::open_xrcd as _, in_extension!(open_xrcd)),
        (domain::close_xrcd as _, in_extension!(close_xrcd)),
        (region::reg_mr as _, in_context!(_compat_reg_mr)),
        (region::dereg_mr as _, in_context!(_compat_dereg_mr)),
        (address_handle::create_ah as _, in_context!(_compat_create_ah)),
        (address_handle::destroy_ah as _, in_context!(_compat_destroy_ah)),
        (cq::create_cq as _, in_context!(_compat_create_cq)),
        (cq::create_cq_ex as _, Sign::NextSlot),
        (cq::resize_cq as _, in_context!(_compat_resize_cq)),
        (cq::destroy_cq as _, in_context!(_compat_destroy_cq)),
        (qp_create::create_qp as _, in_context!(_compat_create_qp)),
        (qp_create::create_qp_ex as _, in_extension!(create_qp_ex)),
        (qp_create::open_qp as _, in_extension!(open_qp)),
        (qp::modify_qp as _, in_context!(_compat_modify_qp)),
        (qp::query_qp as _, in_context!(_compat_query_qp)),
        (qp::destroy_qp as _, in_context!(_compat_destroy_qp)),
        (srq::create_srq as _, in_context!(_compat_create_srq)),
        (srq::create_srq_ex as _, in_extension!(create_srq_ex)),
        (srq::modify_srq as _, in_context!(_compat_modify_srq)),
        (srq::query_srq as _, in_context!(_compat_query_srq)),
        (srq::get_srq_num as _, in_extension!(get_srq_num)),
        (srq::destroy_srq as _, in_context!(_compat_destroy_srq)),
        (post_send::post_send as _, in_context!(post_send)),
        (post_recv::post_recv as _, in_context!(post_recv)),
        (post_recv::post_srq_recv as _, in_context!(post_srq_recv)),
        (poll::poll_cq as _, in_context!(poll_cq)),
        (poll::req_notify_cq as _, in_context!(req_notify_cq)),
        (poll::cq_event as _, in_context!(_compat_cq_event)),
    ]
}
