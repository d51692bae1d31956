//! What a queue does: check, encode, choose a doorbell, decode, complete. Posting and polling
//! neither allocate nor make a system call.
//!
//! A poster holds its queue's lock and a poller its CQ's. They meet in a `ledger`.

pub mod batch;
pub mod cq;
pub mod inline;
mod ledger;
pub mod pair;
pub mod receive;
pub mod request;
pub mod send;
pub mod shared_receive;
mod wqe;

/// The NIC counts requests in 16 bits, so half that range can be told apart.
pub const MAX_DEPTH: u16 = 32767;
