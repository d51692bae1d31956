//! What follows from `ibv_req_notify_cq`: which flags a CQ's doorbells and its recovery record
//! carry, and whether sends may add signals.
//!
//! Nothing tells us when the NIC fires. An event may be read late or never, several armings may
//! share one, and a doorbell that repeats the flags arms the CQ again. So each rule here errs
//! towards a spare event, and never towards a lost one.

use qedr_hsi::RdmaCqAggFlags;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unarmed,
    /// The NIC may hold the arming, so each doorbell repeats it, as the stock provider's do.
    Held,
    /// The NIC has fired, and the program has not read the event.
    Spent,
    /// The program has read an event, which may be an earlier arming's.
    EventRead,
}

/// What posters and pollers may know of an [`Arming`] without its lock. It is one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    const REFUSES_SIGNALS: u32 = 1;
    const WANTS_EVIDENCE: u32 = 2;
    /// Above the flags is a number that tells one arming from the next.
    const NEXT_ARMING: u32 = 4;

    #[inline(always)]
    pub fn welcomes_signals(self) -> bool {
        self.0 & Self::REFUSES_SIGNALS == 0
    }

    /// Whether polls are to watch for the CQE of a request that was posted after the arming.
    #[inline(always)]
    pub fn wants_evidence(self) -> bool {
        self.0 & Self::WANTS_EVIDENCE != 0
    }
}

#[derive(Default)]
pub struct Arming {
    stage: Stage,
    number: u32,
    latest: RdmaCqAggFlags,
    /// The flags of the widest arming since the CQ was last unarmed.
    widest: RdmaCqAggFlags,
    /// The consumer count in the latest arming's doorbell, and how many CQEs were written by then.
    armed_at: u32,
    written_at: u32,
    /// Doorbells with flags, less events read: the most events that the program can still read.
    unanswered: u32,
    /// The program has read an event. It sleeps on this CQ, so an added signal would wake it.
    is_sleeper: bool,
    /// The CQ has had CQEs that the program never sees, other than live queues' added signals.
    has_hidden_cqes: bool,
}

impl Arming {
    pub fn status(&self) -> Status {
        let is_held = self.stage == Stage::Held;
        let mut word = self.number.wrapping_mul(Status::NEXT_ARMING);
        if self.is_sleeper || is_held {
            word |= Status::REFUSES_SIGNALS;
        }
        if !self.is_sleeper && is_held && self.latest.arm() {
            word |= Status::WANTS_EVIDENCE;
        }
        Status(word)
    }

    pub fn is_sleeper(&self) -> bool {
        self.is_sleeper
    }

    pub fn expect_hidden_cqes(&mut self) {
        self.has_hidden_cqes = true;
    }

    /// If a CQE that the program never sees may have used the arming up, whether that was for
    /// solicited CQEs only. An added signal's is not solicited.
    pub fn at_risk(&self, has_added_signals: bool) -> Option<bool> {
        let is_at_risk = self.has_hidden_cqes || has_added_signals && self.widest.arm();
        (self.stage == Stage::Held && is_at_risk).then_some(!self.widest.arm())
    }

    pub fn doorbell_flags(&self) -> RdmaCqAggFlags {
        if self.stage == Stage::Held { self.latest } else { RdmaCqAggFlags::default() }
    }

    /// The record keeps even a spent arming until its event is read: the evidence does not hold if
    /// doorbells were dropped. A solicited CQE may be in the backlog, where the NIC takes it for
    /// consumed, so then any CQE counts.
    pub fn record_flags(&self, has_backlog: bool) -> RdmaCqAggFlags {
        if has_backlog && self.stage != Stage::Unarmed { flags(false) } else { self.widest }
    }

    /// Whether the NIC may hold an arming, and if so whether that is for solicited CQEs only.
    pub fn pending(&self) -> Option<bool> {
        matches!(self.stage, Stage::Held | Stage::EventRead).then_some(!self.widest.arm())
    }

    pub fn arm(&mut self, solicited_only: bool, consumed: u32, written: u32) {
        (self.stage, self.number) = (Stage::Held, self.number.wrapping_add(1));
        (self.latest, self.armed_at, self.written_at) = (flags(solicited_only), consumed, written);
        self.unanswered = self.unanswered.saturating_add(1);
        if !self.widest.arm() {
            self.widest = self.latest;
        }
    }

    /// A CQE has come for a request that was posted after the arming that had this status.
    pub fn spend(&mut self, status: Status) {
        if self.status() == status {
            self.stage = Stage::Spent;
        }
    }

    /// Comes before a doorbell that only reports `consumed` CQEs, in a ring of `slots`.
    ///
    /// The NIC can write a whole lap past the arming's count only if it has heard a later doorbell.
    /// It then has the arming too, even if the kernel had to ring that again.
    pub fn report(&mut self, consumed: u32, slots: u32, uses_evidence: bool) {
        let has_lapped = consumed.wrapping_sub(self.armed_at) > slots;
        match self.stage {
            Stage::Held if has_lapped && self.latest.arm() && uses_evidence => {
                self.stage = Stage::Spent;
            }
            Stage::Held => self.unanswered = self.unanswered.saturating_add(1),
            Stage::EventRead if has_lapped => self.end(),
            Stage::EventRead | Stage::Unarmed | Stage::Spent => {}
        }
    }

    /// The event is surely the latest arming's if it is the last that can come, and has a CQE.
    pub fn read_event(&mut self, written: u32) {
        (self.is_sleeper, self.unanswered) = (true, self.unanswered.saturating_sub(1));
        if self.unanswered == 0 && written != self.written_at {
            self.end();
        } else if self.stage != Stage::Unarmed {
            self.stage = Stage::EventRead;
        }
    }

    fn end(&mut self) {
        (self.stage, self.widest) = (Stage::Unarmed, RdmaCqAggFlags::default());
    }
}

fn flags(solicited_only: bool) -> RdmaCqAggFlags {
    RdmaCqAggFlags::default().with_arm_se(solicited_only).with_arm(!solicited_only)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: u8 = 0;
    const SOLICITED: u8 = 0x08;
    const ANY: u8 = 0x10;

    fn armed(solicited_only: bool) -> Arming {
        let mut arming = Arming::default();
        arming.arm(solicited_only, u32::MAX, u32::MAX);
        arming
    }

    /// The doorbell's flags, the record's, and whether signals are welcome.
    fn shown(arming: &Arming) -> (u8, u8, bool) {
        let (doorbell, record) = (arming.doorbell_flags(), arming.record_flags(false));
        (doorbell.bits(), record.bits(), arming.status().welcomes_signals())
    }

    #[test]
    fn evidence_ends_the_repeats_and_leaves_the_record_armed() {
        let mut arming = armed(false);
        assert_eq!(shown(&arming), (ANY, ANY, false));
        arming.spend(arming.status());
        arming.report(5, 128, true);
        assert_eq!(shown(&arming), (NONE, ANY, true));
    }

    #[test]
    fn evidence_of_an_earlier_arming_spends_nothing() {
        let mut arming = armed(false);
        let earlier = arming.status();
        arming.arm(false, 5, 5);
        arming.spend(earlier);
        assert_eq!(shown(&arming), (ANY, ANY, false));
    }

    #[test]
    fn a_lap_spends_only_an_arming_for_any_completion() {
        for (solicited_only, consumed, flags) in
            [(false, 127, ANY), (false, 128, NONE), (true, 9999, SOLICITED)]
        {
            let mut arming = armed(solicited_only);
            assert_eq!(arming.status().wants_evidence(), !solicited_only);
            arming.report(consumed, 128, true);
            assert_eq!(arming.doorbell_flags().bits(), flags);
        }
    }

    #[test]
    fn an_event_ends_the_only_arming() {
        let mut arming = armed(false);
        arming.read_event(0);
        assert_eq!(shown(&arming), (NONE, NONE, false));
    }

    #[test]
    fn an_earlier_event_leaves_a_later_arming_in_the_record_for_a_lap() {
        let mut arming = armed(true);
        arming.arm(true, 1, 1);
        arming.read_event(9);
        arming.report(129, 128, true);
        assert_eq!(shown(&arming), (NONE, SOLICITED, false));
        arming.report(130, 128, true);
        assert_eq!(shown(&arming), (NONE, NONE, false));
    }

    #[test]
    fn the_record_has_the_widest_arming() {
        let mut arming = armed(false);
        arming.arm(true, 0, 0);
        assert_eq!(shown(&arming), (SOLICITED, ANY, false));
        assert_eq!(armed(true).record_flags(true).bits(), ANY);
    }
}
