//! Creating, changing and destroying SRQs.

use std::ffi::c_int;

use qedr_hsi::MAX_SGES;
use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{Command, Response};
use rdma_core_sys::verbs::*;

use super::context::Context;
use super::domain::Pd;
use super::{NULL_ARGUMENT, cq, only_known};
use crate::error::{Error, Result};
use crate::ffi::data::Srq;
use crate::ffi::object::{Blank, Body};
use crate::ffi::{created, status};
use crate::queue::shared_receive::SharedReceiveQueue;

pub unsafe extern "C" fn create_srq(
    pd: *mut ibv_pd,
    attributes: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the verb's contract.
    created("ibv_create_srq", || unsafe {
        let ibv_srq_init_attr { srq_context, attr } = attributes.as_mut().ok_or(NULL_ARGUMENT)?;
        create(pd, *srq_context, attr, None)
    })
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    wanted: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    const XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: the verb's contract. Only the fields that the mask names are read.
    created("ibv_create_srq_ex", || unsafe {
        NULL_ARGUMENT.unless(!wanted.is_null())?;
        let mask = (*wanted).comp_mask;
        let known = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | XRC;
        only_known(mask, known, "tag matching, or unknown comp_mask bits")?;
        let xrc = match if mask & IBV_SRQ_INIT_ATTR_TYPE != 0 {
            (*wanted).srq_type
        } else {
            IBV_SRQT_BASIC
        } {
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC => {
                Context::of(context).require_xrc()?;
                NULL_ARGUMENT.unless(mask & XRC == XRC && !(*wanted).xrcd.is_null())?;
                Some(((*wanted).xrcd, (*wanted).cq))
            }
            _ => return Err(Error::unsupported("only basic and XRC SRQs exist")),
        };
        NULL_ARGUMENT.unless(mask & IBV_SRQ_INIT_ATTR_PD != 0)?;
        create((*wanted).pd, (*wanted).srq_context, &mut (*wanted).attr, xrc)
    })
}

unsafe fn create(
    pd: *mut ibv_pd,
    srq_context: *mut std::ffi::c_void,
    attr: &mut ibv_srq_attr,
    xrc: Option<(*mut ibv_xrcd, *mut ibv_cq)>,
) -> Result<*mut ibv_srq> {
    // SAFETY: the verb's contract.
    unsafe {
        let domain = Pd::domain(pd)?;
        let context = (*pd).context;
        let depths = 1..=Context::of(context).max_srq_wr;
        Error::invalid("max_wr is not from 1 to max_srq_wr")
            .unless(depths.contains(&attr.max_wr))?;
        Error::invalid("max_sge is over 4").unless(attr.max_sge <= MAX_SGES as u32)?;
        let xrc_cq = xrc.map(|(_, cq)| cq::queue_of(context, cq)).transpose()?;
        let mut queue = SharedReceiveQueue::new(attr.max_wr as u16)?;

        let blank = Blank::<Srq>::new()?;
        let mut response = Response::<ib_uverbs_create_srq_resp, qedr_create_srq_uresp>::default();
        let driver = qedr_create_srq_ureq {
            prod_pair_addr: queue.producer_pages().address(),
            srq_addr: queue.ring_pages().address(),
            srq_len: queue.ring_pages().bytes() as u64,
        };
        if let Some((xrcd, cq)) = xrc {
            let mut command = Command::<ib_uverbs_create_xsrq, _> { driver, ..Default::default() };
            let mut wanted = ibv_srq_init_attr_ex {
                srq_context,
                attr: *attr,
                comp_mask: IBV_SRQ_INIT_ATTR_TM - 1,
                srq_type: IBV_SRQT_XRC,
                pd,
                xrcd,
                cq,
                tm_cap: ibv_tm_cap::default(),
            };
            command!(ibv_cmd_create_srq_ex(context, blank.header(), &mut wanted; command, response))?;
        } else {
            let mut command = Command::<ib_uverbs_create_srq, _> { driver, ..Default::default() };
            let mut wanted = ibv_srq_init_attr { srq_context, attr: *attr };
            command!(ibv_cmd_create_srq(pd, blank.public(), &mut wanted; command, response))?;
        }

        let id = response.driver.srq_id;
        if let Some(Err(error)) = xrc_cq.map(|cq| queue.complete_in(&cq, id)) {
            return command!(ibv_cmd_destroy_srq(blank.public())).and(Err(error));
        }
        // libibverbs sets these for some ways of creating an SRQ, in some releases.
        ((*blank.public()).pd, (*blank.public()).srq_context) = (pd, srq_context);
        attr.max_sge = MAX_SGES as u32;
        Ok(blank.finish(Srq::new(queue, id, domain.sharing(), Some(domain))))
    }
}

pub unsafe extern "C" fn modify_srq(
    srq: *mut ibv_srq,
    attributes: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    status("ibv_modify_srq", || {
        only_known(mask as u32, IBV_SRQ_LIMIT | IBV_SRQ_MAX_WR, "unknown attr_mask bits")?;
        Error::invalid("an SRQ cannot be resized").unless(mask as u32 & IBV_SRQ_MAX_WR == 0)?;
        let mut command = Command::<ib_uverbs_modify_srq>::default();
        // SAFETY: the verb's contract.
        unsafe { command!(ibv_cmd_modify_srq(srq, attributes, mask; command)) }
    })
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attributes: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_query_srq", || unsafe {
        let mut command = Command::<ib_uverbs_query_srq>::default();
        command!(ibv_cmd_query_srq(srq, attributes; command))?;
        // The kernel answers with the device's limits, not this SRQ's.
        (*attributes).max_wr = Srq::of(srq).queue.depth().into();
        (*attributes).max_sge = MAX_SGES as u32;
        Ok(())
    })
}

pub unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { number.write(Srq::of(srq).id.into()) };
    0
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_destroy_srq", || unsafe {
        command!(ibv_cmd_destroy_srq(srq)).map(|()| Srq::destroy(srq))
    })
}
