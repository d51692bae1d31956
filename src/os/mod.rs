//! What any library inside someone else's process needs: locks, allocation that can fail, errors
//! and a log. Nothing here knows of RDMA.

pub mod cancellation;
pub mod cpu;
pub mod environment;
pub mod error;
pub mod heap;
pub mod lock;
pub mod log;
mod membarrier;
pub mod memlock;
pub mod per_process;
mod thread;
pub mod wait;
