//! What the NIC has been told of a CQ: its consumer count, and its arming.

use qedr_hsi::{DbAggCmdSel, Le16, RdmaCqAggFlags, RdmaPwmVal32Data, RdmaPwmVal32Params};

use super::arming::Arming;
use crate::hw::cq_ring::CqRing;
use crate::hw::doorbell::Doorbell;

pub struct CqDoorbell {
    doorbell: Doorbell<RdmaPwmVal32Data>,
    icid: Le16,
    params: RdmaPwmVal32Params,
    /// The count in the last doorbell.
    reported: u32,
    pub arming: Arming,
}

impl CqDoorbell {
    pub fn new(doorbell: Doorbell<RdmaPwmVal32Data>, icid: u16, stock_doorbells: bool) -> Self {
        // With SET, the kernel's replay of an old record can move the NIC's count back. Stock mends
        // that at its next poll, but with the shortcuts we ring too seldom.
        let command = if stock_doorbells { DbAggCmdSel::SET } else { DbAggCmdSel::MAX };
        let params = RdmaPwmVal32Params::default().with_agg_cmd(command);
        let mut cq =
            Self { doorbell, icid: icid.into(), params, reported: 0, arming: Arming::default() };
        cq.record(false);
        cq
    }

    /// Rings if the `slack` is used up. Returns the count that the NIC has.
    pub fn report(&mut self, ring: &CqRing, slack: u32, uses_evidence: bool) -> u32 {
        let (consumed, has_backlog) = self.consumed(ring);
        if consumed.wrapping_sub(self.reported) >= slack.max(1) {
            self.arming.report(consumed, ring.slots(), uses_evidence);
            self.ring(consumed, has_backlog);
        }
        self.reported
    }

    pub fn arm(&mut self, ring: &CqRing, solicited_only: bool) {
        let (consumed, has_backlog) = self.consumed(ring);
        self.arming.arm(solicited_only, consumed, ring.count(ring.end_of_written()));
        self.ring(consumed, has_backlog);
    }

    pub fn read_event(&mut self, ring: &CqRing) {
        self.arming.read_event(ring.count(ring.end_of_written()));
        // The next doorbell may be far off, and until then each recovery would arm the CQ again.
        self.record(ring.head_and_backlog().1);
    }

    /// The count to report, and whether there is a backlog. The NIC raises an event only for a CQE
    /// that it believes unconsumed, so while completions wait in the backlog it hears of one fewer.
    fn consumed(&self, ring: &CqRing) -> (u32, bool) {
        let (head, has_backlog) = ring.head_and_backlog();
        let count = ring.count(head);
        (count.wrapping_sub((has_backlog && count != self.reported).into()), has_backlog)
    }

    fn ring(&mut self, consumed: u32, has_backlog: bool) {
        self.reported = consumed;
        let word = self.word(self.arming.doorbell_flags());
        self.doorbell.ring_recording(word, self.word(self.arming.record_flags(has_backlog)));
    }

    fn record(&mut self, has_backlog: bool) {
        self.doorbell.record(self.word(self.arming.record_flags(has_backlog)));
    }

    fn word(&self, agg_flags: RdmaCqAggFlags) -> RdmaPwmVal32Data {
        RdmaPwmVal32Data {
            icid: self.icid,
            agg_flags,
            params: self.params,
            value: self.reported.into(),
        }
    }
}
