//! Protection, parent, thread and XRC domains.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::Context;
use crate::handle::{Handle, offered};
use crate::library::verbs;
use crate::sys::*;

/// A protection domain or a parent domain.
#[derive(Clone)]
pub struct Pd {
    handle: Arc<Handle<ibv_pd>>,
    context: Context,
}

#[derive(Clone)]
pub struct ThreadDomain(Arc<Handle<ibv_td>>);

#[derive(Clone)]
pub struct Xrcd {
    handle: Arc<Handle<ibv_xrcd>>,
    context: Context,
}

impl Context {
    pub fn alloc_pd(&self) -> io::Result<Pd> {
        // SAFETY: the PD depends on this context alone.
        let handle = unsafe {
            Handle::adopt((verbs().ibv_alloc_pd)(self.raw()), verbs().ibv_dealloc_pd, self.clone())
        }?;
        Ok(Pd { handle, context: self.clone() })
    }

    pub fn alloc_thread_domain(&self) -> io::Result<ThreadDomain> {
        // SAFETY: the domain depends on this context alone.
        unsafe {
            let alloc = offered((*self.extended()).alloc_td)?;
            let dealloc = offered((*self.extended()).dealloc_td)?;
            let raw = alloc(self.raw(), &mut ibv_td_init_attr::default());
            Handle::adopt(raw, dealloc, self.clone()).map(ThreadDomain)
        }
    }

    /// Opens the XRC domain that belongs to `file`, or else a private one.
    pub fn open_xrcd(&self, file: Option<&File>) -> io::Result<Xrcd> {
        let mut attributes = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: file.map_or(-1, File::as_raw_fd),
            oflags: libc::O_CREAT,
        };
        // SAFETY: the domain depends on this context alone.
        let handle = unsafe {
            let open = offered((*self.extended()).open_xrcd)?;
            let close = offered((*self.extended()).close_xrcd)?;
            Handle::adopt(open(self.raw(), &mut attributes), close, self.clone())
        }?;
        Ok(Xrcd { handle, context: self.clone() })
    }
}

impl Pd {
    pub fn raw(&self) -> *mut ibv_pd {
        self.handle.raw()
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes a parent domain over this PD.
    ///
    /// # Safety
    /// The queues of one thread domain take no locks: only one thread at a time may use them.
    pub unsafe fn parent_domain(&self, threads: Option<&ThreadDomain>) -> io::Result<Pd> {
        let mut attributes = ibv_parent_domain_init_attr {
            pd: self.raw(),
            td: threads.map_or(std::ptr::null_mut(), ThreadDomain::raw),
            ..Default::default()
        };
        let context = self.context.clone();
        // SAFETY: the result depends on this PD and the thread domain, and is freed like a PD.
        let handle = unsafe {
            let alloc = offered((*context.extended()).alloc_parent_domain)?;
            let raw = alloc(context.raw(), &mut attributes);
            Handle::adopt(raw, verbs().ibv_dealloc_pd, (self.clone(), threads.cloned()))
        }?;
        Ok(Pd { handle, context })
    }
}

impl ThreadDomain {
    pub fn raw(&self) -> *mut ibv_td {
        self.0.raw()
    }
}

impl Xrcd {
    pub fn raw(&self) -> *mut ibv_xrcd {
        self.handle.raw()
    }

    pub fn context(&self) -> &Context {
        &self.context
    }
}
