//! Memory regions.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rdma_core_sys::kernel::{ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp};
use rdma_core_sys::provider::{self, Command};
use rdma_core_sys::verbs::{IBV_ACCESS_ON_DEMAND, ibv_mr, ibv_pd};

use super::domain::{Domain, Pd};
use crate::error::Error;
use crate::ffi::object::{Blank, Body};
use crate::ffi::{created, status};

struct Mr {
    _domain: Arc<Domain>,
}

impl Body for Mr {
    type Header = provider::Mr;
    type Public = ibv_mr;
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    created("ibv_reg_mr", || unsafe {
        Error::unsupported("on-demand paging").unless(access as u32 & IBV_ACCESS_ON_DEMAND == 0)?;
        let (blank, domain) = (Blank::new()?, Pd::domain(pd)?);
        let mut command = Command::<ib_uverbs_reg_mr>::default();
        let mut response = ib_uverbs_reg_mr_resp::default();
        command!(ibv_cmd_reg_mr(pd, start, length, iova, access, blank.header(); command, response))?;
        Ok(blank.finish(Mr { _domain: domain }))
    })
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verb's contract.
    status("ibv_dereg_mr", || unsafe {
        command!(ibv_cmd_dereg_mr(mr.cast())).map(|()| Mr::destroy(mr))
    })
}
