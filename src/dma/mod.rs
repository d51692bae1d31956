//! Memory that the NIC reads or writes, and the lookup of what it names there.

mod cq_ring;
mod cycle;
mod handles;
mod pages;
mod ring;
pub mod shuffle;
mod srq_producers;

pub use cq_ring::{CqCursor, CqRing, Cqe};
pub use cycle::{Cycle, CycleView};
pub use handles::{Handles, Lookup, Table};
pub use pages::{Pages, page_size};
pub use ring::{Element, Ring, RingWriter, words};
pub use srq_producers::SrqProducers;
