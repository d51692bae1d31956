//! The verbs that go through the kernel, one module for each kind of object.

/// Calls an `ibv_cmd_*` function. What follows the semicolon is passed as a pointer and a size.
macro_rules! command {
    ($function:ident($($argument:expr),* $(; $($buffer:ident),*)?)) => {
        $crate::ffi::control::outcome(($crate::ffi::loader::library()?.$function)(
            $($argument),* $($(, (&raw mut $buffer).cast(), size_of_val(&$buffer))*)?
        ))
    };
}

pub mod context;
pub mod cq;
pub mod domain;
pub mod qp;
pub mod qp_create;
pub mod region;
pub mod srq;

use std::ffi::c_int;

use crate::error::{Error, Result};

fn outcome(status: c_int) -> Result<()> {
    let reason = "the kernel or libibverbs refused";
    match status {
        0 => Ok(()),
        1.. => Err(Error { errno: status, reason }),
        _ => Err(Error::last(reason)),
    }
}

fn only_known<Mask: Into<u64>>(mask: Mask, known: u32, reason: &'static str) -> Result<()> {
    Error::unsupported(reason).unless(mask.into() & !u64::from(known) == 0)
}

const UNKNOWN_MASK: &str = "unsupported comp_mask bits";
const NULL_ARGUMENT: Error = Error::invalid("a required argument is NULL");
