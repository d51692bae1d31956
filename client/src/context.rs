//! Devices, their queries and their asynchronous events.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::handle::{Handle, check, check_errno, is_readable_within, offered};
use crate::library::{file_containing, library, verbs};
use crate::sys::*;

/// A FastLinQ function has one port.
pub(crate) const PORT: u8 = 1;

/// An open device.
#[derive(Clone)]
pub struct Context(Arc<Handle<ibv_context>>);

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: ibv_event_type,
    /// The address of the CQ, QP or SRQ concerned, to compare with its `raw()`.
    pub object: usize,
}

fn with_devices<T>(visit: impl FnOnce(&[*mut ibv_device]) -> io::Result<T>) -> io::Result<T> {
    let library = library()?;
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed; opened ones outlive it.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            let error = io::Error::last_os_error();
            let kernel_has_no_rdma = error.raw_os_error() == Some(libc::ENOSYS);
            return if kernel_has_no_rdma { visit(&[]) } else { Err(error) };
        }
        let result = visit(std::slice::from_raw_parts(list, count as usize));
        (library.ibv_free_device_list)(list);
        result
    }
}

fn name_of(device: *mut ibv_device) -> String {
    // SAFETY: callers pass a listed or open device, whose name is terminated.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into_owned()
}

/// The devices that some provider serves, sorted.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names: Vec<_> = with_devices(|all| Ok(all.iter().copied().map(name_of).collect()))?;
    names.sort();
    Ok(names)
}

fn no_device(which: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("there is no RDMA device {which}"))
}

impl Context {
    pub fn open(name: &str) -> io::Result<Self> {
        with_devices(|all| {
            let device = all.iter().copied().find(|&device| name_of(device) == name);
            let device = device.ok_or_else(|| no_device(name))?;
            // SAFETY: the device is listed, and a context depends on nothing.
            unsafe {
                Handle::adopt((verbs().ibv_open_device)(device), verbs().ibv_close_device, ())
            }
        })
        .map(Self)
    }

    /// Opens an entry of [`device_names`].
    pub fn open_index(index: usize) -> io::Result<Self> {
        Self::open(device_names()?.get(index).ok_or_else(|| no_device(format!("number {index}")))?)
    }

    #[inline]
    pub fn raw(&self) -> *mut ibv_context {
        self.0.raw()
    }

    /// The operations behind the header's older inline functions.
    #[inline]
    pub fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the table is fixed once the device is open.
        unsafe { &(*self.raw()).ops }
    }

    /// The operations behind the header's newer inline functions.
    pub fn extended(&self) -> *const verbs_context {
        // Every release that has the functions we load embeds the context in at least this much.
        self.raw().wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
    }

    /// The device's file, by which `qedr-emu-api` names a context.
    pub fn descriptor(&self) -> i32 {
        // SAFETY: the context is open.
        unsafe { (*self.raw()).cmd_fd }
    }

    pub fn name(&self) -> String {
        // SAFETY: the context is open.
        name_of(unsafe { (*self.raw()).device })
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the context is open, and holds a reference to its device.
        unsafe { (*(*self.raw()).device).transport_type == IBV_TRANSPORT_IWARP }
    }

    /// The library that serves this device, with links resolved.
    pub fn provider(&self) -> io::Result<PathBuf> {
        file_containing(offered(self.ops().post_send)? as *const c_void)
    }

    pub fn query_device(&self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open and the output has the header's size.
        check(unsafe { (verbs().ibv_query_device)(self.raw(), &mut attributes) })?;
        Ok(attributes)
    }

    pub fn query_device_ex(&self) -> io::Result<ibv_device_attr_ex> {
        let mut attributes = ibv_device_attr_ex::default();
        let size = size_of_val(&attributes);
        // SAFETY: the context is open and the output's size is passed.
        check(unsafe {
            let query = offered((*self.extended()).query_device_ex)?;
            query(self.raw(), std::ptr::null(), &mut attributes, size)
        })?;
        Ok(attributes)
    }

    pub fn query_port(&self) -> io::Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the exported function fills the oldest, shortest form of the output.
        check(unsafe { (verbs().ibv_query_port)(self.raw(), PORT, &mut attributes) })?;
        Ok(attributes)
    }

    pub fn gid(&self, index: u8) -> io::Result<[u8; 16]> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and any bytes are a GID.
        unsafe {
            check_errno((verbs().ibv_query_gid)(self.raw(), PORT, index.into(), &mut gid))?;
            Ok(gid.raw)
        }
    }

    /// One of `IBV_GID_TYPE_*`; an empty entry is an error.
    pub fn gid_type(&self, index: u8) -> io::Result<ibv_gid_type> {
        let mut entry = ibv_gid_entry::default();
        let (query, size) = (verbs()._ibv_query_gid_ex, size_of_val(&entry));
        // SAFETY: the context is open and the output's size is passed.
        check(unsafe { query(self.raw(), PORT.into(), index.into(), &mut entry, 0, size) })?;
        Ok(entry.gid_type)
    }

    /// The next asynchronous event, or `None` if there is none in time.
    pub fn async_event(&self, timeout: Duration) -> io::Result<Option<AsyncEvent>> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and the zeroed union is read only as an address.
        unsafe {
            if !is_readable_within((*self.raw()).async_fd, timeout)? {
                return Ok(None);
            }
            check_errno((verbs().ibv_get_async_event)(self.raw(), &mut event))?;
            (verbs().ibv_ack_async_event)(&mut event);
            Ok(Some(AsyncEvent { kind: event.event_type, object: event.element.qp.addr() }))
        }
    }
}
