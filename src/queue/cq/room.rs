//! What the NIC has been told of a CQ, and the use of the slots that the program was not promised.
//!
//! Some of those are *slack*: an unarmed CQ leaves as many consumed CQEs unreported, and so rings
//! fewer doorbells. The others are lent to added signals.

use qedr_hsi::{DbAggCmdSel, Le16, RdmaCqAggFlags, RdmaPwmVal32Data, RdmaPwmVal32Params};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::arming::Arming;
use crate::error::{Error, Result, require};
use crate::hw::cpu::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::hw::cpu::atomic::{AtomicBool, AtomicU32, AtomicU64};
use crate::hw::cpu::unlikely;
use crate::hw::cq_ring::{CqRing, Position};
use crate::hw::doorbell::Doorbell;
use crate::hw::lock::{Lock, Users};

/// As many spare slots as are of use, and as many as are worth another page.
pub const MOST_SPARE: u32 = 128;
pub const LEAST_SPARE: u32 = 16;
const MOST_SLACK: u32 = 32;
/// An added signal that is in flight when the CQ is armed wakes the program for nothing. This many
/// sends then go without, so that a program that sleeps after each send seldom pays for one.
const PAUSE_AFTER_ARMING: u32 = 256;

struct CqDoorbell {
    doorbell: Doorbell<RdmaPwmVal32Data>,
    icid: Le16,
    arming: Arming,
}

impl CqDoorbell {
    fn word(&self, consumed: u32, agg_flags: RdmaCqAggFlags) -> RdmaPwmVal32Data {
        let params = RdmaPwmVal32Params::default().with_agg_cmd(DbAggCmdSel::SET);
        RdmaPwmVal32Data { icid: self.icid, agg_flags, params, value: consumed.into() }
    }
}

/// The slots for added signals, and how many times one has been lent.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Loans {
    slots: u32,
    lent: u32,
}

#[repr(C)]
pub struct Room {
    /// The [`Position`] of the oldest CQE in the ring. Only the holder of the CQ's lock moves it.
    head: AtomicU64,
    /// The count up to which the head may move with no doorbell, as the next three have it.
    quiet_until: AtomicU32,
    /// The count in the last doorbell.
    reported: AtomicU32,
    slack: AtomicU32,
    /// Whether an [`Arming`] stands, for those who do not have the doorbell's lock.
    is_armed: AtomicBool,
    /// Arming raises an event at once if the NIC knows of an unconsumed CQE. So while the backlog
    /// has any, the NIC hears of one fewer than it could.
    has_backlog: AtomicBool,
    /// A [`Loans`], in one word so that a resize cannot take a slot that is being lent.
    loans: AtomicU64,
    /// How many times a reader has given one back.
    returned: AtomicU32,
    pause: AtomicU32,
    /// Any thread may take events, so even a single-threaded CQ needs this lock.
    doorbell: Lock<CqDoorbell>,
}

impl Room {
    pub fn new(spare: u32, icid: u16, doorbell: Doorbell<RdmaPwmVal32Data>) -> Self {
        let mut doorbell = CqDoorbell { doorbell, icid: icid.into(), arming: Arming::default() };
        doorbell.doorbell.record(doorbell.word(0, RdmaCqAggFlags::default()));
        let slack = MOST_SLACK.min(spare / 2);
        Self {
            head: AtomicU64::new(Position::START.0),
            quiet_until: AtomicU32::new(slack),
            reported: AtomicU32::new(0),
            slack: AtomicU32::new(slack),
            is_armed: AtomicBool::new(false),
            has_backlog: AtomicBool::new(false),
            loans: AtomicU64::new(transmute!(Loans { slots: spare - slack, lent: 0 })),
            returned: AtomicU32::new(0),
            pause: AtomicU32::new(0),
            doorbell: Lock::new(doorbell, Users::any_thread()),
        }
    }

    pub fn spare(&self) -> u32 {
        self.slack.load(Relaxed) + self.loans().slots
    }

    /// Hands all but `spare` slots over to the program, unless added signals need more.
    pub fn shrink_spare(&self, spare: u32) -> Result<()> {
        let (slack, mut kept) = (self.slack.load(Relaxed), 0);
        if spare >= self.spare() {
            return Ok(());
        }
        let is_shrunk = self.change_loans(|Loans { slots, lent }, in_use| {
            kept = slots.min(spare - slack.min(spare / 2)).max(in_use);
            (kept <= spare).then_some(Loans { slots: kept, lent })
        });
        require(is_shrunk, Error::unsupported("the CQ's spare slots are in use"))?;
        self.slack.store(slack.min(spare - kept), Relaxed);
        self.publish(&self.doorbell.lock());
        self.report_if_due(self.head());
        Ok(())
    }

    #[inline(always)]
    pub fn head(&self) -> Position {
        Position(self.head.load(Acquire))
    }

    /// Moves the head, and tells the NIC if it must know. Only after this may a poster get back the
    /// slot of a request, or of an added signal, whose CQE was before `head`.
    #[inline(always)]
    pub fn consume_to(&self, head: Position) {
        // Release: we have finished reading the slots that the NIC may now get back.
        self.head.store(head.0, Release);
        self.report_if_due(head);
    }

    /// Moves the head, unless the NIC would have to hear of that.
    #[inline(always)]
    pub fn try_consume_quietly(&self, head: Position) -> Option<()> {
        if self.quiet_until.load(Acquire).wrapping_sub(head.count()).cast_signed() < 0 {
            unlikely();
            return None;
        }
        self.head.store(head.0, Release);
        Some(())
    }

    /// Ends a poll. The NIC raises an event for any CQE that it believes unconsumed.
    #[inline(always)]
    pub fn report_if_armed(&self) {
        if self.is_armed.load(Relaxed) {
            self.report();
        }
    }

    #[inline(always)]
    fn report_if_due(&self, head: Position) {
        if self.is_report_due(head) {
            self.report();
        }
    }

    #[inline(always)]
    fn is_report_due(&self, head: Position) -> bool {
        self.unreported(head) > self.slack.load(Relaxed)
    }

    #[inline(always)]
    fn unreported(&self, head: Position) -> u32 {
        head.count().wrapping_sub(self.reported.load(Acquire))
    }

    pub fn set_has_backlog(&self, has_backlog: bool) {
        self.has_backlog.store(has_backlog, Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn report(&self) {
        let mut doorbell = self.doorbell.lock();
        let count = self.reportable();
        if count != self.reported.load(Relaxed) {
            doorbell.arming.report(count);
            self.ring(&mut doorbell, count);
        }
    }

    fn reportable(&self) -> u32 {
        let head = self.head();
        let keeps_one = self.has_backlog.load(Relaxed) && self.unreported(head) > 0;
        head.count().wrapping_sub(keeps_one.into())
    }

    fn ring(&self, cq: &mut CqDoorbell, count: u32) {
        let (word, record) = (cq.word(count, cq.arming.doorbell_flags()), self.record(cq, count));
        cq.doorbell.ring_recording(word, record);
        // Last, or a poller could count on room that the NIC has not heard of.
        self.reported.store(count, Release);
        self.publish(cq);
    }

    fn record(&self, cq: &CqDoorbell, count: u32) -> RdmaPwmVal32Data {
        cq.word(count, cq.arming.record_flags(self.has_backlog.load(Relaxed)))
    }

    /// Brings up to date what is read without the doorbell's lock.
    fn publish(&self, cq: &CqDoorbell) {
        self.is_armed.store(cq.arming.stands(), Relaxed);
        let slack = if cq.arming.stands() { 0 } else { self.slack.load(Relaxed) };
        self.quiet_until.store(self.reported.load(Relaxed).wrapping_add(slack), Release);
    }

    /// The count of CQEs that the NIC has written. It needs no lock.
    pub fn written(&self, ring: &CqRing) -> u32 {
        loop {
            let head = self.head();
            let written = head.count().wrapping_add(ring.written_from(head));
            // Otherwise a poller has passed them all, and the NIC may have used their slots again.
            if written.wrapping_sub(self.head().count()).cast_signed() >= 0 {
                return written;
            }
        }
    }

    pub fn arm(&self, solicited_only: bool, ring: &CqRing) {
        if self.has_lent_slots() {
            self.pause.store(PAUSE_AFTER_ARMING, Relaxed);
        }
        let mut cq = self.doorbell.lock();
        // Before the head is read: a poll that moves it afterwards must report.
        self.is_armed.store(true, Relaxed);
        cq.arming.arm(solicited_only, self.written(ring));
        self.ring(&mut cq, self.reportable());
    }

    pub fn read_event(&self, ring: &CqRing) {
        let mut cq = self.doorbell.lock();
        cq.arming.read_event(self.written(ring));
        // The next doorbell may be far off, and until then each recovery would arm the CQ again.
        let record = self.record(&cq, self.reported.load(Relaxed));
        cq.doorbell.record(record);
        self.publish(&cq);
    }

    /// Whether a send may add a signal, if there is a slot for it.
    #[inline(always)]
    pub fn welcomes_signal(&self) -> bool {
        let pause = self.pause.load(Relaxed);
        if pause > 0 {
            unlikely();
            // Posters may race here, which only lengthens the pause.
            self.pause.store(pause - 1, Relaxed);
        }
        pause == 0 && !self.is_armed.load(Relaxed)
    }

    #[inline(always)]
    pub fn lend_slot(&self) -> bool {
        self.change_loans(|Loans { slots, lent }, in_use| {
            (in_use < slots).then_some(Loans { slots, lent: lent.wrapping_add(1) })
        })
    }

    /// `change` is also told how many slots are in use, or more.
    #[inline(always)]
    fn change_loans(&self, mut change: impl FnMut(Loans, u32) -> Option<Loans>) -> bool {
        let returned = self.returned.load(Acquire);
        let change = |word: u64| {
            let loans: Loans = transmute!(word);
            change(loans, loans.lent.wrapping_sub(returned)).map(|loans| transmute!(loans))
        };
        self.loans.fetch_update(Relaxed, Relaxed, change).is_ok()
    }

    #[inline(always)]
    fn loans(&self) -> Loans {
        transmute!(self.loans.load(Relaxed))
    }

    #[inline(always)]
    pub fn lent_slots(&self) -> u32 {
        let returned = self.returned.load(Acquire);
        self.loans().lent.wrapping_sub(returned)
    }

    #[inline(always)]
    pub fn has_lent_slots(&self) -> bool {
        self.lent_slots() != 0
    }

    /// For the holder of the CQ's lock.
    #[inline(always)]
    pub fn return_slots(&self, slots: u32) {
        self.returned.store(self.returned.load(Relaxed).wrapping_add(slots), Release);
    }
}
