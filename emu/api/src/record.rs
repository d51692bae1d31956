//! The lines of `--record`.

use serde::{Deserialize, Serialize};

/// Something that passed between a provider and the NIC. Each queue's records are in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub pid: u32,
    /// N of `qedrN`.
    pub nic: u8,
    pub kind: RecordKind,
    /// The queue's icid, or an SRQ's id. QPs, CQs and SRQs are numbered separately.
    pub queue: u16,
    /// Where the bytes start in the ring or the doorbell page. DPM window N starts at N × 1024.
    pub offset: u32,
    /// As the device sees them. A WQE is contiguous here even if it wraps in its ring.
    #[serde(with = "hex")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    /// Follows the doorbell or burst that announced it.
    SqWqe,
    RqWqe,
    /// SRQs have no doorbell: this appears when the NIC next reads the producer pair.
    SrqWqe,
    /// A whole burst, header included.
    Edpm,
    Ldpm,
    SqDoorbell,
    RqDoorbell,
    /// iWARP's second RQ doorbell.
    RqDoorbell2,
    CqDoorbell,
    Cqe,
}
