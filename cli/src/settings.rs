//! The project's environment variables, and names that look like a slip for one.

use std::{env, fmt};

use strsim::damerau_levenshtein;

use crate::output;

pub const DOORBELLS: &str = "QEDR_RS_DOORBELLS";
pub const DPM: &str = "QEDR_RS_DPM";
pub const INLINE: &str = "QEDR_RS_INLINE";
pub const STATS: &str = "QEDR_RS_STATS";
pub const STATS_DIR: &str = "QEDR_RS_STATS_DIR";
/// Set in the guest of `--vm`, so that its NICs are not taken for a card.
pub const IN_GUEST: &str = "QEDR_RS_VM";

/// What the provider reads.
pub const SETTINGS: [&str; 5] = [DOORBELLS, DPM, INLINE, STATS, STATS_DIR];
/// Ours too, but nothing that a user would mean to set.
const INTERNAL: [&str; 3] = ["QEDR_RS_EMBED", "QEDR_RS_LIBRARIES", IN_GUEST];

const PREFIX: &str = "QEDR_RS_";
/// Enough for a name that lacks the `RS_`.
const MOST_EDITS: usize = 3;

pub const STOCK_DOORBELLS: Setting = Setting { name: DOORBELLS, value: "stock" };
pub const FAST_DOORBELLS: Setting = Setting { name: DOORBELLS, value: "fast" };
pub const DPM_OFF: Setting = Setting { name: DPM, value: "off" };

#[derive(Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    pub value: &'static str,
}

impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}={}", self.name, self.value)
    }
}

const OFF: [&str; 4] = ["off", "0", "no", "false"];
const ON: [&str; 4] = ["on", "1", "yes", "true"];

/// As the provider reads it.
fn value_of(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_lowercase()
}

pub fn is_dpm_off() -> bool {
    OFF.contains(&value_of(DPM).as_str())
}

/// Describes each switch whose value would make the provider refuse to open a device.
pub fn invalid() -> Vec<String> {
    let switches = [
        (DOORBELLS, vec!["stock", "default", "fast"]),
        (DPM, [OFF, ON].concat()),
        (INLINE, [OFF, ON].concat()),
    ];
    let describe = |(name, known): (_, Vec<_>)| {
        let value = value_of(name);
        (!value.is_empty() && !known.contains(&value.as_str()))
            .then(|| format!("{name} is {value:?}, which is not one of: {}", known.join(", ")))
    };
    switches.into_iter().filter_map(describe).collect()
}

/// A variable that nothing reads.
pub struct Mistyped {
    pub name: String,
    pub nearest: &'static str,
}

impl Mistyped {
    fn of(name: &str) -> Option<Self> {
        if SETTINGS.contains(&name) || INTERNAL.contains(&name) {
            return None;
        }
        let capitals = name.to_uppercase();
        let distances = SETTINGS.map(|setting| (damerau_levenshtein(&capitals, setting), setting));
        let (edits, closest) = distances.into_iter().min()?;
        // By edits alone, an abbreviation or a longer name would be nearest to a short setting.
        let is_akin =
            |setting: &&str| capitals.starts_with(setting) || setting.starts_with(&capitals);
        let akin = distances.into_iter().filter(|(_, setting)| is_akin(setting)).min();
        let nearest = akin.map_or(closest, |(_, setting)| setting);
        (capitals.starts_with(PREFIX) || edits <= MOST_EDITS)
            .then(|| Self { name: name.escape_debug().to_string(), nearest })
    }
}

impl fmt::Display for Mistyped {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} is not a setting, and is ignored; the nearest is {}",
            self.name, self.nearest
        )
    }
}

pub fn mistyped() -> Vec<Mistyped> {
    env::vars_os().filter_map(|(name, _)| Mistyped::of(&name.to_string_lossy())).collect()
}

/// The settings are safety switches, so one that has no effect must not pass in silence.
pub fn warn_of_mistyped() {
    for mistyped in mistyped() {
        output::complain(format_args!("qedr-rs: {mistyped}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_matched_to_the_setting_that_was_meant() {
        let slips = [
            ("QEDR_RS_DOORBELL", DOORBELLS),
            ("QEDR_RS_DOOR", DOORBELLS),
            ("QEDR_DOORBELLS", DOORBELLS),
            ("qedr_rs_doorbells", DOORBELLS),
            ("QEDR_RS_EDPM", DPM),
            ("QEDR_RS_DMP", DPM),
            ("QEDR_RS_DPM_DISABLE", DPM),
            ("QDER_RS_DPM", DPM),
            ("QEDR-RS-DPM", DPM),
            ("QEDR_RS_INLINE_SENDS", INLINE),
            ("QEDR_RS_STATS_FILE", STATS),
            ("QEDR_RS_STATISTICS", STATS),
            ("QEDR_RS_STATS_DIRECTORY", STATS_DIR),
        ];
        for (name, meant) in slips {
            assert_eq!(Mistyped::of(name).map(|slip| slip.nearest), Some(meant), "{name}");
        }
    }

    #[test]
    fn other_names_are_left_alone() {
        for name in [DPM, "QEDR_RS_EMBED", "QEDR_RS", "QEDR_EMU_DIR", "QEDR_DEBUG", "PATH", "Q"] {
            assert!(Mistyped::of(name).is_none(), "{name}");
        }
    }
}
