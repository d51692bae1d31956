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
    /// How many CQEs the NIC had written when it last heard the flags, or fewer.
    heard_at: u32,
}

impl Arming {
    pub fn stands(&self) -> bool {
        is_set(self.standing)
    }

    pub fn doorbell_flags(&self) -> RdmaCqAggFlags {
        self.repeated
    }

    /// The recovery record keeps an arming while it stands, in case its doorbell was dropped.
    pub fn record_flags(&self) -> RdmaCqAggFlags {
        self.standing
    }

    pub fn arm(&mut self, solicited_only: bool, written: u32) {
        self.repeated =
            RdmaCqAggFlags::default().with_arm_se(solicited_only).with_arm(!solicited_only);
        if !self.standing.arm() {
            self.standing = self.repeated;
        }
        self.heard_at = written;
    }

    pub fn read_event(&mut self, written: u32) {
        self.repeated = RdmaCqAggFlags::default();
        self.follow(written);
    }

    /// Comes before each doorbell. The NIC has written at least `written` CQEs.
    pub fn follow(&mut self, written: u32) {
        if written.wrapping_sub(self.heard_at).cast_signed() <= 0 {
            return;
        }
        if is_set(self.repeated) {
            self.heard_at = written;
        } else {
            self.standing = RdmaCqAggFlags::default();
        }
    }
}

fn is_set(flags: RdmaCqAggFlags) -> bool {
    flags.arm() || flags.arm_se()
}
