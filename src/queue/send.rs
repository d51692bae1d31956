//! Posting sends, and the choice between the three doorbells: EDPM, LDPM and the plain one.
//!
//! A burst needs an idle queue: a CQE must have shown that every earlier request is finished.
//! Programs that poll late or signal seldom would never get one, so a poster looks ahead in the CQ,
//! and adds a signal of its own when no CQE is on its way.

use qedr_hsi::{Le16, RdmaPwmVal16Data};

use super::counts::{Count, Tally};
use super::cq::{self, CompletionQueue, Place};
use super::ledger::{Ledger, QueueState, SendEntry, Summary, admit};
use super::request::{Payload, Request};
pub use super::wqe::SendCaps;
use super::wqe::Wqe;
use crate::error::Refusal;
use crate::hw::cpu::unlikely;
use crate::hw::doorbell::{Doorbell, RecordEraser};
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
    /// Whether it takes the `ibv_wr_*` calls.
    pub is_extended: bool,
    pub tally: Option<Tally>,
}

/// The end of the queue, with the requests that are staged but not yet announced.
#[derive(Clone, Copy, Default)]
pub(super) struct Tail {
    count: u64,
    /// The count after the last request that asked for a CQE.
    awaited: u64,
    last_size: u8,
}

/// The two places that a request is written to.
#[repr(C)]
struct Requests {
    ledger: Ledger<SendEntry>,
    tail: Tail,
    icid: Le16,
    ring: Ring,
}

impl Requests {
    #[inline(always)]
    fn stage(&mut self, wqe: &Wqe, summary: Summary, shuffle: impl Shuffle) {
        let Tail { count, last_size, .. } = self.tail;
        self.tail.push(wqe);
        self.ledger.items().at(count as u16).set(wqe.wr_id, summary);
        wqe.write_to(&mut self.ring.writer(), last_size, shuffle);
    }

    /// Does all but tell the NIC. Even a burst needs the ring, which the NIC reads if it aborts one.
    #[inline(always)]
    fn push(&mut self, wqe: &Wqe, summary: Summary, shuffle: impl Shuffle) -> RdmaPwmVal16Data {
        let count = self.tail.count + 1;
        self.stage(wqe, summary, shuffle);
        self.ledger.set_posted(count);
        self.producer(count)
    }

    #[inline(always)]
    fn producer(&self, count: u64) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: (count as u16).into() }
    }
}

/// In the order of use, so that a post touches few cache lines.
#[repr(C)]
pub struct Sender {
    requests: Requests,
    caps: SendCaps,
    admits: u16,
    /// Payloads shorter than these may go by DPM, so zero turns a kind off.
    edpm_below: u16,
    ldpm_below: u16,
    stock_doorbells: bool,
    /// It is counted or flushing, so a doorbell is not just rung.
    is_watched: bool,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    cq: Shared<CompletionQueue>,
    windows: Windows,
    place: Place,
    state: QueueState,
    depth: u16,
    dpm: DpmLimits,
    is_loopback: bool,
    tally: Option<Tally>,
}

impl Sender {
    /// As [`post_alone`](Self::post_alone), if that needs no call. Then nothing has to be kept on
    /// the stack, which is a third of the work. False if it did nothing.
    #[inline(always)]
    pub fn try_post_alone(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> bool {
        self.prefetch();
        let Ok(wqe) = Wqe::new(request, payload, &self.caps) else { return false };
        let (outstanding, fits) = (self.outstanding(), self.fits_a_burst(&wqe));
        if outstanding >= self.admits || fits && self.should_consult(&wqe, outstanding) {
            return false;
        }
        if !fits || outstanding != 0 {
            // Nothing fits a burst while the queue is flushing, so that ends here too.
            if self.is_watched {
                return false;
            }
            let producer = self.requests.push(&wqe, wqe.summary(), shuffle);
            self.doorbell.ring(producer);
            return true;
        }
        let Some(window) = self.windows.open_known() else { return false };
        let previous_size = self.requests.tail.last_size;
        let producer = self.requests.push(&wqe, wqe.summary(), shuffle);
        wqe.burst(&mut self.doorbell, window, producer, previous_size, &self.caps);
        self.count_burst(&wqe);
        true
    }

    /// Posts one request, when none is staged, by the fastest doorbell that it can take.
    #[inline(always)]
    pub fn post_alone(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<(), Refusal> {
        self.prefetch();
        let mut wqe = Wqe::new(request, payload, &self.caps)?;
        let (outstanding, fits) = (self.outstanding(), self.fits_a_burst(&wqe));
        admit(outstanding, self.admits)?;

        let (mut is_idle, mut summary) = (outstanding == 0, wqe.summary());
        if fits && self.should_consult(&wqe, outstanding) {
            let adds_signal;
            (is_idle, adds_signal) = self.consult_cq(outstanding, wqe.flags.comp_flg());
            if adds_signal {
                (wqe.flags, summary) = (wqe.flags.with_comp_flg(true), summary.with_added_signal());
            }
        }
        let previous_size = self.requests.tail.last_size;
        let producer = self.requests.push(&wqe, summary, shuffle);
        if !(fits && is_idle && self.burst(&wqe, producer, previous_size)) {
            self.ring_doorbell(|sender| (sender.why_plain(&wqe, is_idle), 1));
        }
        Ok(())
    }

    /// Among many QPs both are cache misses, and a fence lies between their stores.
    #[inline(always)]
    fn prefetch(&self) {
        self.requests.ring.prefetch();
        self.doorbell.prefetch_record();
    }

    #[inline(always)]
    fn outstanding(&self) -> u16 {
        (self.requests.tail.count as u16).wrapping_sub(self.requests.ledger.completed())
    }

    #[inline(always)]
    fn fits_a_burst(&self, wqe: &Wqe) -> bool {
        wqe.length
            < match wqe.payload {
                Payload::Inline(_) => self.edpm_below.into(),
                Payload::Sges(_) => self.ldpm_below.into(),
            }
    }

    /// Whether the request could add a signal, or the CQ may show that a busy queue is idle.
    #[inline(always)]
    fn should_consult(&self, wqe: &Wqe, outstanding: u16) -> bool {
        let Tail { count, awaited, .. } = self.requests.tail;
        !wqe.flags.comp_flg()
            || outstanding != 0
                && awaited == count
                && (self.requests.ledger.finished() == count || self.cq.has_unseen())
    }

    /// Returns whether the queue is idle, and whether the next request is to add a signal.
    #[inline(never)]
    fn consult_cq(&mut self, outstanding: u16, is_signalled: bool) -> (bool, bool) {
        if self.stock_doorbells {
            return (outstanding == 0, false);
        }
        let Tail { count, awaited, .. } = self.requests.tail;
        let finished =
            || self.requests.ledger.finished().max(count.wrapping_sub(outstanding.into()));
        if finished() < awaited && self.cq.has_unseen() {
            self.cq.look_ahead();
        }
        let finished = finished();
        // With no other CQE on its way, an added signal's can stand for no completion of the
        // program's, even if the NIC merges CQEs. So a reader may drop it at any time.
        let adds_signal = !is_signalled && finished >= awaited && self.cq.lend_slot();
        if adds_signal {
            self.count(Count::SignalsAdded, 1);
        }
        (finished == count, adds_signal)
    }

    /// False if no window is free.
    #[inline(always)]
    fn burst(&mut self, wqe: &Wqe, producer: RdmaPwmVal16Data, previous_size: u8) -> bool {
        let Some(window) = self.windows.open() else { return false };
        wqe.burst(&mut self.doorbell, window, producer, previous_size, &self.caps);
        self.count_burst(wqe);
        true
    }

    #[inline(always)]
    fn count_burst(&mut self, wqe: &Wqe) {
        if self.is_watched {
            unlikely();
            let is_inline = matches!(wqe.payload, Payload::Inline(_));
            self.count(if is_inline { Count::Edpm } else { Count::Ldpm }, 1);
        }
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
            self.count(reason, sends);
            self.count(Count::SqDoorbells, 1);
        }
        self.doorbell.ring(self.requests.producer(self.requests.tail.count));
    }

    #[inline(always)]
    fn count(&mut self, count: Count, amount: u64) {
        if let Some(tally) = &mut self.tally {
            tally.add(count, amount);
        }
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

    #[cold]
    #[inline(never)]
    fn flush(&self) {
        cq::flush(&self.cq, self.place, &self.requests.ledger);
    }
}

/// Lists and batches: requests are staged in the ring, and then announced together.
impl Sender {
    /// Writes one request to the ring, or changes nothing.
    #[inline(always)]
    pub fn stage(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<(), Refusal> {
        let wqe = Wqe::new(request, payload, &self.caps)?;
        admit(self.outstanding(), self.admits)?;
        self.requests.stage(&wqe, wqe.summary(), shuffle);
        Ok(())
    }

    /// The same for a loop.
    #[inline(always)]
    pub fn staging(&mut self) -> Staging<'_> {
        Staging {
            tail: self.requests.tail,
            completed: self.requests.ledger.completed(),
            admits: self.admits,
            caps: &self.caps,
            entries: self.requests.ledger.items(),
            ring: self.requests.ring.writer(),
            home: &mut self.requests.tail,
        }
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { tail: self.requests.tail, ring_offset: self.requests.ring.offset() }
    }

    /// Forgets the requests that were staged after `mark`.
    pub(super) fn go_back_to(&mut self, mark: Mark) {
        self.requests.tail = mark.tail;
        self.requests.ring.seek(mark.ring_offset);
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
        let staged = self.requests.tail.count - self.requests.ledger.posted();
        if staged > 0 {
            self.requests.ledger.set_posted(self.requests.tail.count);
            self.ring_doorbell(|_| (Count::List, staged));
        }
    }

    /// Posts what was staged after `mark`, the first request by DPM if it can go that way.
    #[cold]
    pub fn post_with_head(&mut self, mark: Mark, head: &Request, payload: Payload) {
        let Tail { count, last_size, .. } = mark.tail;
        let (staged, is_idle) =
            (self.requests.tail.count - count, self.requests.ledger.completed() == count as u16);
        self.requests.ledger.set_posted(self.requests.tail.count);
        let wqe = Wqe::new(head, payload, &self.caps).ok().filter(|_| staged > 0 && is_idle);
        let burst = wqe.is_some_and(|wqe| {
            self.fits_a_burst(&wqe)
                && self.burst(&wqe, self.requests.producer(count + 1), last_size)
        });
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
            requests: Requests { ledger, tail: Tail::default(), icid: setup.icid.into(), ring },
            caps,
            admits: 0,
            edpm_below: 0,
            ldpm_below: 0,
            stock_doorbells: setup.stock_doorbells,
            is_watched: false,
            doorbell,
            cq,
            windows,
            place,
            state: QueueState::Closed,
            depth,
            // The format of an XRC EDPM is not known.
            dpm: DpmLimits { edpm: dpm.edpm.filter(|_| !caps.xrc), ..dpm },
            is_loopback: false,
            tally: setup.tally,
        };
        sender.doorbell.record(sender.requests.producer(0));
        sender
    }

    pub(super) fn record_eraser(&self) -> RecordEraser<RdmaPwmVal16Data> {
        self.doorbell.eraser(self.requests.producer(0))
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
        self.is_watched = self.tally.is_some() || state == QueueState::Flushing;
    }

    /// Starts again from nothing with `ledger`, and leaves the old one in its place.
    pub(super) fn restart(&mut self, ledger: &mut Ledger<SendEntry>) {
        std::mem::swap(&mut self.requests.ledger, ledger);
        self.go_back_to(Mark::default());
        self.doorbell.record(self.requests.producer(0));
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
        self.entries.at(count).set(wqe.wr_id, wqe.summary());
        wqe.write_to(&mut self.ring, self.tail.last_size, shuffle);
        self.tail.push(&wqe);
        Ok(())
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Field by field, or the padding is carried through the loop too.
        let Tail { count, awaited, last_size } = self.tail;
        (self.home.count, self.home.awaited, self.home.last_size) = (count, awaited, last_size);
    }
}
