//! What kind of NICs a guest has.

use qedr_emu_api::config::{Device, Faults, Quirks};

#[derive(Default)]
pub struct Settings {
    pub device: Device,
    pub quirks: Quirks,
    pub faults: Faults,
}
