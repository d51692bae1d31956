//! Creating, resizing and destroying CQs.

use std::ffi::c_int;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use super::context::{Context, OpenContext};
use super::domain::Pd;
use super::kernel::command;
use super::object::{Blank, Doomed, Object};
use super::outcome::{NULL_ARGUMENT, UNKNOWN_MASK, created, only_known, status};
use super::queues::Cq;
use super::{poll, variants};
use crate::error::{Error, Result, require};
use crate::hw::cq_ring::CqRing;
use crate::queue::counts::Tally;
use crate::queue::cq::{CompletionQueue, CqSetup, LEAST_SPARE, MOST_SPARE};

/// The fields that a plain `ibv_wc` has.
const READABLE: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS;

struct Wanted<'a> {
    depth: u32,
    channel: Option<&'a mut ibv_comp_channel>,
    vector: c_int,
    single_threaded: bool,
    parent_domain: Option<Object<'a, Pd>>,
}

pub extern "C" fn create_cq(
    context: OpenContext,
    depth: c_int,
    channel: Option<&mut ibv_comp_channel>,
    vector: c_int,
) -> *mut ibv_cq {
    let depth = depth as u32;
    let wanted = Wanted { depth, channel, vector, single_threaded: false, parent_domain: None };
    created("ibv_create_cq", || create(context, wanted))
}

/// # Safety
/// `theirs` is NULL, or reaches to the last field that its mask names, and names live objects.
pub unsafe extern "C" fn create_cq_ex(
    context: OpenContext,
    theirs: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    created("ibv_create_cq_ex", || {
        require(!theirs.is_null(), NULL_ARGUMENT)?;
        // SAFETY: the fields after the mask are read only if it names them.
        let wanted = unsafe {
            let mask = (*theirs).comp_mask;
            only_known(mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, UNKNOWN_MASK)?;
            only_known((*theirs).wc_flags, READABLE, "timestamps or other fields that CQEs lack")?;
            let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*theirs).flags } else { 0 };
            only_known(flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, "unsupported CQ flags")?;
            let domain = (mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
                .then(|| Object::named((*theirs).parent_domain, context.raw()));
            Wanted {
                depth: (*theirs).cqe,
                channel: (*theirs).channel.as_mut(),
                vector: (*theirs).comp_vector as c_int,
                single_threaded: flags != 0,
                parent_domain: domain.transpose()?,
            }
        };
        create(context, wanted)
    })
}

fn create(context: OpenContext, wanted: Wanted) -> Result<*mut ibv_cq> {
    let domain = wanted.parent_domain.map(|pd| pd.0.clone());
    let is_parent = domain.as_ref().is_none_or(|domain| domain.is_parent());
    require(is_parent, Error::invalid("not a parent domain"))?;
    let (depth, stock_doorbells) =
        (checked_depth(&context, wanted.depth)?, context.stock_doorbells);
    let most_spare = if stock_doorbells { 0 } else { MOST_SPARE.min(context.max_cqe - depth) };
    let ring = CqRing::new(depth + most_spare.min(LEAST_SPARE) + 1)?;
    let spare = most_spare.min(ring.slots() - 1 - depth);

    let mut blank = Blank::<Cq>::new()?;
    let mut command = Command::<ib_uverbs_create_cq, qedr_create_cq_ureq>::default();
    let mut response = Response::<ib_uverbs_create_cq_resp, qedr_create_cq_uresp>::default();
    command.driver =
        qedr_create_cq_ureq { addr: ring.pages().address(), len: ring.pages().bytes() as u64 };
    let channel = wanted.channel.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let (cq, cqe, vector) = (blank.public(), (depth + spare) as c_int, wanted.vector);
    // SAFETY: the context is open, the channel NULL or live, and the header blank.
    unsafe {
        command!(ibv_cmd_create_cq(context.raw(), cqe, channel, vector, cq; command, response))
    }?;

    let qedr_create_cq_uresp { db_offset, db_rec_addr, icid, .. } = response.driver;
    let pollers = variants::users(domain.as_deref(), wanted.single_threaded);
    let queue = context.doorbell(db_offset, db_rec_addr).and_then(|doorbell| {
        let tally = Tally::for_cq(context.counts());
        CompletionQueue::new(CqSetup {
            ring,
            spare,
            icid,
            doorbell,
            stock_doorbells,
            pollers,
            tally,
        })
    });
    match queue {
        Ok(queue) => {
            blank.header().cqe = queue.depth() as c_int;
            poll::install(blank.header());
            Ok(blank.finish(Cq { queue, domain }))
        }
        // SAFETY: the kernel has just filled the header.
        Err(error) => unsafe { command!(ibv_cmd_destroy_cq(cq)) }.and(Err(error)),
    }
}

fn checked_depth(context: &Context, depth: u32) -> Result<u32> {
    let is_possible = (1..=context.max_cqe).contains(&depth);
    require(is_possible, Error::invalid("cqe is not from 1 to max_cqe")).map(|()| depth)
}

pub extern "C" fn resize_cq(cq: Object<Cq>, depth: c_int) -> c_int {
    status("ibv_resize_cq", || {
        cq.not_inherited()?.queue.resize(checked_depth(&OpenContext::of(cq), depth as u32)?)?;
        // SAFETY: the header is live, and this verb is the one that writes the field.
        unsafe { (*cq.header()).cqe = cq.queue.depth() as c_int };
        Ok(())
    })
}

pub extern "C" fn destroy_cq(cq: Doomed<Cq>) -> c_int {
    // SAFETY: the header is live, and `ibv_cmd_create_cq` filled it.
    let release = |cq: Object<Cq>| unsafe { command!(ibv_cmd_destroy_cq(cq.public())) };
    status("ibv_destroy_cq", || cq.destroy(release))
}
