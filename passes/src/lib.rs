//! Where a card's pass of the self-test is recorded.
//!
//! A pass is a file in [`DIRECTORY`], named after the [`Card`]. Only the name counts, so the
//! provider never reads one. New firmware or another kind of card has another name, and so has no
//! pass until it is tested.

#![no_std]

use core::fmt;

/// Only root can write here.
pub const DIRECTORY: &str = "/etc/qedr-rs/passes";

/// A kind of card and its firmware, as `ibv_query_device` reports them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card<'a> {
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    /// The chip's revision.
    pub hw_ver: u32,
    /// Such as `8.59.1.0`.
    pub fw_ver: &'a str,
}

/// The name of the card's file.
impl fmt::Display for Card<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { vendor_id, vendor_part_id, hw_ver, fw_ver } = self;
        write!(out, "{vendor_id:04x}-{vendor_part_id:04x}-rev{hw_ver:x}-fw{fw_ver}")
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    /// Passes that are on disk must keep their meaning.
    #[test]
    fn a_pass_is_named_after_the_card_and_its_firmware() {
        let card = super::Card {
            vendor_id: 0x1077,
            vendor_part_id: 0x8070,
            hw_ver: 2,
            fw_ver: "8.59.1.0",
        };
        assert_eq!(std::format!("{card}"), "1077-8070-rev2-fw8.59.1.0");
    }
}
