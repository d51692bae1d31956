//! Protection, parent, thread and XRC domains.
//!
//! - A *protection domain* (PD) groups QPs with the memory regions that they may use.
//! - A *thread domain* is a program's promise that only one thread at a time uses its queues.
//! - A *parent domain* joins a PD and a thread domain, and is passed wherever a PD is.
//! - An *XRC domain* groups SRQs with the XRC targets that may deliver to them, across processes.
//!
//! A domain cannot be freed while it is in use. The kernel counts the QPs, SRQs and regions of a PD
//! (`uverbs_free_pd`). It knows nothing of parent domains, thread domains and our address handles,
//! so those are counted here.

use std::ffi::c_int;

use rdma_core_sys::kernel::*;
use rdma_core_sys::provider::{self, Command, Response};
use rdma_core_sys::verbs::*;

use super::context::OpenContext;
use super::object::{Blank, Body, Object, Owned};
use super::outcome::{NULL_ARGUMENT, UNKNOWN_MASK, created, only_known, status};
use crate::hw::window::{DoorbellPage, ReservedWindow, Windows};
use crate::kernel::{self, command};
use crate::os::error::{Error, Result, require};
use crate::os::heap::Shared;
use crate::os::lock::LockMode;

/// A PD or a parent domain. It is in use while anything but its [`Pd`] owns it.
#[derive(Default)]
pub struct Domain {
    /// A parent domain's protection domain.
    inner: Option<Shared<Domain>>,
    thread: Option<Shared<ThreadDomain>>,
}

struct ThreadDomain {
    mode: LockMode,
    /// `None` if there was none to spare. Its QPs then use a common window when one is free.
    window: Option<Shared<ReservedWindow>>,
}

impl Domain {
    pub fn is_parent(&self) -> bool {
        self.inner.is_some()
    }

    /// How the queues that are made in it must be locked.
    pub(super) fn lock_mode(&self) -> LockMode {
        self.thread.as_ref().map_or(LockMode::any_thread(), |thread| thread.mode)
    }

    pub(super) fn windows(&self, page: &Shared<DoorbellPage>) -> Windows {
        match self.thread.as_ref().and_then(|thread| thread.window.as_ref()) {
            // SAFETY: only the QPs of one thread domain get its window, and their posts take turns.
            Some(window) => unsafe { Windows::reserved(window) },
            None => Windows::common(page),
        }
    }
}

pub struct Pd(pub Shared<Domain>);

impl Pd {
    /// What a QP, an SRQ or a region keeps, so that a parent domain stays in use while it exists.
    pub fn keep_if_parent(&self) -> Option<Shared<Domain>> {
        self.0.is_parent().then(|| self.0.clone())
    }
}

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for Pd {
    type Header = ibv_pd;
    type Public = ibv_pd;
}

pub struct Td(Shared<ThreadDomain>);

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for Td {
    type Header = ibv_td;
    type Public = ibv_td;
}

pub struct Xrcd;

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for Xrcd {
    type Header = provider::Xrcd;
    type Public = ibv_xrcd;
}

fn require_unused<T>(domain: &Shared<T>) -> Result<()> {
    require(domain.has_one_owner(), Error { errno: libc::EBUSY, reason: "the domain is in use" })
}

pub extern "C" fn alloc_pd(context: OpenContext) -> *mut ibv_pd {
    created("ibv_alloc_pd", || {
        let (blank, domain) = (Blank::new()?, Shared::new(Domain::default())?);
        let mut command = Command::<ib_uverbs_alloc_pd>::default();
        let mut response = Response::<ib_uverbs_alloc_pd_resp, qedr_alloc_pd_uresp>::default();
        // SAFETY: the context is open and the header blank.
        unsafe { command!(ibv_cmd_alloc_pd(context.raw(), blank.public(); command, response)) }?;
        Ok(blank.finish(Pd(domain)))
    })
}

/// # Safety
/// The domains that `attributes` names are NULL or live.
pub unsafe extern "C" fn alloc_parent_domain(
    context: OpenContext,
    attributes: Option<&ibv_parent_domain_init_attr>,
) -> *mut ibv_pd {
    created("ibv_alloc_parent_domain", || {
        let &ibv_parent_domain_init_attr { pd, td, comp_mask, .. } =
            attributes.ok_or(NULL_ARGUMENT)?;
        let reason = "custom allocators, or unknown comp_mask bits";
        only_known(comp_mask, IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT, reason)?;
        // SAFETY: both are the caller's, and a live PD's header does not change.
        let (pd, header, td) = unsafe {
            let td = (!td.is_null()).then(|| Object::<Td>::named(td, context.raw()));
            (Object::<Pd>::named(pd, context.raw())?, pd.read(), td.transpose()?)
        };
        require(!pd.0.is_parent(), Error::invalid("a parent domain cannot be inside another"))?;
        let domain = Domain { inner: Some(pd.0.clone()), thread: td.map(|td| td.0.clone()) };

        let mut blank = Blank::<Pd>::new()?;
        // With the PD's handle in its header, commands take the parent domain for the PD.
        *blank.header() = header;
        Shared::new(domain).map(|domain| blank.finish(Pd(domain)))
    })
}

pub extern "C" fn dealloc_pd(pd: Owned<Pd>) -> c_int {
    let release = |pd: Object<Pd>| {
        require_unused(&pd.0)?;
        // SAFETY: the header is live, and `ibv_cmd_alloc_pd` filled it unless it is a parent's.
        if pd.0.is_parent() { Ok(()) } else { unsafe { command!(ibv_cmd_dealloc_pd(pd.public())) } }
    };
    status("ibv_dealloc_pd", || pd.destroy(release))
}

/// # Safety
/// Posts and polls on the objects of the thread domain take turns.
pub unsafe extern "C" fn alloc_td(
    context: OpenContext,
    attributes: Option<&ibv_td_init_attr>,
) -> *mut ibv_td {
    created("ibv_alloc_td", || {
        only_known(attributes.ok_or(NULL_ARGUMENT)?.comp_mask, 0, UNKNOWN_MASK)?;
        let mut blank = Blank::<Td>::new()?;
        blank.header().context = context.raw();
        let window = ReservedWindow::new(&context.page).map(Shared::new).transpose()?;
        // SAFETY: that is the caller's promise.
        let mode = unsafe { LockMode::one_thread_at_a_time() };
        Shared::new(ThreadDomain { mode, window }).map(|domain| blank.finish(Td(domain)))
    })
}

pub extern "C" fn dealloc_td(td: Owned<Td>) -> c_int {
    status("ibv_dealloc_td", || td.destroy(|td| require_unused(&td.0)))
}

pub extern "C" fn open_xrcd(
    context: OpenContext,
    attributes: Option<&mut ibv_xrcd_init_attr>,
) -> *mut ibv_xrcd {
    created("ibv_open_xrcd", || {
        context.require_xrc()?;
        let (attributes, blank) = (attributes.ok_or(NULL_ARGUMENT)?, Blank::new()?);
        // SAFETY: the context is open, and the header is blank.
        unsafe { kernel::open_xrcd(context.raw(), blank.raw_header(), attributes) }?;
        Ok(blank.finish(Xrcd))
    })
}

pub extern "C" fn close_xrcd(xrcd: Owned<Xrcd>) -> c_int {
    // SAFETY: the header is live, and `ibv_cmd_open_xrcd` filled it.
    let release = |xrcd: Object<Xrcd>| unsafe { command!(ibv_cmd_close_xrcd(xrcd.header())) };
    status("ibv_close_xrcd", || xrcd.destroy(release))
}
