//! Posting sends, and the choice between the three doorbells: EDPM, LDPM and the plain one.
//!
//! A burst needs an idle queue: a CQE must have shown that every earlier request is finished.
//! Programs that poll late or signal seldom would never get one, so a poster looks ahead in the CQ,
//! and adds a signal of its own when no CQE is on its way.

use qedr_hsi::{Le16, RdmaPwmVal16Data};

use super::counts::{Count, Tally};
use super::cq::{Credit, LookAhead};
use super::ledger::{Ledger, SendEntry, Signal, admit, is_within};
use super::request::{Payload, Request};
pub use super::wqe::SendCaps;
use super::wqe::Wqe;
use crate::error::Refusal;
use crate::hw::cpu::unlikely;
use crate::hw::doorbell::Doorbell;
use crate::hw::heap::Items;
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
    /// Whether it takes the `ibv_wr_*` calls.
    pub is_extended: bool,
    pub tally: Option<Tally>,
}

/// The end of the queue, with the requests that are staged but not yet announced.
#[derive(Clone, Copy, Default)]
struct Tail {
    count: u16,
    /// The latest request that asked for a CQE.
    last_signaled: u16,
    last_size: u8,
}

/// In the order of use, so that a post touches few cache lines.
#[repr(C)]
pub struct Sender {
    ledger: Ledger<SendEntry>,
    tail: Tail,
    icid: Le16,
    ring: Ring,
    caps: SendCaps,
    /// The depth, or 0 while the QP's state takes no sends.
    admits: u16,
    /// Payloads shorter than these may go by DPM, so zero turns a kind off.
    edpm_below: u16,
    ldpm_below: u16,
    is_loopback: bool,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    tally: Option<Tally>,
    cq: LookAhead,
    windows: Windows,
    depth: u16,
    dpm: DpmLimits,
}

impl Sender {
    /// Posts one request, when none is staged, by the fastest doorbell that it can take.
    ///
    /// Without `MAY_CALL` nothing has to be kept on the stack, which is a third of the work. It
    /// then returns false, having changed nothing, where it would need a call.
    #[inline(always)]
    pub fn post_single<const MAY_CALL: bool>(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<bool, Refusal> {
        // Among many QPs both are cache misses, and a fence lies between their stores.
        self.ring.prefetch();
        self.doorbell.prefetch_record();
        let mut wqe = Wqe::new(request, payload, &self.caps)?;
        admit(self.tail.count.wrapping_sub(self.ledger.polled.sw_cons.get()), self.admits)?;
        let mut is_idle = false;
        if self.fits_a_burst(&wqe) {
            let Some(found_idle) = self.learn_if_idle::<MAY_CALL>(&mut wqe) else {
                return Ok(false);
            };
            is_idle = found_idle;
        }
        let previous_size = self.tail.last_size;
        self.staging().push(&wqe, shuffle);
        self.ledger.posted.set(self.tail.count);
        if !(is_idle && self.burst::<MAY_CALL>(&wqe, self.tail.count, previous_size)) {
            self.ring_doorbell(|sender| (sender.why_plain(&wqe, is_idle), 1));
        }
        Ok(true)
    }

    #[inline(always)]
    fn fits_a_burst(&self, wqe: &Wqe) -> bool {
        wqe.length
            < match wqe.payload {
                Payload::Inline(_) => self.edpm_below.into(),
                Payload::Sges(_) => self.ldpm_below.into(),
            }
    }

    /// Whether a CQE has shown that every request is finished. If none is on its way, this adds a
    /// signal to `wqe`, so that the next post can find out. `None` if it needs a call.
    #[inline(always)]
    fn learn_if_idle<const MAY_CALL: bool>(&mut self, wqe: &mut Wqe) -> Option<bool> {
        let (Tail { count, last_signaled, .. }, polled) = (self.tail, &self.ledger.polled);
        let (hw_cons, wants_signal) = (polled.hw_cons.get(), wqe.signal == Signal::Nobody);
        let (mut is_idle, mut cursor) = (hw_cons == count, None);
        if !is_idle && is_within(last_signaled, hw_cons, count) {
            if last_signaled != count && !wants_signal {
                return Some(false);
            }
            let (has_come, next) = self.cq.find(last_signaled);
            if !has_come {
                self.cq.move_to(next);
                return Some(false);
            }
            (is_idle, cursor) = (last_signaled == count, Some(next));
        }
        if !MAY_CALL && is_idle && !self.windows.is_known() {
            unlikely();
            return None;
        }
        let adds_signal = wants_signal
            && match self.cq.credit(count, polled.signals.get()) {
                Credit::Available => true,
                Credit::MustAsk => MAY_CALL.then(|| self.cq.ask_for_credits())?,
                Credit::Refused => false,
            };
        if adds_signal {
            wqe.add_signal();
            self.cq.use_credit();
            self.count(Count::SignalsAdded, 1);
        }
        cursor.inspect(|cursor| self.cq.move_to(*cursor));
        Some(is_idle)
    }

    /// Announces `wqe`, which is request `count` in the ring. False if no window is free.
    #[inline(always)]
    fn burst<const MAY_CALL: bool>(&mut self, wqe: &Wqe, count: u16, previous_size: u8) -> bool {
        let producer = self.producer(count);
        let Some(window) = self.windows.open::<MAY_CALL>() else { return false };
        wqe.burst(&mut self.doorbell, window, producer, previous_size, &self.caps);
        let is_inline = matches!(wqe.payload, Payload::Inline(_));
        self.count(if is_inline { Count::Edpm } else { Count::Ldpm }, 1);
        true
    }

    /// `why` gives the reason for a plain doorbell, and how many sends it announces.
    #[inline(always)]
    fn ring_doorbell(&mut self, why: impl FnOnce(&Self) -> (Count, u16)) {
        self.doorbell.ring(self.producer(self.tail.count));
        if self.tally.is_some() {
            unlikely();
            let (reason, sends) = why(self);
            self.count(reason, sends);
            self.count(Count::SqDoorbells, 1);
        }
    }

    #[inline(always)]
    fn producer(&self, count: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: count.into() }
    }

    #[inline(always)]
    fn count(&mut self, count: Count, amount: u16) {
        if let Some(tally) = &mut self.tally {
            unlikely();
            tally.add(count, amount.into());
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
}

/// Lists and batches: requests are staged in the ring, and then announced together.
impl Sender {
    #[inline(always)]
    pub fn staging(&mut self) -> Staging<'_> {
        Staging {
            tail: self.tail,
            ledger: &self.ledger,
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

    /// Whether a poll has shown the queue idle. A list that starts now ends by
    /// [`post_with_head`](Self::post_with_head) if so, and otherwise by `post_staged`.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.ledger.polled.hw_cons.get() == self.tail.count
    }

    /// Posts what is staged, with one plain doorbell.
    #[inline(always)]
    pub fn post_staged(&mut self) {
        let staged = self.tail.count.wrapping_sub(self.ledger.posted.get());
        if staged > 0 {
            self.ledger.posted.set(self.tail.count);
            self.ring_doorbell(|_| (Count::List, staged));
        }
    }

    /// Posts what was staged after `mark`, when the queue was idle: `head` by a burst if it can go
    /// that way, and the rest with one plain doorbell.
    #[inline(always)]
    pub fn post_with_head(&mut self, mark: Mark, head: &Request, payload: Payload) {
        let Tail { count, last_size, .. } = mark.tail;
        let mut staged = self.tail.count.wrapping_sub(count);
        self.ledger.posted.set(self.tail.count);
        if staged > 0
            && let Ok(wqe) = Wqe::new(head, payload, &self.caps)
            && self.fits_a_burst(&wqe)
        {
            staged -= u16::from(self.burst::<true>(&wqe, count.wrapping_add(1), last_size));
        }
        if staged > 0 {
            self.ring_doorbell(|_| (Count::List, staged));
        }
    }
}

/// What control verbs do.
impl Sender {
    /// It starts closed.
    pub(super) fn new(setup: SendSetup, ledger: Ledger<SendEntry>, cq: LookAhead) -> Self {
        let SendSetup { ring, depth, doorbell, windows, caps, dpm, tally, .. } = setup;
        let mut sender = Self {
            ledger,
            tail: Tail::default(),
            icid: setup.icid.into(),
            ring,
            caps,
            admits: 0,
            edpm_below: 0,
            ldpm_below: 0,
            is_loopback: false,
            doorbell,
            tally,
            cq,
            windows,
            depth,
            // The format of an XRC EDPM is not known.
            dpm: DpmLimits { edpm: dpm.edpm.filter(|_| !caps.xrc), ..dpm },
        };
        sender.restart();
        sender.set_loopback(false);
        sender
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.admits = if is_open { self.depth } else { 0 };
    }

    /// EDPM does not work in loopback, between two QPs of one port.
    pub(super) fn set_loopback(&mut self, is_loopback: bool) {
        let below = |limit: Option<u16>| limit.map_or(0, |limit| limit.saturating_add(1));
        self.is_loopback = is_loopback;
        self.edpm_below = below(self.dpm.edpm.filter(|_| !is_loopback));
        self.ldpm_below = below(self.dpm.ldpm);
    }

    /// Starts again from nothing, as the firmware does after RESET.
    pub(super) fn restart(&mut self) {
        self.ledger.restart();
        self.cq.restart();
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

/// The queue's end in registers, while requests are added to it.
pub struct Staging<'a> {
    tail: Tail,
    ledger: &'a Ledger<SendEntry>,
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
        admit(self.tail.count.wrapping_sub(self.ledger.polled.sw_cons.get()), self.admits)?;
        self.push(&wqe, shuffle);
        Ok(())
    }

    /// Even a burst needs the ring, which the NIC reads if it aborts one.
    #[inline(always)]
    fn push(&mut self, wqe: &Wqe, shuffle: impl Shuffle) {
        let Tail { count, last_signaled, last_size } = self.tail;
        self.entries.at(count).set(wqe.wr_id, wqe.summary(last_signaled));
        let count = count.wrapping_add(1);
        let last_signaled = if wqe.signal == Signal::Nobody { last_signaled } else { count };
        self.tail = Tail { count, last_signaled, last_size: wqe.size() };
        wqe.write_to(&mut self.ring, last_size, shuffle);
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Field by field, or the padding is carried through the loop too.
        let Tail { count, last_signaled, last_size } = self.tail;
        (self.home.count, self.home.last_signaled, self.home.last_size) =
            (count, last_signaled, last_size);
    }
}
