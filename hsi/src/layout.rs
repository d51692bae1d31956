//! The description at run time, for tools that show wire bytes to people.

use core::fmt;

use zerocopy::{Immutable, IntoBytes};

/// A wire struct's fields, with bit fields flattened and padding left out.
#[derive(Debug)]
pub struct Layout {
    /// The firmware's names for this layout, the usual one first.
    pub names: &'static [&'static str],
    pub size: usize,
    pub fields: &'static [Field],
}

/// An integer within a wire struct.
#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    /// The bytes that hold it.
    pub offset: usize,
    pub size: usize,
    pub big_endian: bool,
    /// Its bits within those bytes.
    pub shift: u32,
    pub width: u32,
    /// The names of its values, if it is an enum.
    pub codes: &'static [(u8, &'static str)],
}

/// A wire struct that has a [`Layout`].
pub trait Described: IntoBytes + Immutable {
    const DESCRIPTION: &'static Layout;

    /// Displays as `name=value` for each field.
    fn shown(&self) -> Shown<'_> {
        Shown { layout: Self::DESCRIPTION, bytes: self.as_bytes() }
    }
}

impl Layout {
    /// Finds a layout by any of its firmware names.
    pub fn named(name: &str) -> Option<&'static Layout> {
        crate::LAYOUTS.iter().copied().find(|layout| layout.names.contains(&name))
    }
}

impl Field {
    /// Reads this field from the bytes of its struct, if they are all there.
    pub fn read(&self, bytes: &[u8]) -> Option<u64> {
        let bytes = bytes.get(self.offset..self.offset + self.size)?.iter();
        let append = |word: u64, byte: &u8| word << 8 | u64::from(*byte);
        let word = if self.big_endian { bytes.fold(0, append) } else { bytes.rfold(0, append) };
        Some(word >> self.shift & u64::MAX >> (64 - self.width))
    }
}

/// See [`Described::shown`].
pub struct Shown<'a> {
    layout: &'static Layout,
    bytes: &'a [u8],
}

impl fmt::Display for Shown<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for field in self.layout.fields {
            let value = field.read(self.bytes).ok_or(fmt::Error)?;
            write!(out, "{separator}{}=", field.name)?;
            let is_opaque = field.width == 64 || field.name.contains("key");
            match field.codes.iter().find(|(code, _)| u64::from(*code) == value) {
                Some((_, name)) => out.write_str(name)?,
                None if is_opaque => write!(out, "{value:#x}")?,
                None => write!(out, "{value}")?,
            }
            separator = " ";
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::string::ToString;

    use zerocopy::IntoBytes;

    use crate::*;

    fn header() -> DbRoceDpmData {
        let params = DbRoceDpmParams::default()
            .with_size(11)
            .with_dpm_type(DbDpmType::ROCE)
            .with_opcode(RoceOpcode::RDMA_WRITE_ONLY)
            .with_wqe_size(80)
            .with_ack_request(true)
            .with_completion_flg(true);
        DbRoceDpmData { icid: Le16::new(0x0103), prod_val: Le16::new(7), params }
    }

    #[test]
    fn bytes_do_not_depend_on_the_host() {
        assert_eq!(header().as_bytes(), [3, 1, 7, 0, 0x4b, 0x0a, 80, 0x50]);
        let imm = EdpmImmHeader { imm_data_or_inv_r_key: Be32::new(0x0102_0304) };
        assert_eq!(imm.as_bytes(), [1, 2, 3, 4]);
        assert_eq!(imm.shown().to_string(), "imm_data_or_inv_r_key=0x1020304");
    }

    #[test]
    fn a_setter_changes_only_its_own_bits() {
        let params = header().params.with_size(0xff).with_size(2);
        assert_eq!((params.size(), params.dpm_type(), params.wqe_size()), (2, DbDpmType::ROCE, 80));
    }

    #[test]
    fn fields_are_shown_by_name() {
        assert_eq!(
            header().shown().to_string(),
            "icid=259 prod_val=7 size=11 dpm_type=roce opcode=rdma_write_only wqe_size=80 \
             ack_request=1 s_flg=0 completion_flg=1"
        );
    }

    #[test]
    fn enums_hold_unknown_codes() {
        assert_eq!(RdmaSqReqType(5).name(), Some("rdma_rd"));
        assert_eq!(RdmaSqReqType(200).name(), None);
    }

    #[test]
    fn layouts_are_found_by_any_firmware_name() {
        assert_eq!(Layout::named("rdma_sq_atomic_wqe_1st").unwrap().names[0], "rdma_sq_common_wqe");
        assert!(Layout::named("rdma_sq_fmr_wqe").is_none());
    }
}
