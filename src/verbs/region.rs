//! Memory regions.
//!
//! The NIC reads and writes only memory that the program has *registered*. The kernel pins its
//! pages, lists them for the NIC, and returns keys (`qedr_reg_user_mr`). A request then names memory
//! by a key and an address. The region's first byte has the address `iova`, which is usually the one
//! that it has in the process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use rdma_core_sys::kernel::{ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp};
use rdma_core_sys::provider::{self, Command};
use rdma_core_sys::verbs::{IBV_ACCESS_ON_DEMAND, IBV_ACCESS_ZERO_BASED, ibv_mr};

use super::context::OpenContext;
use super::domain::{Domain, Pd};
use super::object::{Blank, Body, Object, Owned};
use super::outcome::{created, status};
use crate::hw::pages::page_size;
use crate::kernel::command;
use crate::os::error::{Error, require};
use crate::os::heap::Shared;

pub struct Mr {
    _domain: Option<Shared<Domain>>,
}

// SAFETY: the header is C data that starts as the public struct, with its context.
unsafe impl Body for Mr {
    type Header = provider::Mr;
    type Public = ibv_mr;
}

pub extern "C" fn reg_mr(
    pd: Object<Pd>,
    start: usize,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    created("ibv_reg_mr", || {
        require(access as u32 & IBV_ACCESS_ON_DEMAND == 0, Error::unsupported("on-demand paging"))?;
        // The kernel ignores this flag, but an iova of 0 means the same. An iova must be as far into
        // its page as `start` is (`ib_uverbs_reg_mr`).
        let is_zero_based = access as u32 & IBV_ACCESS_ZERO_BASED != 0;
        let unaligned = Error::unsupported("a zero-based region must start at a page boundary");
        require(!is_zero_based || start.is_multiple_of(page_size()), unaligned)?;
        let iova = if is_zero_based { 0 } else { iova };
        let blank = Blank::new()?;
        let (domain, mr) = (pd.public(), blank.raw_header());
        let mut command = Command::<ib_uverbs_reg_mr>::default();
        let mut response = ib_uverbs_reg_mr_resp::default();
        // SAFETY: the PD is live and the header blank. Only the kernel follows `start`, and checks.
        unsafe {
            command!(ibv_cmd_reg_mr(domain, start as *mut c_void, length, iova, access, mr; command, response))
        }?;
        if iova != start as u64 {
            // A thread can use the region only after it has been given the key, which orders this.
            OpenContext::of(pd).has_translated_region.store(true, Relaxed);
        }
        Ok(blank.finish(Mr { _domain: pd.keep_if_parent() }))
    })
}

pub extern "C" fn dereg_mr(mr: Owned<Mr>) -> c_int {
    // SAFETY: the header is live, and `ibv_cmd_reg_mr` filled it.
    status("ibv_dereg_mr", || mr.destroy(|mr| unsafe { command!(ibv_cmd_dereg_mr(mr.header())) }))
}
