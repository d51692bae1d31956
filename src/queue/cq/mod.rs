//! The completion queue, as pollers, posters and control verbs use it.

mod arming;
mod backlog;
mod changes;
mod decode;
mod look_ahead;
mod poll;
mod poll_one;
mod reader;
mod room;
mod table;

use std::slice;

use qedr_hsi::RdmaPwmVal32Data;

use self::backlog::Pass;
use self::changes::{Change, Changes};
use self::decode::Output;
pub use self::decode::{Current, WcSlot};
use self::look_ahead::MOST_PER_POST;
use self::poll::Poll;
use self::poll_one::try_poll_one;
use self::reader::{Common, Reader};
use self::room::Room;
pub use self::room::{LEAST_SPARE, MOST_SPARE};
pub(super) use self::table::{Handle, Place, Queue};
use super::counts::Tally;
use super::ledger::Counts;
use crate::error::{Error, Result, require};
use crate::hw::cpu::atomic::Ordering::{Relaxed, SeqCst};
use crate::hw::cpu::atomic::{AtomicBool, AtomicU64};
use crate::hw::cq_ring::{CqRing, Position};
use crate::hw::doorbell::Doorbell;
use crate::hw::heap::Shared;
use crate::hw::lock::{Lock, Users};
use crate::hw::poll_lock::PollLock;

/// The backlog that a poster can use, as it may not allocate.
const LEAST_BACKLOG: usize = 16;

pub struct CqSetup {
    pub ring: CqRing,
    /// Slots beyond those that the program is promised.
    pub spare: u32,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal32Data>,
    pub stock_doorbells: bool,
    pub pollers: Users,
    pub tally: Option<Tally>,
}

/// What a CQ's lock guards.
pub struct Poller {
    reader: Reader,
    pub current: Current,
    tally: Option<Tally>,
}

#[repr(C)]
pub struct CompletionQueue {
    common: Common,
    pub poller: PollLock<Poller>,
}

impl CompletionQueue {
    pub fn new(setup: CqSetup) -> Result<Shared<Self>> {
        let mut backlog = table::Backlog::new();
        backlog.try_reserve_exact(LEAST_BACKLOG)?;
        let reader = Reader { table: Default::default(), backlog, live_backlog: 0 };
        Shared::new(Self {
            common: Common {
                ring: setup.ring,
                is_unsettled: AtomicBool::new(false),
                stock_doorbells: setup.stock_doorbells,
                looked_at: AtomicU64::new(Position::START.0),
                room: Room::new(setup.spare, setup.icid, setup.doorbell),
                changes: Lock::new(Changes::default(), Users::any_thread()),
            },
            poller: PollLock::new(
                Poller { reader, current: Current::default(), tally: setup.tally },
                setup.pollers,
            ),
        })
    }

    /// How many CQEs may wait to be polled. The NIC leaves one slot free.
    pub fn depth(&self) -> u32 {
        self.common.ring.slots() - 1 - self.common.room.spare()
    }

    /// Makes the depth at least `depth`, out of the spare slots if need be.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let spare = (self.common.ring.slots() - 1).checked_sub(depth);
        let spare = spare.ok_or(Error::unsupported("a CQ's ring cannot grow"))?;
        // In the backlog, CQEs can be counted without those of added signals.
        let with_lock = self.visit(|pass| {
            pass.set_aside_until(|_| false);
            pass.settle();
            self.resize_beside(pass.live_backlog(), spare)
        });
        with_lock.unwrap_or_else(|| self.resize_beside(0, spare))
    }

    fn resize_beside(&self, backlog: u32, spare: u32) -> Result<()> {
        let Common { ring, room, .. } = &self.common;
        let waiting = backlog + ring.written_from(room.head()).saturating_sub(room.lent_slots());
        require(waiting + spare < ring.slots(), Error::invalid("more CQEs than that are waiting"))?;
        room.shrink_spare(spare)
    }

    /// Takes no lock. Another thread's poll can make it say no too late, never yes too early.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        let cq = &self.common;
        !cq.ring.is_written(cq.room.head()) && !cq.is_unsettled()
    }

    /// Fills the start of `completions`, and returns how many.
    #[inline(always)]
    pub fn poll(&self, poller: &mut Poller, completions: &mut [impl WcSlot]) -> usize {
        self.fill(&mut poller.reader, &mut poller.tally, completions)
    }

    /// Takes one completion, if that needs no call. False if it did nothing.
    #[inline(always)]
    pub fn try_poll_one(&self, poller: &mut Poller, completion: &mut impl WcSlot) -> bool {
        try_poll_one(&self.common, &poller.reader.table, completion).is_some()
    }

    /// The same for an extended poll.
    #[inline(always)]
    pub fn try_poll_next(&self, poller: &mut Poller) -> bool {
        try_poll_one(&self.common, &poller.reader.table, &mut poller.current).is_some()
    }

    /// Moves an extended poll to the next completion. False if there is none.
    #[inline(always)]
    pub fn poll_next(&self, poller: &mut Poller) -> bool {
        self.fill(&mut poller.reader, &mut poller.tally, slice::from_mut(&mut poller.current)) == 1
    }

    #[inline(always)]
    fn fill(
        &self,
        reader: &mut Reader,
        tally: &mut Option<Tally>,
        completions: &mut [impl WcSlot],
    ) -> usize {
        let room = completions.len();
        let mut poll = Poll::new(&self.common, &reader.table, completions);
        if self.common.stock_doorbells || !poll.take_all() {
            let free = poll.free;
            return room - self.fill_from_any(reader, tally, free);
        }
        self.common.room.report_if_armed();
        room - poll.free.len()
    }

    /// Returns the room left.
    #[inline(never)]
    fn fill_from_any(
        &self,
        reader: &mut Reader,
        tally: &mut Option<Tally>,
        free: &mut [impl WcSlot],
    ) -> usize {
        let mut output = Output(free, tally);
        Pass::new(&self.common, reader, self.common.changes.lock()).poll(&mut output);
        output.0.len()
    }

    /// Whether an extended poll must [`end_poll`](Self::end_poll).
    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        self.common.is_unsettled()
    }

    /// Ends an extended poll, during which a control verb may have left a change.
    pub fn end_poll(&self, poller: &mut Poller) {
        Pass::new(&self.common, &mut poller.reader, self.common.changes.lock()).make_changes();
    }

    pub fn arm(&self, solicited_only: bool) {
        // An added signal in the ring would raise the event at once.
        if self.common.room.has_lent_slots()
            && let Some(poller) = self.poller.try_visit()
        {
            look_ahead::consume_added_signals(&self.common, &poller.reader.table);
        }
        self.common.room.arm(solicited_only, &self.common.ring);
    }

    /// The program has read an event of this CQ's.
    pub fn read_event(&self) {
        self.common.room.read_event(&self.common.ring);
    }

    /// Whether [`look_ahead`](Self::look_ahead) has anything to find.
    #[inline(always)]
    pub(super) fn has_unseen(&self) -> bool {
        look_ahead::has_unseen(&self.common)
    }

    /// Brings the send ledgers up to date with the ring, unless someone is reading it.
    #[inline(always)]
    pub(super) fn look_ahead(&self) {
        let Some(mut poller) = self.poller.try_visit() else { return };
        if self.common.is_unsettled() {
            self.set_aside(&mut poller, |changes| !changes.is_empty());
        }
        let (cq, table) = (&self.common, &poller.reader.table);
        let is_empty = cq.room.has_lent_slots() && look_ahead::consume_added_signals(cq, table);
        if !is_empty {
            look_ahead::look_ahead(cq, table);
        }
    }

    /// Finds room for the CQE of an added signal, if the CQ should have one now.
    #[inline(always)]
    pub(super) fn lend_slot(&self) -> bool {
        let room = &self.common.room;
        room.welcomes_signal() && (room.lend_slot() || self.reclaim_slots() && room.lend_slot())
    }

    /// Added signals may be stuck behind CQEs that the program is slow to poll.
    #[cold]
    fn reclaim_slots(&self) -> bool {
        let poller = self.common.room.has_lent_slots().then(|| self.poller.try_visit()).flatten();
        poller.map(|mut poller| self.set_aside(&mut poller, |_| true)).is_some()
    }

    /// Neither waits nor allocates.
    #[cold]
    fn set_aside(&self, poller: &mut Poller, is_wanted: fn(&Changes) -> bool) {
        if let Some(changes) = self.common.changes.try_lock().filter(|changes| is_wanted(changes)) {
            Pass::new(&self.common, &mut poller.reader, changes).set_aside(MOST_PER_POST);
        }
    }

    /// Has a control verb read the CQ, unless the program has a claim on it.
    fn visit<R>(&self, work: impl FnOnce(&mut Pass) -> R) -> Option<R> {
        let mut poller = self.poller.visit()?;
        let mut pass = Pass::new(&self.common, &mut poller.reader, self.common.changes.lock());
        let result = work(&mut pass);
        pass.changes.free_spent();
        Some(result)
    }

    /// Leaves a change for the next reader. One about CQEs so far takes effect after them.
    fn change(&self, changes: &mut Changes, is_after_cqes: bool, change: Change) {
        let Common { ring, room, is_unsettled, .. } = &self.common;
        is_unsettled.store(true, SeqCst);
        changes.push(is_after_cqes.then(|| room.written(ring)), change);
    }
}

/// A queue's place in a CQ. Once it has one, nothing that it asks of the CQ can fail.
pub(super) struct Membership {
    pub cq: Shared<CompletionQueue>,
    pub place: Place,
    queue: Queue,
}

impl Membership {
    /// Nothing that a poller sees changes yet.
    pub fn new(cq: &Shared<CompletionQueue>, xrc_id: Option<u16>) -> Result<Self> {
        let place = cq.common.changes.lock().take_place(xrc_id)?;
        Ok(Self { cq: cq.clone(), place, queue: Queue::None })
    }

    pub fn index(&self) -> u16 {
        let (Place::Qp(index) | Place::XrcSrq(index)) = self.place;
        index
    }

    /// Must come before each [`set_queue`](Self::set_queue) but the first.
    pub fn prepare_to_change(&self) -> Result<()> {
        self.cq.common.changes.lock().make_room()
    }

    /// From now on CQEs are about `queue`. Those of the queue before it complete nothing.
    pub fn set_queue(&mut self, handle: Handle, qp_num: u32, queue: Queue) {
        let (cq, old) = (&self.cq, std::mem::replace(&mut self.queue, queue.clone()));
        let had_queue = old.is_retired().inspect(|retired| retired.store(true, Relaxed)).is_some();
        let change = Change::Set { place: self.place, handle, qp_num, queue };
        cq.change(&mut cq.common.changes.lock(), had_queue, change);
        if had_queue {
            // Nobody need ever poll for those CQEs, so they must not keep their slots.
            if cq.visit(|pass| pass.set_aside_until(|pass| pass.changes.is_empty())).is_none() {
                // Twice the ring, so that at least half of it is stale whenever it is full.
                let mut changes = cq.common.changes.lock();
                changes.leave_backlog(2 * cq.common.ring.slots() as usize);
                cq.common.is_unsettled.store(true, SeqCst);
                drop(changes);
                // The poll may have ended before that was there.
                cq.visit(|pass| pass.make_changes());
            }
        } else if let Some(mut poller) = cq.poller.try_visit() {
            Pass::new(&cq.common, &mut poller.reader, cq.common.changes.lock()).make_due_changes();
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if !matches!(self.queue, Queue::None) {
            self.set_queue(Handle::default(), 0, Queue::None);
        }
        self.cq.common.changes.lock().give_up_place(self.place);
    }
}

/// Completes with a flush error all that is posted on a queue which the firmware does not know.
#[cold]
pub(super) fn flush(cq: &CompletionQueue, place: Place, counts: &Counts) {
    if !counts.awaits_flush.swap(true, SeqCst) {
        cq.change(&mut cq.common.changes.lock(), true, Change::Flush(place));
    }
}
