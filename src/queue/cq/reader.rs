//! A CQ's state: what its lock guards, and what any thread may look at.

use qedr_hsi::RdmaCqeType;

use super::changes::Changes;
use super::decode::{is_success, sq_cons};
use super::room::Room;
use super::table::{Backlog, Handle, Table};
use crate::hw::cpu::atomic::Ordering::Relaxed;
use crate::hw::cpu::atomic::{AtomicBool, AtomicU64};
use crate::hw::cq_ring::{CqRing, Cqe};
use crate::hw::lock::Lock;
use crate::queue::ledger::SendEntry;

/// The part outside the lock, in the order in which an empty poll needs it.
#[repr(C)]
pub struct Common {
    pub ring: CqRing,
    /// The backlog or `changes` has something, so the ring alone does not tell all. This is set
    /// before a changed queue can have a CQE: a reader that sees it clear *after* reading a CQE has
    /// the right table for that CQE.
    pub is_unsettled: AtomicBool,
    /// Each poll must ring one doorbell at its end, as the stock provider's does.
    pub stock_doorbells: bool,
    /// The position up to which posters have looked ahead. It means nothing once the head passes it.
    pub looked_at: AtomicU64,
    pub room: Room,
    pub changes: Lock<Changes>,
}

impl Common {
    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        self.is_unsettled.load(Relaxed)
    }
}

pub struct Reader {
    pub table: Table,
    /// Polls take from it first.
    pub backlog: Backlog,
    /// How many of them are of queues that still exist.
    pub live_backlog: u32,
}

impl Table {
    /// If `cqe` is a success of outstanding sends, lets their poster know. If it is that of an
    /// added signal, it is good for nothing else, and this returns its entry.
    #[inline(always)]
    pub fn note_finished(&self, cqe: Cqe) -> Option<&SendEntry> {
        if !is_success(cqe, RdmaCqeType::REQUESTER) {
            return None;
        }
        let ((ledger, _), end) = (self.send_queue(Handle::of(cqe))?, sq_cons(cqe));
        if ledger.is_retired.load(Relaxed) || !ledger.is_outstanding(end, ledger.completed()) {
            return None;
        }
        ledger.note_finished(end);
        Some(ledger.items().at(end.wrapping_sub(1)))
            .filter(|last| last.summary().has_added_signal())
    }
}
