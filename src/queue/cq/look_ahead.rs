//! What a poster does in a CQ: it learns which sends have finished, from CQEs that nobody has
//! polled, and it consumes the CQEs of added signals.

use super::reader::Common;
use super::table::Table;
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::cq_ring::Position;

/// The most CQEs that one post looks at, and the most that it consumes.
pub const MOST_PER_POST: u32 = 256;

/// The first CQE that neither a poller nor a poster has seen.
#[inline(always)]
pub fn unseen(cq: &Common) -> Position {
    let head = cq.room.head();
    let seen = cq.looked_at.load(Relaxed).wrapping_sub(head.count());
    cq.ring.advance(head, if seen < cq.ring.slots() { seen } else { 0 })
}

/// Consumes added signals for as long as they head the ring.
#[inline(always)]
pub fn consume_added_signals(cq: &Common, table: &Table) {
    let (mut head, mut slots) = (cq.room.head(), 0);
    for _ in 0..MOST_PER_POST {
        let Some(added) = cq.ring.read(head).and_then(|cqe| table.note_finished(cqe)) else {
            break;
        };
        // A change may wait for this very CQE, and is for a `Pass` to make.
        if cq.is_unsettled() {
            break;
        }
        head = cq.ring.advance(head, 1);
        slots += added.give_up_slot();
    }
    cq.room.consume_to(head);
    cq.room.return_slots(slots);
    cq.room.report_if_armed();
}

/// Notes what the unseen CQEs say. They stay in the ring, and each is looked at once, whichever
/// QP's poster comes first.
#[inline(always)]
pub fn look_ahead(cq: &Common, table: &Table) {
    let mut position = unseen(cq);
    for _ in 0..MOST_PER_POST {
        let Some(cqe) = cq.ring.read(position) else { break };
        table.note_finished(cqe);
        position = cq.ring.advance(position, 1);
    }
    cq.looked_at.store(position.count(), Relaxed);
}
