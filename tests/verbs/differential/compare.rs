//! What the NIC saw in one run, and how closely two runs must agree.

use std::collections::{BTreeMap, BTreeSet};

use qedr_emu_api::{Record, RecordKind};
use qedr_hsi::DPM_WINDOW_STRIDE;
use qedr_tests::Outcome;

use super::stale::{self, Stale};
use super::stream::Summary;

/// The records of a queue that have a fixed order among themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    /// WQEs or CQEs of this kind.
    Ring(RecordKind),
    /// Bursts and plain doorbells.
    SqDoorbells,
    /// With iWARP's second ones.
    RqDoorbells,
    CqDoorbells,
}

impl Lane {
    fn of(kind: RecordKind) -> Self {
        match kind {
            RecordKind::Edpm | RecordKind::Ldpm | RecordKind::SqDoorbell => Self::SqDoorbells,
            RecordKind::RqDoorbell | RecordKind::RqDoorbell2 => Self::RqDoorbells,
            RecordKind::CqDoorbell => Self::CqDoorbells,
            ring => Self::Ring(ring),
        }
    }
}

/// A lane, a NIC and a queue.
type Key = (Lane, u8, u16);

pub struct Seen {
    lanes: BTreeMap<Key, Vec<Record>>,
    doorbell_stores: u64,
    pub summary: Summary,
    /// What [`Seen::replace_stale_bytes`] had to change.
    pub stale: BTreeSet<Stale>,
}

impl Seen {
    #[track_caller]
    pub fn new(outcome: Outcome<Summary>) -> Self {
        let Outcome { records, stats, returned, .. } = outcome.passed();
        let mut lanes = BTreeMap::<_, Vec<_>>::new();
        for mut record in records {
            record.pid = 0;
            if record.kind == RecordKind::Cqe {
                // The QP handle is each provider's private value.
                record.bytes[8..16].fill(0);
            }
            lanes
                .entry((Lane::of(record.kind), record.nic, record.queue))
                .or_default()
                .push(record);
        }
        let (summary, doorbell_stores) = (returned.unwrap(), stats.counters.doorbell_stores);
        Self { lanes, doorbell_stores, summary, stale: BTreeSet::new() }
    }

    pub fn of_kind(&self, kind: RecordKind) -> impl Iterator<Item = &Record> {
        self.lanes.values().flatten().filter(move |record| record.kind == kind)
    }

    /// Puts what we must write wherever stock writes nothing. Our own bytes are never excused.
    pub fn replace_stale_bytes(&mut self) {
        let is_xrc = self.summary.is_xrc;
        let report = &mut |field| _ = self.stale.insert(field);
        for Record { kind, bytes, .. } in self.lanes.values_mut().flatten() {
            match kind {
                RecordKind::SqWqe => stale::replace_in_send(bytes, is_xrc, report),
                RecordKind::Ldpm => stale::replace_in_ldpm(bytes, is_xrc, report),
                RecordKind::SrqWqe => stale::replace_in_shared_receive(bytes, report),
                _ => {}
            }
        }
    }

    fn lane(&self, key: &Key) -> &[Record] {
        self.lanes.get(key).map_or(&[], Vec::as_slice)
    }

    fn assert_same_lanes(&self, other: &Self, is_compared: impl Fn(Lane) -> bool) {
        let keys: BTreeSet<_> = self.lanes.keys().chain(other.lanes.keys()).collect();
        for key in keys.into_iter().filter(|key| is_compared(key.0)) {
            let (ours, theirs) = (self.lane(key), other.lane(key));
            for index in 0..ours.len().max(theirs.len()) {
                assert_eq!(ours.get(index), theirs.get(index), "record {index} of {key:?}");
            }
        }
        assert_eq!(self.summary, other.summary);
    }

    pub fn assert_identical(&self, stock: &Self) {
        self.assert_same_lanes(stock, |_| true);
        assert_eq!(self.doorbell_stores, stock.doorbell_stores);
    }

    /// The two polling interfaces may ring a CQ at different times; all else is identical.
    pub fn assert_same_requests(&self, other: &Self) {
        self.assert_same_lanes(other, |lane| lane != Lane::CqDoorbells);
    }

    /// The rings are identical, and our doorbells are stock's with the planned ones left out.
    pub fn assert_only_planned_differences(&self, stock: &Self) {
        self.assert_same_lanes(stock, |lane| matches!(lane, Lane::Ring(_)));
        for (key, ours) in &self.lanes {
            let mut theirs = stock.lane(key).iter();
            for record in ours {
                assert!(theirs.any(|theirs| is_same_in_any_window(record, theirs)), "{record:?}");
            }
        }

        // Only the last doorbell of a call announces all of it, so these are the ones we kept.
        let sends = self.lanes.iter().filter(|(key, _)| key.0 == Lane::SqDoorbells);
        assert_eq!(sends.map(|(_, lane)| lane.len()).sum::<usize>(), self.summary.send_calls);
        let count = |seen: &Self, kind| seen.of_kind(kind).count();
        let receives = count(stock, RecordKind::RqWqe);
        if receives > 0 {
            let at_rtr = count(stock, RecordKind::RqDoorbell) - receives;
            assert_eq!(count(self, RecordKind::RqDoorbell), self.summary.receive_calls + at_rtr);
        }
        if count(stock, RecordKind::RqDoorbell2) > 0 {
            assert_eq!(count(self, RecordKind::RqDoorbell2), self.summary.receive_calls);
        }

        let is_armed = |doorbell: &&Record| doorbell.bytes[2] != 0;
        let armed = |seen: &Self| seen.of_kind(RecordKind::CqDoorbell).filter(is_armed).count();
        assert_eq!(armed(self), armed(stock), "an armed CQ's doorbell is never deferred");
        assert!(self.doorbell_stores < stock.doorbell_stores);
    }
}

fn is_same_in_any_window(ours: &Record, stock: &Record) -> bool {
    let is_burst = matches!(ours.kind, RecordKind::Edpm | RecordKind::Ldpm);
    let offset = if is_burst { ours.offset % DPM_WINDOW_STRIDE as u32 } else { ours.offset };
    (ours.kind, offset, &ours.bytes) == (stock.kind, stock.offset, &stock.bytes)
}
