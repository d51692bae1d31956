//! The data path. Nothing here allocates or makes a system call once a queue exists.
//!
//! A poster holds its queue's lock and a poller its CQ's. They meet only in a [`ledger`].

pub mod batch;
pub mod completion;
mod decode;
mod dpm;
mod inline;
mod ledger;
pub mod pair;
mod poll;
pub mod receive;
pub mod request;
pub mod send;
pub mod shared_receive;

/// The NIC counts requests in 16 bits, so half that range can be told apart.
pub const MAX_DEPTH: u16 = 32767;

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}
