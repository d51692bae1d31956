//! The doorbell page. It is write-combining and write-only, and all queues share its registers.

pub mod barrier;
mod doorbell;
mod window;

pub use doorbell::{Doorbell, Record, Register, Word};
pub use window::{Burst, DoorbellPage, ReservedWindow, Windows};
