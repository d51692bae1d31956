//! What the emulator counts, and the file that `--stats` writes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, IntoEnumIterator};

/// The contents of `--stats`, summed over every process of the run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// The library that served the device, links resolved; `None` if no device was opened.
    pub provider: Option<String>,
    #[serde(flatten)]
    pub counters: Counters,
}

/// Doorbells and bursts count when they are stored, even if a fault then drops them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub edpm: u64,
    pub ldpm: u64,
    pub sq_doorbells: u64,
    /// Without iWARP's second doorbell.
    pub rq_doorbells: u64,
    pub cq_doorbells: u64,
    /// Every store instruction that hit the doorbell page.
    pub doorbell_stores: u64,
    /// Send WQEs that the NIC was told of, by any path.
    pub send_wqes: u64,
    pub cqes: u64,
    pub packets_sent: u64,
    pub packets_received: u64,
    pub packets_resent: u64,
    /// Only those that happened.
    pub violations: BTreeMap<Violation, u64>,
    /// Only those that happened.
    pub faults: BTreeMap<Fault, u64>,
}

/// The plain fields of [`Counters`].
#[derive(Clone, Copy, Debug, EnumCount)]
pub enum Count {
    Edpm,
    Ldpm,
    SqDoorbells,
    RqDoorbells,
    CqDoorbells,
    DoorbellStores,
    SendWqes,
    Cqes,
    PacketsSent,
    PacketsReceived,
    PacketsResent,
}

/// Something a provider did that hardware would drop, abort or misread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(Serialize, Deserialize, Display, EnumCount, EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Violation {
    /// An access to the doorbell page that is not a plain store.
    DoorbellNotAStore,
    /// A misaligned store, or one of the wrong width.
    TornDoorbell,
    /// A store to an offset that is no register.
    UnknownRegister,
    /// A doorbell for an icid that is not such a queue of this context.
    UnknownQueue,
    /// A bad command in a CQ doorbell, or a bad value in iWARP's second RQ doorbell.
    MalformedDoorbell,
    /// A producer count below the one stored before, from a doorbell or a blank recovery record.
    ProducerWentBack,
    /// More unfinished WQEs than the ring holds.
    RingOverrun,
    MalformedSendWqe,
    WrongPrevWqeSize,
    MalformedRecvWqe,
    /// An SRQ's element count that does not cover its WQEs.
    SrqProducersDisagree,
    /// A burst in a window that the kernel did not grant.
    DpmBadWindow,
    /// A burst header with an impossible size, type, opcode or flag.
    DpmBadHeader,
    /// A burst word with no open burst, or at the wrong offset.
    DpmStrayWord,
    /// A new header in the window, or a doorbell for the queue, in the middle of a burst.
    DpmInterrupted,
    /// A kind of burst that the kernel did not offer, or LDPM for too much data.
    DpmNotOffered,
    /// A burst while earlier requests were unfinished.
    DpmOnBusyQueue,
    /// A burst that differs from the WQE in the ring.
    DpmMismatch,
    EdpmWrongAckRequest,
    EdpmInLoopback,
    EdpmOnXrc,
    /// A recovery record that would replay an older value than was rung.
    StaleRecoveryRecord,
    CqOverrun,
    /// A CQ consumer count past the producer, or below the one stored before.
    CqBadConsumer,
    /// A ring that is not whole pages, or a CQ ring with fewer slots than the kernel granted.
    BadRing,
    /// An ioctl that does not carry qedr's driver id.
    WrongDriverId,
}

/// A fault that the emulator injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(Serialize, Deserialize, EnumCount, EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// A doorbell or a whole burst.
    DroppedDoorbell,
    /// The kernel rang every recovery record.
    DoorbellReplay,
    AbortedDpm,
    /// A burst arrived after DPM was switched off.
    DpmOff,
    LostPacket,
    ReorderedPacket,
    DeadNic,
    FailedCommand,
    FailedMmap,
}

/// Slots in a tally: the array of counts that each process keeps in a file.
pub const TALLY_SLOTS: usize = Count::COUNT + Violation::COUNT + Fault::COUNT;

/// Something with a slot in a tally.
pub trait Tallied {
    fn slot(self) -> usize;
}

impl Tallied for Count {
    fn slot(self) -> usize {
        self as usize
    }
}

impl Tallied for Violation {
    fn slot(self) -> usize {
        Count::COUNT + self as usize
    }
}

impl Tallied for Fault {
    fn slot(self) -> usize {
        Count::COUNT + Violation::COUNT + self as usize
    }
}

impl Counters {
    pub fn from_tally(tally: &[u64; TALLY_SLOTS]) -> Self {
        fn nonzero<T: Tallied + IntoEnumIterator + Ord + Copy>(tally: &[u64]) -> BTreeMap<T, u64> {
            T::iter().map(|kind| (kind, tally[kind.slot()])).filter(|(_, n)| *n != 0).collect()
        }
        let count = |count: Count| tally[count.slot()];
        Self {
            edpm: count(Count::Edpm),
            ldpm: count(Count::Ldpm),
            sq_doorbells: count(Count::SqDoorbells),
            rq_doorbells: count(Count::RqDoorbells),
            cq_doorbells: count(Count::CqDoorbells),
            doorbell_stores: count(Count::DoorbellStores),
            send_wqes: count(Count::SendWqes),
            cqes: count(Count::Cqes),
            packets_sent: count(Count::PacketsSent),
            packets_received: count(Count::PacketsReceived),
            packets_resent: count(Count::PacketsResent),
            violations: nonzero(tally),
            faults: nonzero(tally),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stats_keep_their_json_keys() {
        let mut tally = [0; TALLY_SLOTS];
        tally[Count::Edpm.slot()] = 3;
        tally[Violation::CqOverrun.slot()] = 2;
        tally[Fault::FailedMmap.slot()] = 1;
        let stats = Stats { provider: Some("lib".into()), counters: Counters::from_tally(&tally) };
        let json = serde_json::to_value(&stats).unwrap();
        assert_eq!(json["provider"], "lib");
        assert_eq!([&json["edpm"], &json["ldpm"], &json["sq_doorbells"]], [3, 0, 0]);
        assert_eq!(json["violations"], serde_json::json!({ "cq_overrun": 2 }));
        assert_eq!(json["faults"], serde_json::json!({ "failed_mmap": 1 }));
        assert_eq!(serde_json::from_value::<Stats>(json).unwrap(), stats);
    }
}
