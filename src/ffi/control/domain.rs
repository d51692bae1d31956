//! Protection, parent, thread and XRC domains.
//!
//! The kernel knows nothing of parent and thread domains, so an `Arc` counts their users.

use std::ffi::c_int;
use std::sync::Arc;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use super::context::Context;
use super::{NULL_ARGUMENT, UNKNOWN_MASK, only_known};
use crate::error::{Error, Result};
use crate::ffi::object::{Blank, Body};
use crate::ffi::{created, status};
use crate::mmio::ReservedWindow;
use crate::sync::Sharing;

#[derive(Default)]
pub struct Domain {
    /// A parent domain's protection domain.
    inner: Option<Arc<Domain>>,
    thread: Option<Arc<Thread>>,
}

struct Thread {
    /// `None` if there was none to spare. Its QPs then use a common window when one is free.
    window: Option<Arc<ReservedWindow>>,
}

impl Domain {
    pub fn is_parent(&self) -> bool {
        self.inner.is_some()
    }

    pub fn sharing(&self) -> Sharing {
        Sharing::new(self.thread.is_none())
    }

    pub fn window(&self) -> Option<Arc<ReservedWindow>> {
        self.thread.as_ref()?.window.clone()
    }
}

pub struct Pd(Arc<Domain>);

impl Body for Pd {
    type Header = ibv_pd;
    type Public = ibv_pd;
}

impl Pd {
    /// The domain stays in use while the result is held.
    pub unsafe fn domain(pd: *mut ibv_pd) -> Result<Arc<Domain>> {
        NULL_ARGUMENT.unless(!pd.is_null())?;
        // SAFETY: the verb's contract.
        Ok(unsafe { Self::of(pd) }.0.clone())
    }
}

struct Td(Arc<Thread>);

impl Body for Td {
    type Header = ibv_td;
    type Public = ibv_td;
}

struct Xrcd;

impl Body for Xrcd {
    type Header = provider::Xrcd;
    type Public = ibv_xrcd;
}

fn require_unused<T>(domain: &Arc<T>) -> Result<()> {
    Error { errno: libc::EBUSY, reason: "the domain is in use" }
        .unless(Arc::strong_count(domain) == 1)
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    created("ibv_alloc_pd", || {
        let blank = Blank::new()?;
        let mut command = Command::<ib_uverbs_alloc_pd>::default();
        let mut response = Response::<ib_uverbs_alloc_pd_resp, qedr_alloc_pd_uresp>::default();
        // SAFETY: the verb's contract.
        unsafe { command!(ibv_cmd_alloc_pd(context, blank.header(); command, response)) }?;
        Ok(blank.finish(Pd(Arc::default())))
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attributes: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the verb's contract.
    created("ibv_alloc_parent_domain", || unsafe {
        let attributes = attributes.as_ref().ok_or(NULL_ARGUMENT)?;
        let reason = "custom allocators, or unknown comp_mask bits";
        only_known(attributes.comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, reason)?;
        let inner = Pd::domain(attributes.pd)?;
        Error::invalid("a parent domain cannot be inside another").unless(!inner.is_parent())?;
        let td = attributes.td;
        let same_context =
            (*attributes.pd).context == context && (td.is_null() || (*td).context == context);
        Error::invalid("a domain belongs to another context").unless(same_context)?;
        let thread = (!td.is_null()).then(|| Td::of(td).0.clone());

        let blank = Blank::<Pd>::new()?;
        // Commands take it for the protection domain itself.
        blank.header().write(attributes.pd.read());
        Ok(blank.finish(Pd(Arc::new(Domain { inner: Some(inner), thread }))))
    })
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_dealloc_pd", || unsafe {
        let Pd(domain) = Pd::of(pd);
        require_unused(domain)?;
        if !domain.is_parent() {
            command!(ibv_cmd_dealloc_pd(pd))?;
        }
        Pd::destroy(pd);
        Ok(())
    })
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attributes: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: the verb's contract.
    created("ibv_alloc_td", || unsafe {
        only_known(attributes.as_ref().ok_or(NULL_ARGUMENT)?.comp_mask, 0, UNKNOWN_MASK)?;
        let blank = Blank::<Td>::new()?;
        blank.header().write(ibv_td { context });
        let window = Context::of(context).page.reserve_window().map(Arc::new);
        Ok(blank.finish(Td(Arc::new(Thread { window }))))
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_dealloc_td", || unsafe { require_unused(&Td::of(td).0).map(|()| Td::destroy(td)) })
}

pub unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attributes: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    // SAFETY: the verb's contract.
    created("ibv_open_xrcd", || unsafe {
        Context::of(context).require_xrc()?;
        NULL_ARGUMENT.unless(!attributes.is_null())?;
        let (blank, size) = (Blank::new()?, size_of::<provider::Xrcd>() as c_int);
        let mut command = Command::<ib_uverbs_open_xrcd>::default();
        let mut response = ib_uverbs_open_xrcd_resp::default();
        command!(ibv_cmd_open_xrcd(context, blank.header(), size, attributes; command, response))?;
        Ok(blank.finish(Xrcd))
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_close_xrcd", || unsafe {
        command!(ibv_cmd_close_xrcd(xrcd.cast())).map(|()| Xrcd::destroy(xrcd))
    })
}
