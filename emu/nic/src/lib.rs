//! A model of a FastLinQ NIC and its firmware.
//!
//! It does no I/O but to write its [`log`]s: memory, interrupts, the wire and the clock come from a [`Host`]. Doorbell stores
//! go in through [`Nic::store`], packets through [`Nic::receive`], and time through [`Nic::tick`].
#![forbid(unsafe_code)]

mod cq;
pub mod doorbell;
mod dpm;
mod faults;
mod fork;
pub mod frame;
mod host;
mod icids;
pub mod iwarp;
pub mod log;
mod nic;
pub mod packet;
mod pair;
mod qp;
mod queue;
mod recovery;
mod region;
mod replay;
mod requester;
mod responder;
mod shared;
mod signals;
mod srq;
pub mod trace;
mod wqe;

pub use dpm::LDPM_LIMIT;
pub use faults::Injector;
pub use fork::IN_PARENT;
pub use host::{Event, Host, Interrupts, Memory, Source, Unmapped, Wire};
pub use icids::{QpId, QpTable};
pub use nic::{Nic, Recorded};
pub use qp::{Attributes, QpSpec, Receives, Sends, State};
pub use region::{Access, KEY_INDEX_SHIFT, MAX_REGIONS, Region};
pub use srq::{SrqSpec, Xrc};
