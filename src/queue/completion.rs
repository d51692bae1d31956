//! The completion queue: polling, arming, and telling the NIC what has been consumed.

use std::mem::MaybeUninit;

use qedr_hsi::{DbAggCmdSel, Le16, RdmaCqAggFlags, RdmaPwmVal32Data, RdmaPwmVal32Params};
use rdma_core_sys::verbs::ibv_wc;

pub use super::decode::Queues;
use super::decode::{Output, Source, srq_user};
use super::poll::Poll;
use crate::dma::{CqRing, Handles, Lookup};
use crate::error::{Error, Result};
use crate::mmio::Doorbell;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU8, AtomicU32};
use crate::sync::{Sharing, SpinLock};

/// Slots added to a ring so that an unarmed CQ can leave as many consumed CQEs unreported.
pub const SLACK: u32 = 32;
/// As much of it as is worth another page.
pub const LEAST_SLACK: u32 = 8;

pub struct CompletionQueue {
    ring: CqRing,
    /// Its lock is the poller's.
    pub handles: Handles<Queues>,
    consumed: AtomicU32,
    /// The count in the last doorbell.
    reported: AtomicU32,
    /// Slots that the user was not promised.
    slack: AtomicU32,
    /// `RdmaCqAggFlags`, from arming until the event.
    armed: AtomicU8,
    /// Keeps doorbells in order. It is not the poller's lock, so that a program may arm the CQ
    /// between `ibv_start_poll` and `ibv_end_poll`.
    doorbell_lock: SpinLock,
    icid: Le16,
    doorbell: Doorbell<RdmaPwmVal32Data>,
}

impl CompletionQueue {
    /// The ring has room for `slack` CQEs more than the user needs.
    pub fn new(ring: CqRing, slack: u32, icid: u16, doorbell: Doorbell<RdmaPwmVal32Data>) -> Self {
        let queue = Self {
            ring,
            handles: Handles::default(),
            consumed: AtomicU32::new(0),
            reported: AtomicU32::new(0),
            slack: AtomicU32::new(slack),
            armed: AtomicU8::new(0),
            doorbell_lock: SpinLock::default(),
            icid: icid.into(),
            doorbell,
        };
        queue.doorbell.record(queue.word(0));
        queue
    }

    /// How many CQEs may wait to be polled. The NIC leaves one slot free.
    pub fn depth(&self) -> u32 {
        self.ring.slots() - 1 - self.slack.load(Relaxed)
    }

    /// Makes the depth at least `depth`, out of the slack if need be.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let lookup = self.handles.lock();
        Error::invalid("more CQEs than that are waiting").unless(self.waiting(&lookup) <= depth)?;
        let slack = (self.ring.slots() - 1).checked_sub(depth);
        let slack = slack.ok_or(Error::unsupported("a CQ's ring cannot grow"))?;
        self.slack.fetch_min(slack, Relaxed);
        self.report_if_due(Sharing::Threads);
        Ok(())
    }

    /// Takes no lock. Another thread's poll can make it say no too late, never yes too early.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.ring.cursor().is_written()
    }

    /// Fills the start of `completions`, and returns how many. [`report_if_due`] must follow.
    ///
    /// [`report_if_due`]: Self::report_if_due
    #[inline(always)]
    pub fn poll(&self, lookup: &Lookup<Queues>, completions: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let room = completions.len();
        let mut poll = self.start(completions);
        let is_stuck = poll.take_usual(lookup).is_some();
        let free = self.finish(poll);
        room - if is_stuck { self.poll_any(lookup, free) } else { free.len() }
    }

    /// Kept apart, so that the usual poll has its state in registers. Returns the room left.
    #[inline(never)]
    fn poll_any(&self, lookup: &Lookup<Queues>, free: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let mut poll = self.start(free);
        poll.take_all(lookup);
        self.finish(poll).len()
    }

    #[inline(always)]
    fn start<'a>(&'a self, free: &'a mut [MaybeUninit<ibv_wc>]) -> Poll<'a> {
        Poll {
            cursor: self.ring.cursor(),
            consumed: self.consumed.load(Relaxed),
            output: Output(free),
        }
    }

    #[inline(always)]
    fn finish<'a>(&self, poll: Poll<'a>) -> &'a mut [MaybeUninit<ibv_wc>] {
        poll.cursor.commit();
        self.consumed.store(poll.consumed, Release);
        poll.output.0
    }

    /// Rings the doorbell, unless the CQ is unarmed and the slack covers what is unreported.
    #[inline(always)]
    pub fn report_if_due(&self, sharing: Sharing) {
        let unreported = self.consumed.load(Relaxed).wrapping_sub(self.reported.load(Relaxed));
        if unreported > self.slack.load(Relaxed) || self.armed.load(Relaxed) != 0 {
            super::unlikely();
            if unreported > 0 {
                let _held = self.doorbell_lock.lock(sharing);
                self.ring_doorbell();
            }
        }
    }

    pub fn arm(&self, solicited_only: bool, sharing: Sharing) {
        let flags = RdmaCqAggFlags::default().with_arm_se(solicited_only).with_arm(!solicited_only);
        let _held = self.doorbell_lock.lock(sharing);
        self.armed.store(flags.bits(), Relaxed);
        self.ring_doorbell();
    }

    /// The NIC has raised the event that the CQ was armed for.
    pub fn disarm(&self) {
        self.armed.store(0, Relaxed);
    }

    #[inline(always)]
    fn ring_doorbell(&self) {
        // Acquire: a poller has finished reading the slots that the NIC is about to get back.
        let consumed = self.consumed.load(Acquire);
        self.doorbell.ring(self.word(consumed));
        // Last, or a poller could count on room that the NIC has not heard of.
        self.reported.store(consumed, Relaxed);
    }

    #[inline(always)]
    fn word(&self, consumed: u32) -> RdmaPwmVal32Data {
        RdmaPwmVal32Data {
            icid: self.icid,
            agg_flags: RdmaCqAggFlags::from_bits(self.armed.load(Relaxed)),
            params: RdmaPwmVal32Params::default().with_agg_cmd(DbAggCmdSel::SET),
            value: consumed.into(),
        }
    }

    fn waiting(&self, _locked: &Lookup<Queues>) -> u32 {
        let slots = std::iter::successors(Some(self.ring.cursor()), |slot| Some(slot.next()));
        slots.take(self.ring.slots() as usize).take_while(|slot| slot.is_written()).count() as u32
    }

    /// Takes the waiting CQEs of `doomed` queues out of the ring, and keeps the rest in order.
    pub(super) fn purge(&self, lookup: &Lookup<Queues>, doomed: impl Fn(Source) -> bool) {
        let waiting = self.waiting(lookup);
        let mut slot = (0..waiting).fold(self.ring.cursor(), |slot, _| slot.next());
        // Survivors move towards the newest, so that the freed slots are at the head.
        let (mut head, mut removed) = (slot, 0);
        for _ in 0..waiting {
            slot = slot.previous();
            match slot.read().map(|cqe| (cqe, Source::of(cqe))) {
                Some((cqe, source)) if !doomed(source) => {
                    head = head.previous();
                    if removed > 0 {
                        head.overwrite(cqe);
                    }
                }
                gone => {
                    removed += 1;
                    // The SRQ outlives the QP, and must get its room back.
                    if let Some((_, Source::Shared(handle))) = gone
                        && let Some(user) = srq_user(lookup, handle)
                    {
                        user.srq.complete(1);
                    }
                }
            }
        }
        head.commit();
        self.consumed.store(self.consumed.load(Relaxed).wrapping_add(removed), Release);
        self.report_if_due(Sharing::Threads);
    }
}
