//! The passes of the self-test that are recorded on this machine. A card gets the provider's
//! shortcuts only if it has one, or if the user asks for them.

use std::env;

use qedr_emu_api::config::Quirks;

use crate::settings::{DOORBELLS, FAST_DOORBELLS, Setting};

/// What a command on the NIC model is given. The model without a quirk is known to pass.
pub fn setting_for_model(quirks: &Quirks) -> Option<Setting> {
    let has_chosen =
        env::var_os(DOORBELLS).is_some_and(|value| !value.display().to_string().trim().is_empty());
    (!has_chosen && quirks.quirk.is_empty()).then_some(FAST_DOORBELLS)
}
