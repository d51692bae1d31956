//! What `ibv_req_notify_cq` and `ibv_get_cq_event` do to a CQ. The rules are in
//! [`arming`](crate::queue::arming).
//!
//! The trouble here is *hidden* CQEs, which the program never sees: those of added signals, and the
//! flush of a QP that is reset. The NIC fires for them as for any other.

use super::{CompletionQueue, Completions, CqState, Decoded, MOST_SPARE, Publish};
use crate::hw::cq_ring::Position;
use crate::os::lock::{Patience, Stuck};
use crate::queue::arming::Trigger;

impl CompletionQueue {
    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) {
        let trigger = if solicited_only { Trigger::Solicited } else { Trigger::Any };
        let armed = self.lock_from_any_thread(
            #[inline(always)]
            move |state| {
                self.collect_event(state);
                // An added signal's CQE in the ring would make the CQ fire at once.
                if !state.doorbell.arming.is_sleeper && self.credits.granted() > 0 {
                    self.skip_hidden_cqes(state);
                }
                self.arm_for(state, trigger);
            },
        );
        if armed.is_err() {
            self.spare_register.arm(&self.ring, trigger);
        }
    }

    /// The program has read an event of this CQ's.
    #[inline(always)]
    pub fn read_event(&self) {
        if self.credits.granted() > 0 || self.is_empty() || !self.mailbox.leave_event() {
            self.lock_and_count_event();
        }
    }

    /// For an event that cannot wait in the mailbox: it is the CQ's first, or it may be for a hidden
    /// CQE, or the CQ is empty, so that no poll will come for it.
    #[inline(never)]
    fn lock_and_count_event(&self) {
        let _ = self.lock_from_any_thread(|state| {
            self.collect_event(state);
            let at_risk = state.doorbell.arming.at_risk(self.credits.granted() > 0);
            self.count_event(state);
            self.welcome_added_signals(false);
            state.doorbell.record(!state.backlog.is_empty());
            if let Some(trigger) = at_risk {
                self.arm_again_if_for_nothing(state, trigger);
            }
        });
    }

    /// Counts the event in the mailbox, if there is one. It comes before any use of the arming.
    #[inline(always)]
    pub(super) fn collect_event(&self, state: &mut CqState) -> bool {
        self.mailbox.has_event() && (self.count_event(state), true).1
    }

    #[inline(always)]
    fn count_event(&self, state: &mut CqState) {
        self.mailbox.empty(!state.doorbell.arming.has_hidden_cqes);
        state.doorbell.count_event(&self.ring);
    }

    /// Says that an event which the program has yet to read may be for a CQE that it never sees.
    pub(in crate::queue) fn expect_hidden_cqes(&self, state: &mut CqState) {
        state.doorbell.arming.has_hidden_cqes = true;
        self.mailbox.close_if_empty();
        self.report(state, self.ring.head());
    }

    /// If the event was for a hidden CQE, the program is still owed one for a completion of its own.
    #[cold]
    #[inline(never)]
    fn arm_again_if_for_nothing(&self, state: &mut CqState, trigger: Trigger) {
        self.skip_hidden_cqes(state);
        if self.is_empty() {
            self.arm_for(state, trigger);
        }
    }

    /// Comes before the kernel destroys the CQ. Another thread may be reading an event meanwhile, and
    /// must not arm it again: the kernel may already have given its doorbell to a new CQ.
    pub fn prepare_to_destroy(&self) {
        if self.has_channel
            && let Ok(mut state) = self.state.seize(Patience::Long)
        {
            state.doorbell.arming.stop_repeating();
        }
    }

    /// Makes this CQ, which has no queues yet, as armed and as slept on as `other`.
    ///
    /// It cannot fail, as the kernel already has the ring. If `other` is stuck, we take it to be
    /// armed, which at worst costs a spare event.
    pub fn copy_arming(&self, other: &Self) {
        let (is_sleeper, pending) = match other.state.seize(Patience::Long) {
            Ok(mut state) => {
                other.report(&mut state, other.ring.head());
                (state.doorbell.arming.is_sleeper, state.doorbell.arming.pending())
            }
            Err(Stuck) => (false, Trigger::Any),
        };
        if is_sleeper && let Ok(mut state) = self.state.seize(Patience::Long) {
            self.count_event(&mut state);
            self.welcome_added_signals(false);
        }
        if pending != Trigger::Nothing {
            self.arm(pending == Trigger::Solicited);
        }
    }

    #[inline(always)]
    fn arm_for(&self, state: &mut CqState, trigger: Trigger) {
        self.welcome_added_signals(false);
        match self.ring.head_and_backlog() {
            (head, false) => state.doorbell.arm(&self.ring, head, false, trigger),
            (head, true) => self.arm_over_backlog(state, head, trigger),
        }
        state.slack_left = state.doorbell.whole_slack();
    }

    /// The NIC takes the backlog's CQEs for consumed, and so would not fire for a solicited one.
    #[cold]
    #[inline(never)]
    fn arm_over_backlog(&self, state: &mut CqState, head: Position, trigger: Trigger) {
        let trigger = if state.backlog.may_have_solicited() { Trigger::Any } else { trigger };
        state.doorbell.arm(&self.ring, head, true, trigger);
    }

    /// Consumes the hidden CQEs that come before the program's first completion.
    #[cold]
    #[inline(never)]
    fn skip_hidden_cqes(&self, state: &mut CqState) {
        let (mut head, mut left) = (self.ring.head(), MOST_SPARE);
        let no_room = &mut Completions::new(&mut []);
        while left > 0 && state.backlog.decode_front(&mut state.table, no_room) {
            left -= 1;
        }
        while left > 0
            && state.backlog.is_empty()
            && let Some(slot) = self.ring.reader(head).peek()
            && state.table.decode(slot.cqe(), Publish::AfterDoorbell, no_room) == Decoded::UsedUp
        {
            (head, left) = (self.ring.advance(head, 1), left - 1);
        }
        self.report(state, head);
    }

    /// The polls of a CQ with no channel may lock it with plain stores, if the program has promised
    /// that they take turns. It has promised nothing of its armings.
    #[inline(always)]
    fn lock_from_any_thread(&self, work: impl FnOnce(&mut CqState)) -> Result<(), Stuck> {
        if self.has_channel
            && let Some(mut state) = self.state.try_lock()
        {
            work(&mut state);
            return Ok(());
        }
        self.wait_for(work)
    }

    #[cold]
    #[inline(never)]
    fn wait_for(&self, work: impl FnOnce(&mut CqState)) -> Result<(), Stuck> {
        match self.has_channel {
            true => self.state.lock_or_seize(work),
            false => self.state.seize(Patience::Long).map(|mut state| work(&mut state)),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::example::Example;

    #[test]
    fn a_new_ring_is_armed_if_the_old_one_is_armed_or_cannot_say() {
        let old = Example::new().cq;
        let copied = || {
            let new = Example::new().cq;
            new.copy_arming(&old);
            new.state.lock(Patience::Endless).unwrap().doorbell.arming.pending()
        };
        assert_eq!(copied(), Trigger::Nothing);
        old.arm(true);
        assert_eq!(copied(), Trigger::Solicited);
        let _interrupted_poll = old.state.lock(Patience::Endless).unwrap();
        assert_eq!(copied(), Trigger::Any);
    }
}
