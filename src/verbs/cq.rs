//! Creating, resizing and destroying CQs.
//!
//! A *completion queue* (CQ) is a ring to which the NIC writes an entry, a CQE, when requests have
//! finished. Any number of queues may share one. We allocate the ring, and the kernel pins it
//! (`qedr_create_cq`). A CQ may also have a *channel*: a file on which the program can sleep until
//! a CQE comes.

mod rings;

use std::ffi::c_int;

use rdma_core_sys::verbs::*;

pub(super) use self::rings::ring_header;
use self::rings::{create_ring, destroy_added_rings};
use super::context::{Context, OpenContext};
use super::domain::Pd;
use super::extended_poll;
use super::object::{Blank, Object, Owned};
use super::outcome::{
    NULL_ARGUMENT, UNKNOWN_MASK, contain, created, only_known, status, status_of,
};
use super::queues::{Cq, RingSettings};
use crate::counts::tally::Tally;
use crate::growth::GrowingCq;
use crate::kernel::command;
use crate::os::error::{Error, Result, require};
use crate::os::lock::LockMode;
use crate::os::memlock::MemlockShare;

/// The fields that a plain `ibv_wc` has.
const READABLE: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS;

/// # Safety
/// `channel` is NULL, or outlives the CQ.
pub unsafe extern "C" fn create_cq(
    context: OpenContext,
    depth: c_int,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    created("ibv_create_cq", || {
        let settings = RingSettings { channel, vector, pollers: LockMode::any_thread() };
        // SAFETY: the caller vouches for the channel.
        unsafe { create(context, depth as u32, settings, None) }
    })
}

/// # Safety
/// `theirs` is NULL, or reaches to the last field that its mask names, and names objects that
/// outlive the CQ. If it asks for a single-threaded CQ, the CQ's polls take turns.
pub unsafe extern "C" fn create_cq_ex(
    context: OpenContext,
    theirs: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    // SAFETY: the fields after the mask are read only if it names them. The rest is the caller's.
    created("ibv_create_cq_ex", || unsafe {
        require(!theirs.is_null(), NULL_ARGUMENT)?;
        let mask = (*theirs).comp_mask;
        only_known(mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, UNKNOWN_MASK)?;
        only_known((*theirs).wc_flags, READABLE, "timestamps or other fields that CQEs lack")?;
        let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*theirs).flags } else { 0 };
        only_known(flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, "unsupported CQ flags")?;
        let domain = (mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
            .then(|| Object::<Pd>::named((*theirs).parent_domain, context.raw()))
            .transpose()?;
        require(domain.is_none_or(|pd| pd.0.is_parent()), Error::invalid("not a parent domain"))?;
        let pollers = match flags {
            0 => domain.map_or(LockMode::any_thread(), |pd| pd.0.lock_mode()).extended(),
            _ => LockMode::one_thread_at_a_time(),
        };
        let (channel, vector) = ((*theirs).channel, (*theirs).comp_vector as c_int);
        create(context, (*theirs).cqe, RingSettings { channel, vector, pollers }, domain)
    })
}

/// # Safety
/// The channel in `settings` is NULL, or outlives the CQ.
unsafe fn create(
    context: OpenContext,
    depth: u32,
    settings: RingSettings,
    domain: Option<Object<Pd>>,
) -> Result<*mut ibv_cq> {
    let (depth, mut blank) = (checked_depth(&context, depth)?, Blank::<Cq>::new()?);
    let (header, tally) = (blank.public(), Tally::for_cq(context.counts()));
    let spare_memory = MemlockShare::default();
    // SAFETY: the header becomes the CQ's, and the caller vouches for the channel.
    let rings = unsafe {
        create_ring(context, (header, &spare_memory), depth, settings, tally, GrowingCq::new)
    }?;
    blank.header().context = context.raw();
    (blank.header().handle, blank.header().cqe) =
        (rings.first.handle, rings.first.queue.depth() as c_int);
    extended_poll::install(blank.header());
    let cq = Cq::new(rings, settings, domain.map(|pd| pd.0.clone()));
    cq.spare_memory.absorb(spare_memory);
    Ok(blank.finish(cq))
}

fn checked_depth(context: &Context, depth: u32) -> Result<u32> {
    let is_possible = (1..=context.max_cqe).contains(&depth);
    require(is_possible, Error::invalid("cqe is not from 1 to max_cqe")).map(|()| depth)
}

pub extern "C" fn resize_cq(cq: Object<Cq>, depth: c_int) -> c_int {
    status("ibv_resize_cq", || {
        let context = OpenContext::of(cq);
        let create = |depth| {
            let tally = Tally::for_added_ring(context.counts());
            // SAFETY: the CQ destroys its rings, and its channel outlives it.
            unsafe {
                create_ring(context, (cq.public(), &cq.spare_memory), depth, cq.settings, tally, Ok)
            }
        };
        // SAFETY: the header is live, and only a resize writes the field.
        let show = |depth| unsafe { (*cq.header()).cqe = depth as c_int };
        cq.rings.resize((checked_depth(&context, depth as u32)?, context.max_cqe), create, show)
    })
}

pub extern "C" fn destroy_cq(cq: Owned<Cq>) -> c_int {
    status_of("ibv_destroy_cq", destroy(cq))
}

fn destroy(cq: Owned<Cq>) -> Result<()> {
    let object = cq.object();
    contain(|| {
        // The kernel will refuse a CQ that has queues, and a forked child reads no events.
        if !object.rings.has_queues() && !object.is_inherited() {
            object.rings.all().for_each(|ring| ring.queue.prepare_to_destroy());
        }
        destroy_added_rings(object)
    })?;
    // libibverbs then waits until the program has acknowledged every event that it has read. The
    // thread may be cancelled meanwhile, so this step is not contained.
    // SAFETY: the header is live, and has the first ring's handle.
    unsafe { command!(ibv_cmd_destroy_cq(object.public())) }?;
    contain(|| cq.destroy(|_| Ok(())))
}
