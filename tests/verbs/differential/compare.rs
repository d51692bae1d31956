//! What the NIC saw in one run, and how closely two runs must agree.

use std::collections::{BTreeMap, BTreeSet};

use qedr_emu_api::{Record, RecordKind};
use qedr_hsi::{DPM_WINDOW_STRIDE, RdmaCqeCommon, RdmaSqCommonWqe};
use qedr_tests::Outcome;
use zerocopy::FromBytes;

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

    /// Takes out the signals that stock's WQEs lack, and returns the counts that their CQEs have.
    fn remove_added_signals(&mut self, stock: &Self) -> Vec<u16> {
        let mut counts = Vec::new();
        let is_sq = |key: &Key| key.0 == Lane::Ring(RecordKind::SqWqe);
        for (key, ours) in self.lanes.iter_mut().filter(|(key, _)| is_sq(key)) {
            for (index, (ours, theirs)) in ours.iter_mut().zip(stock.lane(key)).enumerate() {
                let ours = RdmaSqCommonWqe::mut_from_prefix(&mut ours.bytes).unwrap().0;
                let theirs = RdmaSqCommonWqe::read_from_prefix(&theirs.bytes).unwrap().0;
                if ours.flags.comp_flg() && !theirs.flags.comp_flg() {
                    ours.flags = ours.flags.with_comp_flg(false);
                    counts.push((index + 1) as u16);
                }
            }
        }
        counts
    }

    /// The rings are stock's but for added signals and their CQEs. The doorbells are stock's, with
    /// the planned ones left out and bursts in place of some. Returns how many signals were added.
    pub fn assert_only_planned_differences(&mut self, stock: &Self) -> usize {
        let added = self.remove_added_signals(stock);
        self.assert_same_lanes(
            stock,
            |lane| matches!(lane, Lane::Ring(kind) if kind != RecordKind::Cqe),
        );
        let count = |seen: &Self, kind| seen.of_kind(kind).count();
        assert_eq!(count(self, RecordKind::Cqe), count(stock, RecordKind::Cqe) + added.len());
        for (key, ours) in &self.lanes {
            let theirs = stock.lane(key);
            match key.0 {
                Lane::Ring(RecordKind::Cqe) => assert_among(theirs, ours, is_same_in_any_slot),
                Lane::SqDoorbells => assert_among(ours, theirs, |ours, theirs| {
                    let is_gain = theirs.kind == RecordKind::SqDoorbell && ours.kind != theirs.kind;
                    producer(ours) == producer(theirs)
                        && (is_gain
                            || added.contains(&producer(ours))
                            || is_same_in_any_window(ours, theirs))
                }),
                Lane::RqDoorbells => assert_among(ours, theirs, is_same_in_any_window),
                Lane::Ring(_) | Lane::CqDoorbells => {}
            }
        }

        for (key, theirs) in stock.lanes.iter().filter(|(key, _)| key.0 == Lane::SqDoorbells) {
            let bursts = |lane: &[Record]| {
                Vec::from_iter(lane.iter().filter(|it| it.kind != RecordKind::SqDoorbell).cloned())
            };
            assert_eq!(self.lane(key).len(), theirs.len());
            assert_among(&bursts(theirs), &bursts(self.lane(key)), |theirs, ours| {
                (theirs.kind, producer(theirs)) == (ours.kind, producer(ours))
            });
        }
        // Only the last doorbell of a call announces all of it, so these are the ones we kept.
        let receives = count(stock, RecordKind::RqWqe);
        if receives > 0 {
            let at_rtr = count(stock, RecordKind::RqDoorbell) - receives;
            assert_eq!(count(self, RecordKind::RqDoorbell), self.summary.receive_calls + at_rtr);
        }
        if count(stock, RecordKind::RqDoorbell2) > 0 {
            assert_eq!(count(self, RecordKind::RqDoorbell2), self.summary.receive_calls);
        }

        let doorbells = |seen: &Self| -> usize {
            let lanes = seen.lanes.iter().filter(|(key, _)| !matches!(key.0, Lane::Ring(_)));
            lanes.map(|(_, lane)| lane.len()).sum()
        };
        assert!(doorbells(self) < doorbells(stock));
        added.len()
    }

    pub fn armed_doorbells(&self) -> usize {
        self.of_kind(RecordKind::CqDoorbell).filter(|doorbell| doorbell.bytes[2] != 0).count()
    }
}

/// Asserts that `all` has each of `some`, in order.
fn assert_among(some: &[Record], all: &[Record], is_same: impl Fn(&Record, &Record) -> bool) {
    let mut all = all.iter();
    for record in some {
        assert!(all.any(|other| is_same(record, other)), "{record:?}");
    }
}

/// A burst starts as a plain doorbell does.
fn producer(doorbell: &Record) -> u16 {
    u16::from_le_bytes([doorbell.bytes[2], doorbell.bytes[3]])
}

fn is_same_in_any_slot(one: &Record, other: &Record) -> bool {
    let [one, other] = [one, other].map(|record| {
        let mut bytes = record.bytes.clone();
        let cqe = RdmaCqeCommon::mut_from_bytes(&mut bytes).unwrap();
        cqe.flags = cqe.flags.with_toggle_bit(false);
        bytes
    });
    one == other
}

fn is_same_in_any_window(ours: &Record, stock: &Record) -> bool {
    let is_burst = matches!(ours.kind, RecordKind::Edpm | RecordKind::Ldpm);
    let offset = if is_burst { ours.offset % DPM_WINDOW_STRIDE as u32 } else { ours.offset };
    (ours.kind, offset, &ours.bytes) == (stock.kind, stock.offset, &stock.bytes)
}
