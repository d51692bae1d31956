//! The doorbell page. It is write-combining and write-only, and all queues share its registers.

pub mod barrier;
mod burst;
mod doorbell;
mod window;

pub use burst::{Burst, TRANSFER_BYTES};
pub use doorbell::{Doorbell, Record, Register, Word};
pub use window::{DoorbellPage, ReservedWindow, Windows};
