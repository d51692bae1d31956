//! The layout of the files in `QEDR_RS_STATS_DIR`, which the provider writes and the command reads.
//!
//! A file is an array of [`Record`]s. The first is the [`header`], and each other starts with a
//! [`Tag`]. A queue's record keeps its counts when the queue is destroyed, and the device's next
//! queue adds to them. So a sum never falls, and the file is whole at every moment.
//! `docs/monitoring.md` has the same layout as a table.
#![no_std]

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::FromBytes;

pub const MAGIC: u64 = u64::from_le_bytes(*b"qedr-rs\0");
pub const VERSION: u64 = 1;
pub const RECORD_BYTES: usize = size_of::<Record>();
/// No file is longer. It is room for half a million queues.
pub const MAX_FILE_BYTES: usize = 64 << 20;

/// The words of the first record. Its [name](Record::name) is the program's.
pub mod header {
    /// Written last, so a header that has it is complete.
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const PID: usize = 2;
    /// When the file was made, in nanoseconds since 1970.
    pub const STARTED: usize = 3;
    /// How many bytes of the file hold records.
    pub const LENGTH: usize = 4;
    /// 1 if some queue is missing, because the disk or the memory was full.
    pub const INCOMPLETE: usize = 5;
    /// The [`path_hash`](super::path_hash) of `QEDR_RS_STATS`, until the process has written its
    /// line there. By this `run --stats` finds the processes of its run that were killed.
    pub const OWES_LINE_TO: usize = 6;
}

/// A name, padded with zeros.
pub type Name = [u8; 64];
const NAME_WORD: usize = 8;

/// Cuts a name that is too long.
pub fn name(bytes: &[u8]) -> Name {
    core::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

/// 64-bit FNV-1a.
pub fn path_hash(path: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    path.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Sixteen little-endian words, with one writer at a time. It is two cache lines, because CPUs
/// fetch lines in pairs.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Record([AtomicU64; 16]);

impl Record {
    /// `None` unless there are [`RECORD_BYTES`] of them.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok()
    }

    #[inline(always)]
    pub fn get(&self, word: usize) -> u64 {
        self.0.get(word).map_or(0, |word| u64::from_le(word.load(Relaxed)))
    }

    /// Whoever sees the value also sees what was written before it.
    pub fn set(&self, word: usize, value: u64) {
        if let Some(word) = self.0.get(word) {
            word.store(value.to_le(), Release);
        }
    }

    /// A plain load and a plain store.
    #[inline(always)]
    pub fn add(&self, word: usize, amount: u64) {
        if let Some(place) = self.0.get(word) {
            place.store(self.get(word).wrapping_add(amount).to_le(), Relaxed);
        }
    }

    /// Of the header, or of a device's record.
    pub fn name(&self) -> Name {
        core::array::from_fn(|at| (self.get(NAME_WORD + at / 8) >> (at % 8 * 8)) as u8)
    }

    pub fn set_name(&self, name: &Name) {
        for (word, bytes) in (NAME_WORD..).zip(name.as_chunks().0) {
            self.set(word, u64::from_le_bytes(*bytes));
        }
    }

    /// `None` if it is no tag of this version.
    pub fn tag(&self) -> Option<Tag> {
        let word = self.get(0);
        let kind = *[Kind::Unused, Kind::Device, Kind::Qp, Kind::Cq].get(word as u8 as usize)?;
        let tag = Tag { kind, is_live: word >> 8 & 1 == 1, device: (word >> 32) as u32 };
        (tag.word() == word).then_some(tag)
    }

    pub fn set_tag(&self, tag: Tag) {
        self.set(0, tag.word());
    }
}

/// The first word of each record but the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub kind: Kind,
    /// Whether it stands for a QP or a CQ that exists.
    pub is_live: bool,
    /// Devices are numbered from 0, in the order of their records.
    pub device: u32,
}

impl Tag {
    fn word(self) -> u64 {
        self.kind as u64 | u64::from(self.is_live) << 8 | u64::from(self.device) << 32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unused = 0,
    /// Has a [name](Record::name).
    Device = 1,
    /// Has the [`Count`]s.
    Qp = 2,
    /// Has the [`ERRORS`].
    Cq = 3,
}

/// The words of a QP's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Edpm = 1,
    Ldpm,
    SqDoorbells,
    SignalsAdded,
    // Why a send went by the plain doorbell.
    Busy,
    List,
    TooLong,
    Loopback,
    NoWindow,
    /// The kernel, the transport or a setting rules out that kind of DPM.
    Unsupported,
    /// Sends and writes that fit the inline limit, but were neither flagged inline nor made so.
    /// Whichever doorbell they took counts them too. Files of older releases have zero here.
    SmallNotInline,
}

/// The reasons for a plain doorbell, by the names that users see.
pub const PLAIN_REASONS: [(Count, &str); 6] = [
    (Count::Busy, "busy"),
    (Count::List, "list"),
    (Count::TooLong, "too_long"),
    (Count::Loopback, "loopback"),
    (Count::NoWindow, "no_window"),
    (Count::Unsupported, "unsupported"),
];

/// `IBV_WC_GENERAL_ERR` is 21, past the record's end, so it takes the word of a status that only
/// reliable datagrams have.
const GENERAL_ERROR_WORD: usize = 14;

/// The words of a CQ's record: completions with each `ibv_wc_status` that these NICs can give.
pub const ERRORS: [(usize, &str); 14] = [
    (1, "loc_len_err"),
    (2, "loc_qp_op_err"),
    (4, "loc_prot_err"),
    (5, "wr_flush_err"),
    (6, "mw_bind_err"),
    (7, "bad_resp_err"),
    (8, "loc_access_err"),
    (9, "rem_inv_req_err"),
    (10, "rem_access_err"),
    (11, "rem_op_err"),
    (12, "retry_exc_err"),
    (13, "rnr_retry_exc_err"),
    (GENERAL_ERROR_WORD, "general_err"),
    (15, "rem_inv_rd_req_err"),
];

/// The word that counts an `ibv_wc_status`. A success has none.
#[inline(always)]
pub fn error_word(status: u32) -> Option<usize> {
    match status {
        0 => None,
        1 | 2 | 4..=13 | 15 => Some(status as usize),
        _ => Some(GENERAL_ERROR_WORD),
    }
}
