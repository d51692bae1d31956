//! Completion queues: writing entries, the consumer count, and arming.

use qedr_emu_api::config::{Quirk, Quirks};
use qedr_emu_api::{Count, RecordKind, RingInfo, Violation};
use qedr_hsi::{CQE_BYTES, DbAggCmdSel, RdmaCqAggFlags, RdmaCqeCommon, RdmaPwmVal32Data};
use zerocopy::transmute;

use crate::host::{Event, Host, Source};
use crate::recovery::RecoveryRecord;

/// A NIC cannot tell a provider's extra slots from the program's, so one that gives no credit for
/// them has to withhold a fixed number, and leave a few even of the smallest ring.
const WITHHELD_WHEN_EAGER: u32 = 192;
const LEFT_WHEN_EAGER: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

pub struct Cq {
    pub icid: u16,
    pub page: usize,
    pub ring: RingInfo,
    pub slots: u32,
    pub record: RecoveryRecord,
    /// No source says whether an entry that has raised an event raises another when the CQ is armed
    /// again. The CQ's context holds only counts to compare, which suggests that it does.
    arms_by_level: bool,
    /// How many entries may be unconsumed.
    capacity: u32,
    produced: u64,
    consumed: u64,
    /// What `produced` was after the last solicited entry or error.
    produced_when_solicited: u64,
    /// What `produced` was at the last event, or 0 if the CQ arms by level.
    announced: u64,
    armed: Armed,
    needs_exact_count: bool,
    overrun: bool,
}

impl Cq {
    pub fn new(icid: u16, page: usize, ring: RingInfo, slots: u32, quirks: &Quirks) -> Self {
        let withheld = match quirks.has(Quirk::EagerCqOverflow) {
            true => WITHHELD_WHEN_EAGER.min(slots.saturating_sub(LEFT_WHEN_EAGER)),
            false => 0,
        };
        Self {
            icid,
            page,
            ring,
            slots,
            record: RecoveryRecord::default(),
            arms_by_level: quirks.level_arming,
            capacity: slots.saturating_sub(1 + withheld),
            produced: 0,
            consumed: 0,
            produced_when_solicited: 0,
            announced: 0,
            armed: Armed::No,
            needs_exact_count: quirks.has(Quirk::ExactCqArming),
            overrun: false,
        }
    }

    /// Writes an entry. An error counts as `solicited`.
    pub fn push(&mut self, host: &mut dyn Host, cqe: [u8; CQE_BYTES], solicited: bool) {
        let mut cqe: RdmaCqeCommon = transmute!(cqe);
        if !self.overrun && self.produced - self.consumed >= u64::from(self.capacity) {
            self.overrun = true;
            let (icid, slots) = (self.icid, self.slots);
            host.violation(Violation::CqOverrun, format_args!("CQ {icid} has {slots} slots"));
            host.raise(Source::Cq(icid), Event::CqOverrun);
        }
        if self.overrun {
            return;
        }
        let position = self.produced * CQE_BYTES as u64;
        let (lap, offset) = (position / self.ring.bytes, position % self.ring.bytes);
        cqe.flags = cqe.flags.with_toggle_bit(lap.is_multiple_of(2));
        self.produced += 1;
        if solicited || cqe.status != 0 {
            self.produced_when_solicited = self.produced;
        }

        let words: [[u8; 8]; 4] = transmute!(cqe);
        host.count(Count::Cqes);
        host.observe(RecordKind::Cqe, self.icid, offset as u32, words.as_flattened());
        for (address, word) in (self.ring.address + offset..).step_by(8).zip(words) {
            // The toggle bit is in the last word. If the ring is gone, nobody is looking.
            let _ = host.store(address, word);
        }
        self.notify(host);
    }

    /// Takes the consumer count of a doorbell, whether or not the NIC hears its flags.
    pub fn consume(&mut self, host: &mut dyn Host, doorbell: RdmaPwmVal32Data) {
        let value = doorbell.value.get();
        if self.advance(value)
            || self.is_behind(value) && doorbell.params.agg_cmd() == DbAggCmdSel::MAX
        {
            return;
        }
        let Self { icid, consumed, produced, .. } = *self;
        let details = format_args!("CQ {icid}: {value} after {consumed}, with {produced} written");
        host.violation(Violation::CqBadConsumer, details);
    }

    /// Moves the consumer count to `value`, if it can be there.
    fn advance(&mut self, value: u32) -> bool {
        let consumed = self.consumed + u64::from(value.wrapping_sub(self.consumed as u32));
        let is_possible = consumed <= self.produced;
        if is_possible {
            self.consumed = consumed;
        }
        is_possible
    }

    pub fn is_behind(&self, value: u32) -> bool {
        (value.wrapping_sub(self.consumed as u32) as i32) < 0
    }

    pub fn consumed(&self) -> u32 {
        self.consumed as u32
    }

    /// Flags only ever arm. An entry that is neither consumed nor announced raises the event at once.
    pub fn arm(&mut self, host: &mut dyn Host, flags: RdmaCqAggFlags) {
        self.armed = self.armed.max(match (flags.arm(), flags.arm_se()) {
            (true, _) => Armed::ForAny,
            (false, true) => Armed::ForSolicited,
            (false, false) => Armed::No,
        });
        self.notify(host);
    }

    fn notify(&mut self, host: &mut dyn Host) {
        let newest_of_interest = match self.armed {
            Armed::No => return,
            Armed::ForSolicited => self.produced_when_solicited,
            Armed::ForAny => self.produced,
        };
        let is_missed = self.needs_exact_count && newest_of_interest != self.consumed + 1;
        if newest_of_interest > self.consumed.max(self.announced) && !is_missed {
            self.announced = if self.arms_by_level { 0 } else { self.produced };
            self.armed = Armed::No;
            host.raise(Source::Cq(self.icid), Event::Completion);
        }
    }
}
