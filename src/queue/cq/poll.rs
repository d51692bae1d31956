//! A poll: it turns CQEs into completions, and then hands their slots back.
//!
//! A slot can be handed back to two parties. The NIC gets the CQ's own slots, by a doorbell. A poster
//! gets those of its work queue, through the ledger. The NIC must hear first. Otherwise a poster on
//! another CPU could post at once, and the new request's CQE would overflow a CQ that the NIC still
//! believes full.
//!
//! With the shortcuts, the CQ's slack covers some CQEs that the NIC has not heard of. So most polls
//! tell the posters at once, and ring nothing. Linux's own poll is `qedr_poll_cq`.

use std::mem::MaybeUninit;

use rdma_core_sys::verbs::ibv_wc;

use super::{CompletionQueue, Completions, CqState, Decoded, Publish};
use crate::hw::cq_ring::Position;
use crate::os::cpu::atomic::Ordering::SeqCst;
use crate::os::cpu::atomic::fence;
use crate::os::cpu::unlikely;

impl CompletionQueue {
    #[inline(always)]
    pub fn lock_and_poll(&self, room: &mut [MaybeUninit<ibv_wc>]) -> usize {
        match self.state.try_lock() {
            Some(mut state) => self.poll(&mut state, room),
            None => self.wait_and_poll(room),
        }
    }

    /// A poll whose lock is stuck finds nothing.
    #[cold]
    #[inline(never)]
    fn wait_and_poll(&self, room: &mut [MaybeUninit<ibv_wc>]) -> usize {
        self.state.lock_or_seize(|state| self.poll(state, room)).unwrap_or(0)
    }

    /// Fills `room` until it or the CQ runs out. Returns how many completions there are.
    #[inline(always)]
    pub fn poll(&self, state: &mut CqState, room: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (size, mut completions) = (room.len(), Completions::new(room));
        let (head, has_backlog) = self.ring.head_and_backlog();
        let (mut reader, mut slack_left) = (self.ring.reader(head), state.slack_left);

        // A slack below zero makes this poll end in `report`, which also counts a waiting event.
        if self.mailbox.has_event() {
            unlikely();
            slack_left = -1;
        }
        // The backlog is nearly always empty. If not, its CQEs are older than those in the ring.
        if has_backlog {
            slack_left = -1;
            completions.lend(
                #[inline(always)]
                |completions| state.backlog.poll(&mut state.table, completions),
            );
        }

        while !completions.is_full()
            && let Some(slot) = reader.peek()
        {
            slack_left -= 1;
            let when = if slack_left >= 0 { Publish::AtOnce } else { Publish::AfterDoorbell };
            if state.table.decode_slot(slot, when, &mut completions) == Decoded::NeedsRoom {
                break;
            }
            reader.step();
        }

        if slack_left >= 0 {
            state.slack_left = slack_left;
            self.ring.set_head(reader.position(), false);
        } else {
            self.report(state, reader.position());
        }
        size - completions.room()
    }

    /// Moves the head, rings if that is due, and then tells the posters what has been withheld.
    #[inline(never)]
    pub(in crate::queue) fn report(&self, state: &mut CqState, head: Position) {
        // The arms are alike on purpose: in the first, the compiler drops all that concerns a backlog.
        match state.backlog.is_empty() {
            true => self.report_head(state, head, false),
            false => (unlikely(), self.report_head(state, head, true)).1,
        }
        state.table.publish_progress();
    }

    #[inline(always)]
    fn report_head(&self, state: &mut CqState, head: Position, has_backlog: bool) {
        // Posters that look ahead must learn that a slot may change before the NIC can change it.
        self.ring.set_head(head, has_backlog);
        if self.collect_event(state) {
            state.doorbell.record(has_backlog);
        }
        if state.doorbell.arming.awaits_proof() {
            self.look_for_proof_of_firing(state);
        }
        state.slack_left = state.doorbell.ring_if_due(&self.ring, head, has_backlog);
    }

    /// A program that arms a CQ and never sleeps on it, as UCX does, should still get added signals.
    /// They are welcome again once we can prove that the CQ has fired.
    #[cold]
    #[inline(never)]
    fn look_for_proof_of_firing(&self, state: &mut CqState) {
        let (CqState { table, doorbell, .. }, ring) = (state, &self.ring);
        let arming = &mut doorbell.arming;
        let mut has_fired = arming.has_lapped(ring.count(ring.head()), ring.slots());
        table.for_each_decoded_row(|row| {
            let Some((posted, finished)) = row.posted_and_finished() else { return };
            if row.seen_arming != arming.serial {
                // A post on another CPU stores its index and then rings. The arming has rung, and we
                // now load that index. With this fence, a post that we miss rings after the arming.
                fence(SeqCst);
                (row.seen_arming, row.posted_before_arming) = (arming.serial, posted.get());
            }
            has_fired |= finished.since(row.posted_before_arming).cast_signed() > 0;
        });
        if has_fired {
            arming.has_fired();
            self.welcome_added_signals(true);
        }
    }
}
