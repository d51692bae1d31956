//! What needs unsafe code below the C boundary: the memory and the registers shared with the NIC,
//! and the locks and allocations of those who use them.

mod barrier;
pub mod count_file;
pub mod cpu;
pub mod cq_ring;
pub mod doorbell;
pub mod heap;
pub mod lock;
mod membarrier;
pub mod mutex;
pub mod pages;
pub mod ring;
pub mod shuffle;
pub mod srq_producers;
pub mod wait;
pub mod window;
