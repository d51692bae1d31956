//! Whether the NIC may hold an arming of a CQ.
//!
//! Events cannot be counted against armings: several armings may share one, a poll's doorbell may
//! cause another, and any may be read after the next arming. So an arming stands until an event has
//! been read *and* the NIC has written a CQE since it last heard the flags.

use qedr_hsi::RdmaCqAggFlags;

#[derive(Default)]
pub struct Arming {
    /// Repeated in each doorbell until an event is read, as the stock provider does.
    repeated: RdmaCqAggFlags,
    /// Those of the widest arming that stands.
    standing: RdmaCqAggFlags,
    /// How many CQEs the NIC had written when it last heard the flags. A poll does not find out.
    heard_at: Option<u32>,
}

impl Arming {
    pub fn stands(&self) -> bool {
        is_set(self.standing)
    }

    pub fn doorbell_flags(&self) -> RdmaCqAggFlags {
        self.repeated
    }

    /// The recovery record keeps an arming while it stands, in case its doorbell was dropped. A
    /// solicited CQE may be in the backlog, where the NIC takes it for consumed, so then any counts.
    pub fn record_flags(&self, has_backlog: bool) -> RdmaCqAggFlags {
        if has_backlog && self.stands() { flags(false) } else { self.standing }
    }

    pub fn arm(&mut self, solicited_only: bool, written: u32) {
        (self.repeated, self.heard_at) = (flags(solicited_only), Some(written));
        if !self.standing.arm() {
            self.standing = self.repeated;
        }
    }

    /// Comes before a doorbell that only reports `consumed` CQEs.
    pub fn report(&mut self, consumed: u32) {
        if is_set(self.repeated) {
            self.heard_at = None;
        } else {
            self.end_if_answered(consumed);
        }
    }

    pub fn read_event(&mut self, written: u32) {
        self.repeated = RdmaCqAggFlags::default();
        self.end_if_answered(written);
    }

    fn end_if_answered(&mut self, written: u32) {
        if written.wrapping_sub(*self.heard_at.get_or_insert(written)).cast_signed() > 0 {
            self.standing = RdmaCqAggFlags::default();
        }
    }
}

fn flags(solicited_only: bool) -> RdmaCqAggFlags {
    RdmaCqAggFlags::default().with_arm_se(solicited_only).with_arm(!solicited_only)
}

fn is_set(flags: RdmaCqAggFlags) -> bool {
    flags.arm() || flags.arm_se()
}
