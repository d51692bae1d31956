//! The FastLinQ RDMA hardware/software interface, generated from `layouts.hsi`.
//!
//! Byte order lives in each field's type, so a value has to be converted to be stored:
//!
//! ```
//! let mut sge = qedr_hsi::RdmaSqSge::default();
//! sge.length = qedr_hsi::Le32::new(64);
//! ```
//!
//! A host integer does not fit,
//!
//! ```compile_fail,E0308
//! let mut sge = qedr_hsi::RdmaSqSge::default();
//! sge.length = 64_u32;
//! ```
//!
//! and neither does a value of the other order:
//!
//! ```compile_fail,E0308
//! let mut sge = qedr_hsi::RdmaSqSge::default();
//! sge.length = qedr_hsi::Be32::new(64);
//! ```
#![no_std]
#![forbid(unsafe_code)]

mod generated;
mod layout;

pub use generated::*;
pub use layout::{Described, Field, Layout, Shown};
pub use zerocopy::big_endian::{U32 as Be32, U64 as Be64};
pub use zerocopy::little_endian::{U16 as Le16, U32 as Le32, U64 as Le64};

/// Bytes in an element of an SQ, RQ or SRQ ring.
pub const ELEMENT_BYTES: usize = 16;
/// Bytes in a CQE.
pub const CQE_BYTES: usize = 32;
/// The firmware's page size, whatever the host's.
pub const RING_PAGE_BYTES: usize = 4096;
/// SGEs in a send or a receive.
pub const MAX_SGES: usize = 4;
/// Inline bytes in a send on RoCE.
pub const MAX_INLINE_ROCE: usize = 256;
/// Inline bytes in a send on iWARP.
pub const MAX_INLINE_IWARP: usize = 128;
/// Elements in the largest send WQE.
pub const MAX_SQ_WQE_ELEMENTS: usize = 2 + MAX_INLINE_ROCE / ELEMENT_BYTES;
/// Bytes of data in one request.
pub const MAX_MESSAGE_BYTES: u32 = 0x7fff_ffff;
/// Distance between the starts of two DPM windows.
pub const DPM_WINDOW_STRIDE: usize = 1024;
/// 8-byte words in a DPM window.
pub const DPM_WINDOW_WORDS: usize = 40;
/// The value of iWARP's second RQ doorbell.
pub const IWARP_POST_RQ_COMMAND: u16 = 2;
