//! A model of a FastLinQ NIC and its firmware.
//!
//! It does no I/O of its own: memory, the wire and the clock come from a [`Host`]. Doorbell stores
//! go in through [`Nic::store`], packets through [`Nic::receive`], and time through [`Nic::tick`].
#![forbid(unsafe_code)]

mod cq;
pub mod doorbell;
mod dpm;
pub mod frame;
mod host;
mod nic;
pub mod packet;
mod qp;
mod queue;
mod recovery;
mod region;
mod requester;
mod responder;
mod signals;
mod srq;
pub mod trace;
mod wqe;

pub use dpm::LDPM_LIMIT;
pub use host::{Event, Host, Source, Unmapped};
pub use nic::{Nic, Recorded};
pub use qp::{Attributes, QpSpec, Receives, Sends, State};
pub use region::{Access, MAX_REGIONS, Region};
pub use srq::{SrqSpec, Xrc};
