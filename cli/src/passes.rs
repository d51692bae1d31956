//! The passes of the self-test that are recorded on this machine. A card gets the provider's
//! shortcuts only if it has one, or if the user asks for them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::Result;
use qedr_client::sys::ibv_device_attr;
use qedr_emu_api::config::Quirks;
use qedr_passes::{Card, DIRECTORY};
use serde::{Deserialize, Serialize};

use crate::driver_files::cannot_change;
use crate::settings::{DOORBELLS, FAST_DOORBELLS, STOCK_DOORBELLS, Setting};

/// Whether our provider takes the shortcuts on a device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shortcuts {
    pub on: bool,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    #[strum(to_string = "this kind of card has passed the self-test with this firmware")]
    Passed,
    #[strum(to_string = "no pass of the self-test is recorded for this card and firmware")]
    NoPass,
    #[strum(to_string = "the self-test cannot run on iWARP")]
    Iwarp,
    #[strum(to_string = "QEDR_RS_DOORBELLS is fast")]
    SetToFast,
    #[strum(to_string = "QEDR_RS_DOORBELLS is stock")]
    SetToStock,
}

impl Shortcuts {
    /// Decides as the provider would in this process. `card` comes from [`card_name`].
    pub fn of(card: &str, is_iwarp: bool) -> Self {
        let reason = match doorbells_setting().as_str() {
            value if value == FAST_DOORBELLS.value => Reason::SetToFast,
            value if value == STOCK_DOORBELLS.value => Reason::SetToStock,
            _ if is_iwarp => Reason::Iwarp,
            _ if is_recorded(card) => Reason::Passed,
            _ => Reason::NoPass,
        };
        Self { on: matches!(reason, Reason::Passed | Reason::SetToFast), reason }
    }
}

/// The name under which a pass is recorded for this kind of card and its firmware.
pub fn card_name(device: &ibv_device_attr) -> String {
    let ibv_device_attr { vendor_id, vendor_part_id, hw_ver, fw_ver, .. } = *device;
    let letters = fw_ver.into_iter().map(|letter| char::from(letter.to_ne_bytes()[0]));
    let fw_ver = &String::from_iter(letters.take_while(|&letter| letter != '\0'));
    Card { vendor_id, vendor_part_id, hw_ver, fw_ver }.to_string()
}

pub fn path(card: &str) -> PathBuf {
    Path::new(DIRECTORY).join(card)
}

pub fn is_recorded(card: &str) -> bool {
    path(card).exists()
}

/// The directories that exist only to hold passes, the outer one first.
fn directories() -> [&'static Path; 2] {
    let inner = Path::new(DIRECTORY);
    [inner.parent().expect("it is in a directory of our own"), inner]
}

/// Every user's programs must find the pass, so the modes do not depend on the umask.
pub fn record(card: &str) -> Result<()> {
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    for directory in directories() {
        let made = fs::create_dir_all(directory).and_then(|()| set_mode(directory, 0o755));
        made.map_err(cannot_change(directory))?;
    }
    let file = path(card);
    fs::write(&file, "").and_then(|()| set_mode(&file, 0o644)).map_err(cannot_change(&file))
}

pub fn revoke(card: &str) -> Result<()> {
    remove(&path(card), |file| fs::remove_file(file)).map(drop)
}

/// Returns whether there were any.
pub fn remove_all() -> Result<bool> {
    remove(DIRECTORY.as_ref(), |directory| fs::remove_dir_all(directory))
}

/// Returns whether `path` existed. Our directories go with it, if they are empty then.
fn remove(path: &Path, delete: impl Fn(&Path) -> io::Result<()>) -> Result<bool> {
    let exists = path.exists();
    if exists {
        delete(path).map_err(cannot_change(path))?;
        directories().into_iter().rev().for_each(|directory| _ = fs::remove_dir(directory));
    }
    Ok(exists)
}

/// As the provider reads it. Empty if it is not set.
fn doorbells_setting() -> String {
    env::var_os(DOORBELLS).unwrap_or_default().to_string_lossy().trim().to_lowercase()
}

/// What a command on the NIC model is given. The model without a quirk is known to pass.
pub fn setting_for_model(quirks: &Quirks) -> Option<Setting> {
    (doorbells_setting().is_empty() && quirks.quirk.is_empty()).then_some(FAST_DOORBELLS)
}

/// What the self-test's checks are given. They are there to try the shortcuts on a card that has
/// no pass yet, so only a user who asks for stock's doorbells gets those.
pub fn setting_for_selftest() -> Option<Setting> {
    matches!(doorbells_setting().as_str(), "" | "default").then_some(FAST_DOORBELLS)
}
