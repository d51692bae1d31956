//! What a poster does in a CQ: it learns which sends have finished, from CQEs that nobody has
//! polled, and it consumes the CQEs of added signals.

use super::reader::Common;
use super::table::Table;
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::cq_ring::Position;

/// The most CQEs that one post looks at, and the most that it consumes.
pub const MOST_PER_POST: u32 = 256;

/// A hint, for which no lock is needed.
#[inline(always)]
pub fn has_unseen(cq: &Common) -> bool {
    let head = cq.room.head();
    if !cq.ring.is_written(head) {
        return false;
    }
    let looked_at = Position(cq.looked_at.load(Relaxed));
    seen(cq, head, looked_at).is_none() || cq.ring.is_written(looked_at)
}

/// How many of the ring's CQEs posters have looked at, unless the head has passed them all.
#[inline(always)]
fn seen(cq: &Common, head: Position, looked_at: Position) -> Option<u32> {
    Some(looked_at.count().wrapping_sub(head.count())).filter(|seen| *seen < cq.ring.slots())
}

/// Consumes added signals for as long as they head the ring. Returns whether it is then empty.
#[inline(always)]
pub fn consume_added_signals(cq: &Common, table: &Table) -> bool {
    let (mut head, mut slots, mut is_empty) = (cq.room.head(), 0, false);
    for _ in 0..MOST_PER_POST {
        let cqe = cq.ring.read(head);
        is_empty = cqe.is_none();
        // A change may wait for this very CQE, and is for a `Pass` to make.
        let Some(added) =
            cqe.filter(|_| !cq.is_unsettled()).and_then(|cqe| table.note_finished(cqe))
        else {
            break;
        };
        head = cq.ring.advance(head, 1);
        slots += added.give_up_slot();
    }
    cq.room.consume_to(head);
    cq.room.return_slots(slots);
    cq.room.report_if_armed();
    is_empty
}

/// Notes what the unseen CQEs say. They stay in the ring, and each is looked at once, whichever
/// QP's poster comes first.
#[inline(always)]
pub fn look_ahead(cq: &Common, table: &Table) {
    // By the count alone: after 2³² CQEs an old position can seem current, but not be.
    let head = cq.room.head();
    let seen = seen(cq, head, Position(cq.looked_at.load(Relaxed)));
    let mut position = cq.ring.advance(head, seen.unwrap_or(0));
    for _ in 0..MOST_PER_POST {
        let Some(cqe) = cq.ring.read(position) else { break };
        table.note_finished(cqe);
        position = cq.ring.advance(position, 1);
    }
    cq.looked_at.store(position.0, Relaxed);
}
