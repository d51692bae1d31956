//! Posting sends, and the choice between the three doorbells: EDPM, LDPM and the plain one.
//!
//! A burst needs an idle queue: a CQE must have shown that every earlier request is finished.
//! Programs that poll late or signal seldom would never get one, so a poster looks ahead in the CQ,
//! and adds a signal of its own when no CQE is on its way.

use qedr_hsi::{Le16, RdmaPwmVal16Data};

use super::cq::LookAhead;
use super::ledger::{Counts, Ledger, SendEntry, admit, is_within};
use super::request::{Payload, Request};
pub use super::wqe::SendCaps;
use super::wqe::{Encoding, Wqe};
use crate::counts::tally::{Count, Tally};
use crate::hw::doorbell::Doorbell;
use crate::hw::ring::{Ring, RingWriter};
use crate::hw::shuffle::Shuffle;
use crate::hw::window::Windows;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::heap::Items;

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
///
/// Each field has a word of its own. The compiler may load a narrow field with its neighbour, and
/// such a load stalls until both of the last post's stores have reached the cache.
#[derive(Clone, Copy, Default)]
struct Tail {
    count: Wide,
    /// The latest request that asked for a CQE.
    last_signaled: Wide,
    last_size: Wide,
}

#[derive(Clone, Copy, Default)]
struct Wide(u32);

impl Wide {
    #[inline(always)]
    fn get(self) -> u16 {
        self.0 as u16
    }
}

/// How far CQEs have shown a queue to be finished.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finished {
    /// A CQE is on its way, or the post has no use for the answer.
    Unknown,
    /// Up to the last signalled request, after which there are others.
    Signalled,
    All,
}

impl Tail {
    /// Asks the poller's counts, and then the CQ's ring.
    #[inline(always)]
    fn finished(&self, counts: &Counts, cq: &mut LookAhead, is_signalled: bool) -> Finished {
        let (count, hw_cons) = (self.count.get(), counts.polled.hw_cons.get());
        if hw_cons == count {
            Finished::All
        } else if self.last_signaled.get() == count {
            if cq.find(count, counts) { Finished::All } else { Finished::Unknown }
        } else if is_signalled {
            Finished::Unknown
        } else if !is_within(self.last_signaled.get(), hw_cons, count)
            || cq.find(self.last_signaled.get(), counts)
        {
            Finished::Signalled
        } else {
            Finished::Unknown
        }
    }
}

/// In the order of use, so that a post touches few cache lines.
#[repr(C)]
pub struct Sender {
    ledger: Ledger<SendEntry>,
    tail: Tail,
    icid: Le16,
    ring: Ring,
    encoding: Encoding,
    /// The depth, or 0 while the QP's state takes no sends.
    admits: u16,
    limits: BurstLimits,
    doorbell: Doorbell<RdmaPwmVal16Data>,
    tally: Option<Tally>,
    cq: LookAhead,
    windows: Windows,
    depth: u16,
}

impl Sender {
    /// Posts one request, when none is staged, by the fastest doorbell that it can take.
    ///
    /// Without `MAY_CALL` nothing has to be kept on the stack, which is a third of the work. It
    /// then returns false, having changed nothing, at anything rare.
    #[inline(always)]
    pub fn post_single<const MAY_CALL: bool>(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> Result<bool, Refusal> {
        let Self { ledger, tail, ring, encoding, doorbell, tally, cq, windows, limits, .. } = self;
        // Among many QPs both are cache misses, and a fence lies between their stores.
        ring.prefetch();
        doorbell.prefetch_record();
        let mut wqe = Wqe::new(request, payload, encoding)?;
        admit(tail.count.get().wrapping_sub(ledger.polled.sw_cons.get()), self.admits)?;
        let ring = if MAY_CALL { Some(ring.writer()) } else { ring.straight_writer(wqe.size()) };
        let Some(ring) = ring else { return Ok(false) };

        let finished = match limits.fit(&wqe) {
            true => tail.finished(ledger, cq, wqe.is_signalled()),
            false => Finished::Unknown,
        };
        let (mut window, mut adds_signal) = (None, Some(false));
        if finished == Finished::All {
            window = windows.open::<MAY_CALL>();
            adds_signal = adds_signal.filter(|_| MAY_CALL || window.is_some());
        }
        // With no CQE on its way, a signal lets the next post find out when the queue is idle.
        if adds_signal.is_some() && finished != Finished::Unknown && !wqe.is_signalled() {
            adds_signal = cq.take_credit::<MAY_CALL>(tail.count.get(), &ledger.polled);
        }
        let Some(adds_signal) = adds_signal else {
            unlikely();
            cq.look_again();
            return Ok(false);
        };

        wqe.add_signal_if(adds_signal);
        let (previous_size, entries) = (tail.last_size.get() as u8, ledger.items());
        Writer { tail: *tail, entries, ring, home: tail }.push(&wqe, shuffle);
        let producer = RdmaPwmVal16Data { icid: self.icid, value: tail.count.get().into() };
        ledger.posted.set(tail.count.get());
        let is_burst = window.is_some();
        match window {
            Some(window) => wqe.burst(doorbell, window, producer, previous_size, encoding),
            None => doorbell.ring(producer),
        }
        if let Some(tally) = tally {
            unlikely();
            tally.add(Count::SignalsAdded, adds_signal.into());
            match is_burst {
                true => count_burst(tally, &wqe),
                false => {
                    let had_no_window = MAY_CALL && finished == Finished::All;
                    count_plain(tally, limits.why_plain(&wqe, had_no_window), 1);
                }
            }
        }
        Ok(true)
    }

    /// Announces all that is in the ring, of which the last `sends` are of a list.
    #[inline(always)]
    fn ring_for_list(&mut self, sends: u16) {
        if sends > 0 {
            self.doorbell.ring(self.producer(self.tail.count.get()));
            self.tally.iter_mut().for_each(|tally| count_plain(tally, Count::List, sends));
        }
    }

    #[inline(always)]
    fn producer(&self, count: u16) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: count.into() }
    }
}

#[inline(always)]
fn count_burst(tally: &mut Tally, wqe: &Wqe) {
    let is_inline = matches!(wqe.payload, Payload::Inline(_));
    tally.add(if is_inline { Count::Edpm } else { Count::Ldpm }, 1);
}

#[inline(always)]
fn count_plain(tally: &mut Tally, reason: Count, sends: u16) {
    tally.add(reason, sends.into());
    tally.add(Count::SqDoorbells, 1);
}

/// Which requests may go by a burst.
struct BurstLimits {
    /// Payloads shorter than these, so zero turns a kind off.
    edpm_below: u32,
    ldpm_below: u32,
    dpm: DpmLimits,
    /// EDPM does not work between two QPs of one port.
    is_loopback: bool,
}

impl BurstLimits {
    fn new(dpm: DpmLimits, is_loopback: bool) -> Self {
        let below = |limit: Option<u16>| limit.map_or(0, |limit| u32::from(limit) + 1);
        let edpm_below = below(dpm.edpm.filter(|_| !is_loopback));
        Self { edpm_below, ldpm_below: below(dpm.ldpm), dpm, is_loopback }
    }

    #[inline(always)]
    fn fit(&self, wqe: &Wqe) -> bool {
        let is_inline = matches!(wqe.payload, Payload::Inline(_));
        wqe.length < if is_inline { self.edpm_below } else { self.ldpm_below }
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
        let Self { ledger, tail, ring, encoding, admits, .. } = self;
        let (entries, sw_cons) = (ledger.items(), ledger.polled.sw_cons.get());
        let writer = Writer { tail: *tail, entries, ring: ring.writer(), home: tail };
        Staging { writer, sw_cons, admits: *admits, encoding }
    }

    /// Stages one request, if its WQE does not reach the ring's end. False if it did nothing.
    #[inline(always)]
    pub fn try_stage(
        &mut self,
        request: &Request,
        payload: Payload,
        shuffle: impl Shuffle,
    ) -> bool {
        let Self { ledger, tail, ring, encoding, .. } = self;
        if tail.count.get().wrapping_sub(ledger.polled.sw_cons.get()) < self.admits
            && let Ok(wqe) = Wqe::new(request, payload, encoding)
            && let Some(ring) = ring.straight_writer(wqe.size())
        {
            Writer { tail: *tail, entries: ledger.items(), ring, home: tail }.push(&wqe, shuffle);
            return true;
        }
        false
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
        self.ledger.polled.hw_cons.get() == self.tail.count.get()
    }

    /// Posts what is staged, with one plain doorbell.
    #[inline(always)]
    pub fn post_staged(&mut self) {
        let staged = self.tail.count.get().wrapping_sub(self.ledger.posted.get());
        self.ledger.posted.set(self.tail.count.get());
        self.ring_for_list(staged);
    }

    /// Posts what was staged after `mark`, when the queue was idle: `head` by a burst if it can go
    /// that way, and the rest with one plain doorbell.
    #[inline(always)]
    pub fn post_with_head(&mut self, mark: Mark, head: &Request, payload: Payload) {
        let (count, last_size) = (mark.tail.count.get(), mark.tail.last_size.get() as u8);
        let mut staged = self.tail.count.get().wrapping_sub(count);
        self.ledger.posted.set(self.tail.count.get());
        if staged > 0
            && let Ok(wqe) = Wqe::new(head, payload, &self.encoding)
            && self.limits.fit(&wqe)
            && let producer = self.producer(count.wrapping_add(1))
            && let Some(window) = self.windows.open::<true>()
        {
            wqe.burst(&mut self.doorbell, window, producer, last_size, &self.encoding);
            self.tally.iter_mut().for_each(|tally| count_burst(tally, &wqe));
            staged -= 1;
        }
        self.ring_for_list(staged);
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
            encoding: Encoding::new(caps),
            admits: 0,
            // The format of an XRC EDPM is not known.
            limits: BurstLimits::new(
                DpmLimits { edpm: dpm.edpm.filter(|_| !caps.xrc), ..dpm },
                false,
            ),
            doorbell,
            tally,
            cq,
            windows,
            depth,
        };
        sender.restart();
        sender
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.admits = if is_open { self.depth } else { 0 };
    }

    pub(super) fn set_loopback(&mut self, is_loopback: bool) {
        self.limits = BurstLimits::new(self.limits.dpm, is_loopback);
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
struct Writer<'a> {
    tail: Tail,
    entries: Items<'a, SendEntry>,
    ring: RingWriter<'a>,
    home: &'a mut Tail,
}

/// A writer for a loop, which checks each request.
pub struct Staging<'a> {
    writer: Writer<'a>,
    sw_cons: u16,
    admits: u16,
    encoding: &'a Encoding,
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
        let wqe = Wqe::new(request, payload, self.encoding)?;
        admit(self.writer.tail.count.get().wrapping_sub(self.sw_cons), self.admits)?;
        self.writer.push(&wqe, shuffle);
        Ok(())
    }
}

impl Writer<'_> {
    /// Even a burst needs the ring, which the NIC reads if it aborts one.
    #[inline(always)]
    fn push(&mut self, wqe: &Wqe, shuffle: impl Shuffle) {
        let Tail { count, last_signaled, last_size } = self.tail;
        self.entries.at(count.get()).set(wqe.wr_id, wqe.summary(last_signaled.get()));
        let count = Wide(count.0.wrapping_add(1));
        let last_signaled = if wqe.is_signalled() { count } else { last_signaled };
        self.tail = Tail { count, last_signaled, last_size: Wide(wqe.size().into()) };
        wqe.write_to(&mut self.ring, last_size.get() as u8, shuffle);
    }
}

impl Drop for Writer<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.home = self.tail;
    }
}
