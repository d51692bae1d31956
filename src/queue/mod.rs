//! What the queues do, in safe code.
//!
//! A program posts *requests* to a work queue: sends to an SQ, and receives to an RQ or an SRQ. Each
//! becomes a *WQE* in a ring that the NIC reads. When the NIC has finished requests, it writes a
//! *CQE* into the ring of a completion queue. A poll turns CQEs into the program's *completions*.
//!
//! Read these first, in this order:
//!
//! | Module | Job |
//! |---|---|
//! | [`request`] | What a send asks for |
//! | [`send`] | Posts one |
//! | `wqe`, `burst` | Its bytes in the ring, and in a burst |
//! | [`receive`] | Posts receives |
//! | `ledger` | Where a poster tells a poller what is outstanding |
//! | [`cq`] | Polls |
//! | [`pair`] | A QP's queues, as the QP changes state |
//!
//! The others each have one topic, which a first reader can skip. A post, a poll or an arming
//! allocates nothing, and makes no system call unless it must wait for a lock.

mod arming;
mod burst;
pub mod cq;
mod credits;
mod idle;
pub mod inline;
mod ledger;
pub mod list;
pub mod pair;
pub mod receive;
pub mod request;
pub mod send;
pub mod shared_receive;
mod teardown;
mod wqe;

/// The NIC counts requests in 16 bits, so half that range can be told apart.
pub const MAX_DEPTH: u16 = 32767;
