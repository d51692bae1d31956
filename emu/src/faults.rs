//! Decides when the injected faults strike.

pub use qedr_nic::Injector;
