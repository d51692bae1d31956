//! The way to the kernel: the `ibv_cmd_*` functions of the libibverbs that loaded us.

use std::ffi::c_int;
use std::sync::OnceLock;

use rdma_core_sys::provider::{Functions, GetContext};

use crate::os::error::{Error, Result};

/// Well above the 93 of release 65. Slots past the library's own are never read.
pub const OPS_SLOTS: usize = 192;

/// What the loader found.
pub struct Library {
    pub abi: u32,
    pub functions: Functions,
    /// Its signature depends on `abi`.
    pub get_context: GetContext,
    /// Bytes from the start of a `verbs_context` to the `ibv_context` that ends it.
    pub context_offset: usize,
    /// The offset of a QP's private mask, which is inside `provider::Qp`.
    pub qp_mask_offset: usize,
    /// The addresses of our verbs, for `verbs_set_ops`. It leaves a refusal in place of each 0.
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
        $crate::verbs::kernel::outcome(($crate::verbs::kernel::library()?.functions.$function)(
            $($argument),* $($(, (&raw mut $buffer).cast(), size_of_val(&$buffer))*)?
        ))
    };
}
pub(super) use command;

pub(super) fn outcome(status: c_int) -> Result<()> {
    let reason = "the kernel or libibverbs refused";
    match status {
        0 => Ok(()),
        1.. => Err(Error { errno: status, reason }),
        _ => Err(Error::last(reason)),
    }
}
