//! Arming: how a program sleeps until a completion comes.
//!
//! `ibv_req_notify_cq` *arms* a CQ, by a doorbell with a flag (`qedr_arm_cq`, in Linux's
//! `qedr/verbs.c`). At the next CQE the NIC *fires*: it interrupts, and the kernel queues an *event*
//! on the CQ's channel. The program sleeps in `ibv_get_cq_event` until it can read one. An arming
//! fires once. It may be for any CQE, or only for *solicited* ones, which the sender marked.
//!
//! The same doorbell tells the NIC how many CQEs we have consumed, so each one must say again
//! whether the CQ is armed. But nothing tells us when the NIC fires. We can only infer it:
//!
//! ```text
//!                arm                     a request that was posted after the arming
//!   Unarmed ───────────▶ Armed ────────── has completed, or the ring has gone round ──▶ Fired
//!      ▲                   │                                                              │
//!      │                   └────────────────── an event is read ◀─────────────────────────┘
//!      │                                         │            │
//!      ├───── it is surely this arming's ────────┘            │ it may be an earlier arming's
//!      │                                                      ▼
//!      └───── the ring has gone round ──────────────────── Doubtful
//! ```
//!
//! A new arming leads to `Armed` from any stage. `Fired` is reached only with the shortcuts. Each
//! rule errs towards a spare event, and never towards a lost one.

use qedr_hsi::RdmaCqAggFlags;

use crate::os::cpu::unlikely;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unarmed,
    /// The NIC may be waiting for a CQE. Each doorbell repeats the flag, as the stock provider's do.
    Armed,
    /// The program has yet to read the event. Doorbells have no flag, as the kernel's own have none
    /// once its interrupt has come (`qedr_irq_handler`).
    Fired,
    /// Doorbells have no flag, as with the stock provider, but the recovery record keeps it.
    Doubtful,
}

/// Which CQEs make an armed CQ fire. Each variant includes those above it, and its value is its
/// flag in a doorbell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Trigger {
    #[default]
    Nothing = 0,
    /// Errors count as solicited.
    Solicited = RdmaCqAggFlags::from_bits(0).with_arm_se(true).bits(),
    Any = RdmaCqAggFlags::from_bits(0).with_arm(true).bits(),
}

impl Trigger {
    #[inline(always)]
    pub fn flags(self) -> RdmaCqAggFlags {
        RdmaCqAggFlags::from_bits(self as u8)
    }
}

#[derive(Default)]
pub struct Arming {
    stage: Stage,
    /// That of the latest arming.
    latest: Trigger,
    /// The widest of any arming since the CQ was last unarmed.
    widest: Trigger,
    /// Whether polls watch for proof that the latest arming has fired.
    awaits_proof: bool,
    has_shortcuts: bool,
    /// The program has read an event. It sleeps on this CQ, so an added signal would wake it.
    pub is_sleeper: bool,
    /// The CQ has had CQEs that the program never sees, other than the added signals of live queues.
    pub has_hidden_cqes: bool,
    /// Tells one arming from the next.
    pub serial: u32,
    /// How many CQEs had been consumed at the latest arming.
    armed_at: u32,
    /// The most events that can still be read: doorbells with a flag, less events read.
    possible_events: u64,
}

impl Arming {
    pub fn new(has_shortcuts: bool) -> Self {
        Self { has_shortcuts, ..Self::default() }
    }

    #[inline(always)]
    pub fn arm(&mut self, trigger: Trigger, consumed: u32) {
        (self.stage, self.serial) = (Stage::Armed, self.serial.wrapping_add(1));
        (self.latest, self.widest, self.armed_at) = (trigger, self.widest.max(trigger), consumed);
        self.possible_events += 1;
        // A sleeper needs no proof, as it soon reads the event.
        self.awaits_proof = !self.is_sleeper && self.has_shortcuts && trigger == Trigger::Any;
    }

    /// The program has read an event. `has_new_cqe` says whether any came after the latest arming.
    ///
    /// If no other event can still come, this one is the latest arming's. But the kernel may ring a
    /// recovery record by itself, and so cause an event that we have not counted. So we also want to
    /// see a CQE that the latest arming could have fired for.
    #[inline(always)]
    pub fn read_event(&mut self, has_new_cqe: impl FnOnce() -> bool) {
        (self.is_sleeper, self.awaits_proof) = (true, false);
        self.possible_events = self.possible_events.saturating_sub(1);
        if self.possible_events == 0 && has_new_cqe() {
            (self.stage, self.widest) = (Stage::Unarmed, Trigger::Nothing);
        } else if self.stage != Stage::Unarmed {
            self.stage = Stage::Doubtful;
        }
    }

    /// From now on, only a new arming puts the flag in a doorbell.
    pub fn stop_repeating(&mut self) {
        if self.stage == Stage::Armed {
            (self.stage, self.awaits_proof) = (Stage::Doubtful, false);
        }
    }

    #[inline(always)]
    pub fn awaits_proof(&self) -> bool {
        self.awaits_proof
    }

    /// Notes the proof that the latest arming has fired.
    pub fn has_fired(&mut self) {
        (self.stage, self.awaits_proof) = (Stage::Fired, false);
    }

    /// Whether the ring of `slots` has gone round since the arming.
    ///
    /// The NIC can write so far only if it has heard a later doorbell. Then it has heard the arming
    /// too, even if the kernel had to ring that again. So an arming for any CQE has fired. One for
    /// solicited CQEs may not have.
    #[inline(always)]
    pub fn has_lapped(&self, consumed: u32, slots: u32) -> bool {
        consumed.wrapping_sub(self.armed_at).cast_signed() > slots.cast_signed()
    }

    /// Comes before a doorbell that only reports `consumed` CQEs.
    #[inline(always)]
    pub fn before_doorbell(&mut self, consumed: u32, slots: u32) {
        if self.stage == Stage::Unarmed {
            return;
        }
        if self.has_lapped(consumed, slots) {
            unlikely();
            match (self.stage, self.latest) {
                (Stage::Armed, Trigger::Any) if self.has_shortcuts => self.has_fired(),
                (Stage::Doubtful, Trigger::Any) => {
                    (self.stage, self.widest) = (Stage::Unarmed, Trigger::Nothing);
                }
                (Stage::Doubtful, latest) => self.widest = latest,
                _ => {}
            }
        }
        self.possible_events += u64::from(self.stage == Stage::Armed);
    }

    /// What a doorbell is to say.
    #[inline(always)]
    pub fn to_ring(&self) -> Trigger {
        if self.stage == Stage::Armed { self.latest } else { Trigger::Nothing }
    }

    /// What the recovery record is to say.
    ///
    /// It keeps an arming until the event is read, as our proof that the CQ has fired does not hold
    /// if the NIC dropped the arming's doorbell. A solicited CQE may by then have been moved to the
    /// backlog, where the NIC takes it for consumed. So with a backlog, any CQE is to fire.
    #[inline(always)]
    pub fn to_record(&self, has_backlog: bool) -> Trigger {
        if has_backlog && self.stage != Stage::Unarmed {
            unlikely();
            return Trigger::Any;
        }
        self.widest
    }

    /// What the NIC may still be waiting for.
    pub fn pending(&self) -> Trigger {
        match self.stage {
            Stage::Armed | Stage::Doubtful => self.widest,
            Stage::Unarmed | Stage::Fired => Trigger::Nothing,
        }
    }

    /// The arming that a CQE which the program never sees may have used up, if any. An added
    /// signal's CQE is not solicited.
    #[inline(always)]
    pub fn at_risk(&self, has_added_signals: bool) -> Option<Trigger> {
        if !(self.has_hidden_cqes | has_added_signals) {
            return None;
        }
        unlikely();
        let is_at_risk = self.has_hidden_cqes || self.widest == Trigger::Any;
        (is_at_risk && self.stage == Stage::Armed).then_some(self.widest)
    }
}

#[cfg(test)]
mod tests {
    use super::Trigger::*;
    use super::*;

    /// The NIC's count of CQEs is about to wrap.
    fn armed(trigger: Trigger) -> Arming {
        let mut arming = Arming { serial: u32::MAX, ..Arming::new(true) };
        arming.arm(trigger, u32::MAX);
        arming
    }

    /// What a doorbell says, and what the record says.
    fn shown(arming: &Arming) -> (Trigger, Trigger) {
        (arming.to_ring(), arming.to_record(false))
    }

    #[test]
    fn proof_that_it_fired_ends_the_repeats_and_leaves_the_record_armed() {
        let mut arming = armed(Any);
        assert_eq!(shown(&arming), (Any, Any));
        arming.has_fired();
        arming.before_doorbell(5, 128);
        assert_eq!(shown(&arming), (Nothing, Any));
    }

    #[test]
    fn a_lap_proves_only_that_an_arming_for_any_cqe_fired() {
        for (trigger, consumed, rung) in
            [(Any, 127, Any), (Any, 128, Nothing), (Solicited, 9999, Solicited)]
        {
            let mut arming = armed(trigger);
            assert_eq!(arming.awaits_proof(), trigger == Any);
            arming.before_doorbell(consumed, 128);
            assert_eq!(arming.to_ring(), rung);
        }
    }

    #[test]
    fn an_event_ends_the_only_arming() {
        let mut arming = armed(Any);
        arming.read_event(|| true);
        assert_eq!(shown(&arming), (Nothing, Nothing));
    }

    #[test]
    fn an_earlier_event_leaves_a_later_arming_pending() {
        for (trigger, after_a_lap) in [(Any, Nothing), (Solicited, Solicited)] {
            let mut arming = armed(Any);
            arming.arm(trigger, 1);
            arming.read_event(|| true);
            arming.before_doorbell(129, 128);
            assert_eq!(shown(&arming), (Nothing, Any));
            arming.before_doorbell(130, 128);
            assert_eq!((arming.to_record(false), arming.pending()), (after_a_lap, after_a_lap));
        }
    }

    #[test]
    fn the_record_has_the_widest_arming() {
        let mut arming = armed(Any);
        arming.arm(Solicited, 0);
        assert_eq!(shown(&arming), (Solicited, Any));
        assert_eq!(armed(Solicited).to_record(true), Any);
    }
}
