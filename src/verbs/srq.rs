//! Creating, changing and destroying SRQs.
//!
//! A *shared receive queue* (SRQ) holds receives for any number of QPs, so that a server need not
//! keep buffers waiting on each connection. It has no doorbell: the NIC reads how many receives
//! there are from the program's memory (`qedr_create_srq`). An XRC SRQ also has a CQ, and a number
//! by which senders choose it.

use std::ffi::{c_int, c_void};
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use qedr_hsi::MAX_SGES;
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use super::context::OpenContext;
use super::cq::ring_header;
use super::domain::{Pd, Xrcd};
use super::object::{Blank, Object, Owned};
use super::outcome::{NULL_ARGUMENT, contain, created, only_known, status, status_of};
use super::queues::{Cq, Srq};
use crate::growth::Demand;
use crate::kernel::command;
use crate::os::error::{Error, Result, require};
use crate::queue::shared_receive::SharedReceiveQueue;

pub extern "C" fn create_srq(
    pd: Object<Pd>,
    attributes: Option<&mut ibv_srq_init_attr>,
) -> *mut ibv_srq {
    created("ibv_create_srq", || {
        let ibv_srq_init_attr { srq_context, attr } = attributes.ok_or(NULL_ARGUMENT)?;
        create(pd, *srq_context, attr, None)
    })
}

/// # Safety
/// `wanted` is NULL, or reaches to the last field that its mask names, and names live objects.
pub unsafe extern "C" fn create_srq_ex(
    context: OpenContext,
    wanted: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    const XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: the fields after the mask are read only if it names them.
    created("ibv_create_srq_ex", || unsafe {
        require(!wanted.is_null(), NULL_ARGUMENT)?;
        let (mask, raw) = ((*wanted).comp_mask, context.raw());
        let known = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | XRC;
        only_known(mask, known, "tag matching, or unknown comp_mask bits")?;
        let xrc = match (mask & IBV_SRQ_INIT_ATTR_TYPE != 0).then(|| (*wanted).srq_type) {
            None | Some(IBV_SRQT_BASIC) => None,
            Some(IBV_SRQT_XRC) => {
                context.require_xrc()?;
                require(mask & XRC == XRC, NULL_ARGUMENT)?;
                let cq = Object::<Cq>::named((*wanted).cq, raw)?;
                Some((Object::named((*wanted).xrcd, raw)?, cq))
            }
            Some(_) => return Err(Error::unsupported("only basic and XRC SRQs exist")),
        };
        require(mask & IBV_SRQ_INIT_ATTR_PD != 0, NULL_ARGUMENT)?;
        create(Object::named((*wanted).pd, raw)?, (*wanted).srq_context, &mut (*wanted).attr, xrc)
    })
}

fn create(
    pd: Object<Pd>,
    srq_context: *mut c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(Object<Xrcd>, Object<Cq>)>,
) -> Result<*mut ibv_srq> {
    let context = OpenContext::of(pd);
    let is_possible = (1..=context.max_srq_wr).contains(&attr.max_wr);
    require(is_possible, Error::invalid("max_wr is not from 1 to max_srq_wr"))?;
    require(attr.max_sge <= MAX_SGES as u32, Error::invalid("max_sge is over 4"))?;
    let mut queue = SharedReceiveQueue::new(attr.max_wr as u16, pd.0.lock_mode())?;
    let (ring, producers) = queue.pages();
    let (srq_addr, srq_len) = (ring.address(), ring.bytes() as u64);
    let driver = qedr_create_srq_ureq { prod_pair_addr: producers.address(), srq_addr, srq_len };

    let mut blank = Blank::<Srq>::new()?;
    let mut response = Response::<ib_uverbs_create_srq_resp, qedr_create_srq_uresp>::default();
    let reservation = xrc.map(|(_, cq)| cq.rings.reserve(Demand::Own(attr.max_wr))).transpose()?;
    if let Some(((xrcd, cq), reservation)) = xrc.zip(reservation.as_ref()) {
        let mut ring = ring_header(context, reservation);
        let mut command = Command::<ib_uverbs_create_xsrq, _> { driver, ..Default::default() };
        let mut wanted = ibv_srq_init_attr_ex {
            srq_context,
            attr: *attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TM - 1,
            srq_type: IBV_SRQT_XRC,
            pd: pd.public(),
            xrcd: xrcd.public(),
            cq: &mut ring,
            tm_cap: ibv_tm_cap::default(),
        };
        let (raw, srq) = (context.raw(), blank.raw_header());
        // SAFETY: the three objects are live, and the header is blank.
        unsafe { command!(ibv_cmd_create_srq_ex(raw, srq, &mut wanted; command, response)) }?;
        blank.header().cq = cq.public();
        if let Err(error) = queue.complete_in(&reservation.queue, response.driver.srq_id) {
            // SAFETY: the kernel has just filled the header.
            return unsafe { command!(ibv_cmd_destroy_srq(blank.public())) }.and(Err(error));
        }
    } else {
        let mut command = Command::<ib_uverbs_create_srq, _> { driver, ..Default::default() };
        // libibverbs takes the plain struct's padding for `comp_mask`, so that must be zero.
        let mut extended = ibv_srq_init_attr_ex { srq_context, attr: *attr, ..Default::default() };
        let (srq, wanted) = (blank.public(), (&raw mut extended).cast());
        // SAFETY: the PD is live, the header is blank, and the extended struct starts as the plain.
        unsafe { command!(ibv_cmd_create_srq(pd.public(), srq, wanted; command, response)) }?;
    }
    // libibverbs sets these for some ways of creating an SRQ, in some releases.
    let public = &mut blank.header().public;
    (public.pd, public.srq_context) = (pd.public(), srq_context);
    attr.max_sge = MAX_SGES as u32;
    let (id, limit) = (response.driver.srq_id, 0.into());
    Ok(blank.finish(Srq { queue, id, limit, reservation, domain: pd.keep_if_parent() }))
}

pub extern "C" fn modify_srq(
    srq: Object<Srq>,
    attributes: Option<&mut ibv_srq_attr>,
    mask: c_int,
) -> c_int {
    status("ibv_modify_srq", || {
        only_known(mask as u32, IBV_SRQ_LIMIT | IBV_SRQ_MAX_WR, "unknown attr_mask bits")?;
        require(mask as u32 & IBV_SRQ_MAX_WR == 0, Error::invalid("an SRQ cannot be resized"))?;
        let attributes = attributes.ok_or(NULL_ARGUMENT)?;
        let mut command = Command::<ib_uverbs_modify_srq>::default();
        // Set first, as another thread may read the event before the command returns.
        let old_limit = (mask != 0).then(|| srq.limit.swap(attributes.srq_limit, Relaxed));
        // SAFETY: the SRQ is live, and the attributes are a reference.
        unsafe { command!(ibv_cmd_modify_srq(srq.public(), attributes, mask; command)) }
            .inspect_err(|_| old_limit.into_iter().for_each(|old| srq.limit.store(old, Relaxed)))
    })
}

pub extern "C" fn query_srq(srq: Object<Srq>, attributes: Option<&mut ibv_srq_attr>) -> c_int {
    status("ibv_query_srq", || {
        let attributes = attributes.ok_or(NULL_ARGUMENT)?;
        let mut command = Command::<ib_uverbs_query_srq>::default();
        // SAFETY: the SRQ is live, and the attributes are ours to fill.
        unsafe { command!(ibv_cmd_query_srq(srq.public(), attributes; command)) }?;
        // The kernel gives the device's greatest sizes, and a limit even after it has fired
        // (`qedr_query_srq`).
        attributes.srq_limit = srq.limit.load(Relaxed);
        (attributes.max_wr, attributes.max_sge) = (srq.queue.depth.into(), MAX_SGES as u32);
        Ok(())
    })
}

pub extern "C" fn get_srq_num(srq: Object<Srq>, number: Option<&mut u32>) -> c_int {
    status("ibv_get_srq_num", || number.map(|number| *number = srq.id.into()).ok_or(NULL_ARGUMENT))
}

pub extern "C" fn destroy_srq(srq: Owned<Srq>) -> c_int {
    status_of("ibv_destroy_srq", destroy(srq))
}

/// These are the steps of [`destroy_qp`](super::qp::destroy_qp), for the same reasons.
fn destroy(srq: Owned<Srq>) -> Result<()> {
    let is_inherited = srq.object().is_inherited();
    // SAFETY: the header is live, and the command that created the SRQ filled it.
    unsafe { command!(ibv_cmd_destroy_srq(srq.object().public())) }?;
    contain(|| {
        // SAFETY: the kernel has destroyed it.
        let Srq { queue, reservation, domain, .. } = unsafe { srq.into_body() };
        if is_inherited {
            mem::forget(queue)
        } else {
            queue.destroy()
        }
        drop((reservation, domain));
        Ok(())
    })
}
