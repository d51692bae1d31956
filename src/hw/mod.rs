//! The memory and the registers that we share with the NIC, and the barriers between them.

mod barrier;
pub mod cq_ring;
pub mod doorbell;
pub mod pages;
pub mod reverse;
pub mod srq_producers;
pub mod window;
pub mod work_ring;
