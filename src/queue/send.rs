//! Posting sends, and the choice between the three doorbells: EDPM, LDPM and the plain one.
//!
//! A burst needs an idle queue: a CQE must have shown that every earlier request is finished.
//! Programs that poll late or signal seldom would never get one, so a poster looks ahead in the CQ,
//! and adds a signal of its own when no CQE is on its way.

use qedr_hsi::{Le16, RdmaPwmVal16Data};

use super::counts::Count;
use super::cq::{self, CompletionQueue, Place};
use super::ledger::{Ledger, QueueState, SendEntry, Summary, admit};
use super::request::{Payload, Request};
pub use super::wqe::SendCaps;
use super::wqe::Wqe;
use crate::error::Refusal;
use crate::hw::cpu::unlikely;
use crate::hw::doorbell::Doorbell;
use crate::hw::heap::{Items, Shared};
use crate::hw::ring::{Ring, RingWriter};
use crate::hw::shuffle::Shuffle;
use crate::hw::window::Windows;

/// The most data that each kind of burst may carry or name, if there is that kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct DpmLimits {
    pub edpm: Option<u16>,
    pub ldpm: Option<u16>,
}

pub struct SendSetup {
    /// With room for `depth` of the largest WQEs that `caps` allows.
    pub ring: Ring,
    pub depth: u16,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    pub windows: Windows,
    pub caps: SendCaps,
    pub dpm: DpmLimits,
    pub stock_doorbells: bool,
    /// Whether to add to the process's [`Count`]s.
    pub is_counted: bool,
}

/// The end of the queue, with the requests that are staged but not yet announced.
#[derive(Clone, Copy, Default)]
pub(super) struct Tail {
    count: u64,
    /// The count after the last request that asked for a CQE.
    awaited: u64,
    last_size: u8,
}

/// In the order of use, so that a post touches few cache lines.
#[repr(C)]
pub struct Sender {
    ledger: Ledger<SendEntry>,
    tail: Tail,
    caps: SendCaps,
    admits: u16,
    icid: Le16,
    /// Payloads shorter than these may go by DPM, so zero turns a kind off.
    edpm_below: u16,
    ldpm_below: u16,
    stock_doorbells: bool,
    /// It is counted or flushing, so a doorbell is not just rung.
    is_watched: bool,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    ring: Ring,
    cq: Shared<CompletionQueue>,
    windows: Windows,
    place: Place,
    state: QueueState,
    depth: u16,
    dpm: DpmLimits,
    is_loopback: bool,
    is_counted: bool,
}

impl Sender {
    /// Posts one request, when none is staged, by the fastest doorbell that it can take.
    #[inline(always)]
    pub fn post_alone(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<(), Refusal> {
        let mut wqe = Wqe::new(request, payload, &self.caps)?;
        let (count, previous_size) = (self.tail.count, self.tail.last_size);
        let outstanding = (count as u16).wrapping_sub(self.ledger.completed());
        admit(outstanding, self.admits)?;

        let (fits, asked) = (self.fits_a_burst(&wqe), wqe.flags);
        let (mut is_idle, mut adds_signal) = (outstanding == 0, false);
        if fits && (!asked.comp_flg() || !is_idle && self.may_have_finished()) {
            (is_idle, adds_signal) = self.consult_cq(outstanding, asked.comp_flg());
        }
        let summary = Summary::new(wqe.message_length(), wqe.opcodes().1, asked, adds_signal);
        self.ledger.items().at(count as u16).set(wqe.wr_id, summary);
        wqe.flags = asked.with_comp_flg(asked.comp_flg() | adds_signal);
        // Even for a burst: the NIC reads the ring if it aborts one.
        wqe.write_to(&mut self.ring.writer(), previous_size, shuffle);
        self.tail.push(&wqe);
        self.ledger.set_posted(count + 1);

        if !(fits && is_idle && self.burst(&wqe, count + 1, previous_size)) {
            self.ring_doorbell(|sender| (sender.why_plain(&wqe, is_idle), 1));
        }
        Ok(())
    }

    #[inline(always)]
    fn fits_a_burst(&self, wqe: &Wqe) -> bool {
        wqe.length
            < match wqe.payload {
                Payload::Inline(_) => self.edpm_below.into(),
                Payload::Sges(_) => self.ldpm_below.into(),
            }
    }

    /// Whether the CQ may show that a queue with outstanding requests is idle.
    #[inline(always)]
    fn may_have_finished(&self) -> bool {
        let Tail { count, awaited, .. } = self.tail;
        awaited == count && (self.ledger.finished() == count || self.cq.has_unseen())
    }

    /// Returns whether the queue is idle, and whether the next request is to add a signal.
    #[cold]
    #[inline(never)]
    fn consult_cq(&self, outstanding: u16, is_signalled: bool) -> (bool, bool) {
        if self.stock_doorbells {
            return (outstanding == 0, false);
        }
        let Tail { count, awaited, .. } = self.tail;
        let finished = || self.ledger.finished().max(count.wrapping_sub(outstanding.into()));
        if finished() < awaited && self.cq.has_unseen() {
            self.cq.look_ahead();
        }
        let finished = finished();
        // With no other CQE on its way, an added signal's can stand for no completion of the
        // program's, even if the NIC merges CQEs. So a reader may drop it at any time.
        let adds_signal = !is_signalled && finished >= awaited && self.cq.lend_slot();
        if adds_signal && self.is_counted {
            Count::SignalsAdded.add(1);
        }
        (finished == count, adds_signal)
    }

    /// False if no window is free.
    #[inline(always)]
    fn burst(&mut self, wqe: &Wqe, count: u64, previous_size: u8) -> bool {
        let (producer, caps) = (self.producer(count), self.caps);
        let Some(window) = self.windows.open() else { return false };
        self.doorbell.burst(
            window,
            producer,
            #[inline(always)]
            |burst| wqe.write_burst(burst, producer, previous_size, &caps),
        );
        if self.is_watched {
            unlikely();
            if let Payload::Inline(_) = wqe.payload { Count::Edpm } else { Count::Ldpm }.add(1);
        }
        true
    }

    /// `why` gives the reason for a plain doorbell, and how many sends it announces.
    #[inline(always)]
    fn ring_doorbell(&mut self, why: impl FnOnce(&Self) -> (Count, u64)) {
        if self.is_watched {
            unlikely();
            if self.state == QueueState::Flushing {
                return self.flush();
            }
            let (reason, sends) = why(self);
            reason.add(sends);
            Count::SqDoorbells.add(1);
        }
        self.doorbell.ring(self.producer(self.tail.count));
    }

    #[inline(always)]
    fn why_plain(&self, wqe: &Wqe, is_idle: bool) -> Count {
        let is_inline = matches!(wqe.payload, Payload::Inline(_));
        match if is_inline { self.dpm.edpm } else { self.dpm.ldpm } {
            None => Count::Unsupported,
            Some(_) if is_inline && self.is_loopback => Count::Loopback,
            Some(limit) if wqe.length > limit.into() => Count::TooLong,
            Some(_) if is_idle => Count::NoWindow,
            Some(_) => Count::Busy,
        }
    }

    #[inline(always)]
    fn producer(&self, count: u64) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: (count as u16).into() }
    }

    #[cold]
    #[inline(never)]
    fn flush(&self) {
        cq::flush(&self.cq, self.place, &self.ledger);
    }
}

/// Lists and batches: requests are staged in the ring, and then announced together.
impl Sender {
    #[inline(always)]
    pub fn staging(&mut self) -> Staging<'_> {
        Staging {
            tail: self.tail,
            completed: self.ledger.completed(),
            admits: self.admits,
            caps: &self.caps,
            entries: self.ledger.items(),
            ring: self.ring.writer(),
            home: &mut self.tail,
        }
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { tail: self.tail, ring_offset: self.ring.offset() }
    }

    /// Forgets the requests that were staged after `mark`.
    pub(super) fn go_back_to(&mut self, mark: Mark) {
        self.tail = mark.tail;
        self.ring.seek(mark.ring_offset);
    }

    /// Whether to end a list by [`post_with_head`](Self::post_with_head). Normally a list gets no
    /// burst, as it needs the plain doorbell anyway.
    #[inline(always)]
    pub fn wants_head(&self) -> bool {
        self.stock_doorbells
    }

    /// Posts what is staged, with one plain doorbell.
    #[inline(always)]
    pub fn post_staged(&mut self) {
        let staged = self.tail.count - self.ledger.posted();
        if staged > 0 {
            self.ledger.set_posted(self.tail.count);
            self.ring_doorbell(|_| (Count::List, staged));
        }
    }

    /// Posts what was staged after `mark`, the first request by DPM if it can go that way.
    #[cold]
    pub fn post_with_head(&mut self, mark: Mark, head: &Request, payload: Payload) {
        let Tail { count, last_size, .. } = mark.tail;
        let (staged, is_idle) = (self.tail.count - count, self.ledger.completed() == count as u16);
        self.ledger.set_posted(self.tail.count);
        let wqe = Wqe::new(head, payload, &self.caps).ok().filter(|_| staged > 0 && is_idle);
        let burst = wqe
            .is_some_and(|wqe| self.fits_a_burst(&wqe) && self.burst(&wqe, count + 1, last_size));
        if staged > burst.into() {
            self.ring_doorbell(|_| (Count::List, staged - u64::from(burst)));
        }
    }
}

/// What control verbs do.
impl Sender {
    /// It starts closed.
    pub(super) fn new(
        setup: SendSetup,
        ledger: Ledger<SendEntry>,
        (cq, place): (Shared<CompletionQueue>, Place),
    ) -> Self {
        let SendSetup { ring, depth, doorbell, windows, caps, dpm, .. } = setup;
        let mut sender = Self {
            ledger,
            tail: Tail::default(),
            caps,
            admits: 0,
            icid: setup.icid.into(),
            edpm_below: 0,
            ldpm_below: 0,
            stock_doorbells: setup.stock_doorbells,
            is_watched: false,
            doorbell,
            ring,
            cq,
            windows,
            place,
            state: QueueState::Closed,
            depth,
            // The format of an XRC EDPM is not known.
            dpm: DpmLimits { edpm: dpm.edpm.filter(|_| !caps.xrc), ..dpm },
            is_loopback: false,
            is_counted: setup.is_counted,
        };
        sender.doorbell.record(sender.producer(0));
        sender
    }

    /// EDPM does not work in loopback, between two QPs of one port.
    pub(super) fn enter(&mut self, state: QueueState, is_loopback: bool) {
        let below = |limit: Option<u16>| {
            limit.filter(|_| state == QueueState::Open).map_or(0, |limit| limit.saturating_add(1))
        };
        (self.state, self.is_loopback, self.admits) =
            (state, is_loopback, state.admits(self.depth));
        self.edpm_below = below(self.dpm.edpm.filter(|_| !is_loopback));
        self.ldpm_below = below(self.dpm.ldpm);
        self.is_watched = self.is_counted || state == QueueState::Flushing;
    }

    /// Starts again from nothing with `ledger`, and leaves the old one in its place.
    pub(super) fn restart(&mut self, ledger: &mut Ledger<SendEntry>) {
        std::mem::swap(&mut self.ledger, ledger);
        self.go_back_to(Mark::default());
        self.doorbell.record(self.producer(0));
    }
}

/// A queue's end at one moment.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    tail: Tail,
    ring_offset: usize,
}

impl Tail {
    #[inline(always)]
    fn push(&mut self, wqe: &Wqe) {
        (self.count, self.last_size) = (self.count + 1, wqe.size());
        if wqe.flags.comp_flg() {
            self.awaited = self.count;
        }
    }
}

/// The queue's end in registers, while requests are added to it.
pub struct Staging<'a> {
    tail: Tail,
    completed: u16,
    admits: u16,
    caps: &'a SendCaps,
    entries: Items<'a, SendEntry>,
    ring: RingWriter<'a>,
    home: &'a mut Tail,
}

impl Staging<'_> {
    /// Writes one request to the ring, or changes nothing.
    #[inline(always)]
    pub fn stage(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<(), Refusal> {
        let wqe = Wqe::new(request, payload, self.caps)?;
        let count = self.tail.count as u16;
        admit(count.wrapping_sub(self.completed), self.admits)?;
        let summary = Summary::new(wqe.message_length(), wqe.opcodes().1, wqe.flags, false);
        self.entries.at(count).set(wqe.wr_id, summary);
        wqe.write_to(&mut self.ring, self.tail.last_size, shuffle);
        self.tail.push(&wqe);
        Ok(())
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.home = self.tail;
    }
}
