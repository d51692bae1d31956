//! Address handles, which name the destination of a datagram.
//!
//! These NICs have no datagram QPs, and the kernel gives programs no handles (`qedr_dev_ops` lacks
//! `create_user_ah`). But UCX creates some to find out which GIDs work. So ours check the address,
//! and exist in user space alone.

use std::ffi::c_int;

use rdma_core_sys::verbs::{ibv_ah, ibv_ah_attr};

use super::context::OpenContext;
use super::domain::{Domain, Pd};
use super::object::{Blank, Body, Object, Owned};
use super::outcome::{NULL_ARGUMENT, created, status};
use crate::os::error::{Error, require};
use crate::os::heap::Shared;
use crate::workarounds::gids;

pub struct Ah {
    _domain: Shared<Domain>,
}

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for Ah {
    type Header = ibv_ah;
    type Public = ibv_ah;
}

/// The checks and their errors are those of the kernel's `rdma_create_user_ah`.
pub extern "C" fn create_ah(pd: Object<Pd>, path: Option<&ibv_ah_attr>) -> *mut ibv_ah {
    created("ibv_create_ah", || {
        let (context, path) = (OpenContext::of(pd), path.ok_or(NULL_ARGUMENT)?);
        require(!context.iwarp, Error::unsupported("iWARP has no address handles"))?;
        let port = context.port(path.port_num)?;
        require(path.is_global != 0, Error::invalid("RoCE needs a GRH"))?;
        let is_in_table = i32::from(path.grh.sgid_index) < port.gid_tbl_len;
        require(is_in_table, Error::invalid("sgid_index is past the GID table"))?;
        let empty = Error { errno: libc::ENODATA, reason: "the GID table's entry is empty" };
        // SAFETY: the context is open.
        let source = unsafe { gids::read(context.raw(), path.port_num, path.grh.sgid_index) }?;
        require(source != [0; 16], empty)?;

        let mut blank = Blank::<Ah>::new()?;
        *blank.header() = ibv_ah { context: pd.context(), pd: pd.public(), handle: 0 };
        Ok(blank.finish(Ah { _domain: pd.0.clone() }))
    })
}

pub extern "C" fn destroy_ah(ah: Owned<Ah>) -> c_int {
    status("ibv_destroy_ah", || ah.destroy(|_| Ok(())))
}
