//! The way to the kernel.
//!
//! Only the kernel may create or change an object in the NIC, so each control verb sends it a
//! *command*: an `ioctl` or a `write` on the device's file. A command has a part that all drivers
//! share, and a part that is `qedr`'s own. libibverbs fills in the first and sends both, in its
//! private `ibv_cmd_*` functions. The loader finds those, and [`command!`] calls them.

pub mod qp;
pub mod raw;

use std::ffi::c_int;
use std::sync::OnceLock;

use rdma_core_sys::kernel::{ib_uverbs_open_xrcd, ib_uverbs_open_xrcd_resp};
use rdma_core_sys::provider::{Command, Functions, GetContext, Xrcd};
use rdma_core_sys::verbs::{ibv_context, ibv_xrcd_init_attr};

use crate::os::error::{Error, Result};

/// Well above the 93 of release 65. Slots past the library's own are never read.
pub const OPS_SLOTS: usize = 192;

/// What the loader found out about the libibverbs in this process.
pub struct Library {
    pub abi: u32,
    pub functions: Functions,
    /// Its signature depends on `abi`.
    pub get_context: GetContext,
    /// Bytes from the start of a `verbs_context` to the `ibv_context` that ends it.
    pub context_offset: usize,
    /// The offset of a QP's private mask, which is inside `provider::Qp`.
    pub qp_mask_offset: usize,
    /// The addresses of our verbs, for `verbs_set_ops`. Where one is 0, libibverbs refuses the verb.
    pub ops: [usize; OPS_SLOTS],
}

pub static LIBRARY: OnceLock<Library> = OnceLock::new();

pub fn library() -> Result<&'static Library> {
    LIBRARY.get().ok_or(Error::invalid("the provider is not registered"))
}

/// Calls an `ibv_cmd_*` function. What follows the semicolon is passed as a pointer and a size, so
/// a caller need only vouch for the arguments before it.
macro_rules! command {
    ($function:ident($($argument:expr),* $(; $($buffer:ident),*)?)) => {
        $crate::kernel::library().and_then(|library| {
            $crate::kernel::result_of((library.functions.$function)(
                $($argument),* $($(, (&raw mut $buffer).cast(), size_of_val(&$buffer))*)?
            ))
        })
    };
}
pub(crate) use command;

/// libibverbs returns 0 or an errno from most functions, and -1 with `errno` set from the others.
pub fn result_of(status: c_int) -> Result<()> {
    let reason = "the kernel or libibverbs refused";
    match status {
        0 => Ok(()),
        1.. => Err(Error { errno: status, reason }),
        _ => Err(Error::last(reason)),
    }
}

/// Opens an XRC domain in `header`.
///
/// # Safety
/// `context` is open, and nothing else uses `header`.
pub unsafe fn open_xrcd(
    context: *mut ibv_context,
    header: *mut Xrcd,
    attributes: &mut ibv_xrcd_init_attr,
) -> Result<()> {
    let mut command = Command::<ib_uverbs_open_xrcd>::default();
    let (mut response, size) = (ib_uverbs_open_xrcd_resp::default(), size_of::<Xrcd>() as c_int);
    // SAFETY: the caller vouches for the context and the header, which has that size.
    unsafe { command!(ibv_cmd_open_xrcd(context, header, size, attributes; command, response)) }
}
