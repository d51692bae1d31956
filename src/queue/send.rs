//! The send queue. [`SendQueue::post`] is the heart of the provider.
//!
//! To post a send is to write its WQE into the ring, and then to tell the NIC. A plain doorbell can
//! always do that. A [burst](super::burst) is faster, but it sends its request at once, ahead of
//! anything that still waits in the ring. So it needs an *idle* queue: a CQE must have shown that
//! every earlier request is finished. That is the stock provider's rule too (`qelr_init_dpm_info`).

use qedr_hsi::{Le16, RdmaPwmVal16Data};

use super::burst::Bursts;
pub use super::burst::DpmLimits;
use super::idle::{Activity, IdleWatch};
use super::ledger::{Index, Indices, Ledger, Mark, SendEntry, Summary};
use super::request::Request;
pub use super::wqe::SendCaps;
use super::wqe::{Encoding, Wqe};
use crate::counts::tally::{Count, Tally};
use crate::hw::doorbell::Doorbell;
use crate::hw::window::Windows;
use crate::hw::work_ring::WorkRing;
use crate::os::cpu::unlikely;
use crate::os::error::Refusal;
use crate::os::heap::View;

pub struct SendSetup {
    /// With room for `depth` of the largest WQEs that `caps` allows.
    pub ring: WorkRing,
    pub depth: u16,
    /// What the NIC calls the queue.
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal16Data>,
    pub windows: Windows,
    pub caps: SendCaps,
    pub dpm: DpmLimits,
    /// Whether it takes the `ibv_wr_*` calls.
    pub is_extended: bool,
    pub tally: Option<Tally>,
}

/// The end of the queue, where the next request goes.
#[derive(Clone, Copy, Default)]
pub(super) struct Tail {
    pub index: Index,
    /// The end of the latest request that asked for a CQE.
    pub last_signal: Index,
    /// The size of the latest WQE, in a whole word for the same reason as an [`Index`].
    pub last_size: u32,
}

/// The fields are in the order of their use, so that a post touches few cache lines.
#[repr(C)]
pub struct SendQueue {
    pub(super) ledger: Ledger<SendEntry>,
    pub(super) tail: Tail,
    icid: Le16,
    /// The most requests that it may hold: its depth, or 0 while the QP's state takes no sends.
    pub(super) limit: u16,
    pub(super) ring: WorkRing,
    pub(super) encoding: Encoding,
    pub(super) doorbell: Doorbell<RdmaPwmVal16Data>,
    pub(super) tally: Option<Tally>,
    pub(super) bursts: Bursts,
    pub(super) idle: IdleWatch,
    windows: Windows,
    depth: u16,
}

impl SendQueue {
    /// Posts one request, by the fastest doorbell that it can take.
    #[inline(always)]
    pub fn post(&mut self, request: Request) -> Result<(), Refusal> {
        // Check. Nothing has changed yet, so a refusal has nothing to undo.
        let (ledger, tail) = (self.ledger.view(), self.tail);
        let mut wqe = Wqe::new(request, &self.encoding)?;
        ledger.check_room(tail.index, self.limit)?;

        // Is the queue idle? If no CQE is on its way to tell the next post, ask for one.
        let activity = match self.bursts.can_carry(&wqe) {
            true => self.idle.activity(tail.index, tail.last_signal, &ledger),
            false => Activity::Busy,
        };
        if activity != Activity::Busy && !wqe.is_signaled() && self.idle.take_credit(&ledger) {
            wqe.add_signal();
        }

        // Write the WQE. Even a burst needs it, as the NIC reads the ring if it aborts one.
        self.tail = write(&wqe, tail, &ledger, &mut self.ring);
        ledger.posted.set(tail.index.next());

        // Ring.
        let is_idle = activity == Activity::Idle;
        let is_burst = is_idle && self.burst(&wqe, tail);
        if !is_burst {
            self.ring_doorbell(tail.index.next());
        }

        if let Some(tally) = &mut self.tally {
            unlikely();
            let send = self.ledger.view().entry(self.tail.index.previous()).summary();
            tally.add(Count::SignalsAdded, send.has(Mark::AddedSignal).into());
            count_if_small(tally, send, &self.encoding);
            match is_burst {
                true => count_burst(tally, wqe.is_inline()),
                false => count_doorbell(
                    tally,
                    self.bursts.why_not(wqe.is_inline(), send.length(), is_idle),
                    1,
                ),
            }
        }
        Ok(())
    }

    /// Sends the request that was written at `before`. False if no window was free for it.
    #[inline(always)]
    pub(super) fn burst(&mut self, wqe: &Wqe, before: Tail) -> bool {
        let word = self.doorbell_word(before.index.next());
        let Some(window) = self.windows.open() else { return false };
        self.doorbell.burst(
            window,
            word,
            #[inline(always)]
            |burst| self.bursts.write(burst, wqe, word, before.last_size as u8),
        );
        true
    }

    /// Tells the NIC of the requests before `end`.
    #[inline(always)]
    pub(super) fn ring_doorbell(&mut self, end: Index) {
        self.doorbell.ring(self.doorbell_word(end));
    }

    #[inline(always)]
    fn doorbell_word(&self, end: Index) -> RdmaPwmVal16Data {
        RdmaPwmVal16Data { icid: self.icid, value: end.get().into() }
    }

    /// With many QPs, the ring and the recovery record both miss the cache. This overlaps the misses.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.ring.prefetch();
        self.doorbell.prefetch_record();
    }
}

/// What control verbs do.
impl SendQueue {
    /// It starts closed.
    pub(super) fn new(setup: SendSetup, ledger: Ledger<SendEntry>, idle: IdleWatch) -> Self {
        let SendSetup { ring, depth, doorbell, windows, caps, dpm, tally, .. } = setup;
        let mut queue = Self {
            ledger,
            tail: Tail::default(),
            icid: setup.icid.into(),
            limit: 0,
            ring,
            encoding: Encoding::new(caps),
            doorbell,
            tally,
            bursts: Bursts::new(dpm, caps),
            idle,
            windows,
            depth,
        };
        queue.restart();
        queue
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.limit = if is_open { self.depth } else { 0 };
    }

    /// Starts again from nothing, as the firmware does after RESET. It is then closed.
    pub(super) fn restart(&mut self) {
        self.ledger.restart();
        self.idle.restart();
        (self.tail, self.limit) = (Tail::default(), 0);
        self.ring.seek(0);
        self.doorbell.record(self.doorbell_word(self.tail.index));
    }
}

/// Puts a request in the ledger and the ring at `tail`, and returns the new tail. Neither a poller
/// nor the NIC knows of it yet.
#[inline(always)]
pub(super) fn write(
    wqe: &Wqe,
    tail: Tail,
    ledger: &View<Indices, SendEntry>,
    ring: &mut WorkRing,
) -> Tail {
    let Tail { index, last_signal, last_size } = tail;
    ledger.entry(index).set(wqe.wr_id, wqe.summary(last_signal));
    ring.append(
        #[inline(always)]
        |ring| wqe.write_to(ring, last_size as u8),
    );
    let last_signal = if wqe.is_signaled() { index.next() } else { last_signal };
    Tail { index: index.next(), last_signal, last_size: wqe.size().into() }
}

#[inline(always)]
pub(super) fn count_burst(tally: &mut Tally, is_inline: bool) {
    tally.add(if is_inline { Count::Edpm } else { Count::Ldpm }, 1);
}

#[inline(always)]
pub(super) fn count_doorbell(tally: &mut Tally, reason: Count, sends: u16) {
    tally.add(reason, sends.into());
    tally.add(Count::SqDoorbells, 1);
}

#[inline(always)]
pub(super) fn count_if_small(tally: &mut Tally, send: Summary, encoding: &Encoding) {
    if send.has(Mark::NotInline) && send.length() <= encoding.max_inline.into() {
        tally.add(Count::SmallNotInline, 1);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::example::{Example, Rung, inline_send, unsignaled};
    use crate::os::error::Refusal;

    #[test]
    fn a_send_bursts_if_the_queue_is_idle() {
        let mut qp = Example::new();
        assert_eq!(qp.post(inline_send(1, b"ping")), Ok(Rung::Burst { index: 1 }));
        // The NIC may still be working on the first.
        assert_eq!(qp.post(inline_send(2, b"ping")), Ok(Rung::Doorbell { index: 2 }));
        qp.nic_finishes_sends(2);
        assert_eq!(qp.poll(), [1, 2]);
        assert_eq!(qp.post(inline_send(3, b"ping")), Ok(Rung::Burst { index: 3 }));
    }

    #[test]
    fn a_cqe_that_nobody_has_polled_shows_it_idle_too() {
        let mut qp = Example::new();
        qp.post(inline_send(1, b"ping")).unwrap();
        qp.nic_finishes_sends(1);
        assert_eq!(qp.post(inline_send(2, b"ping")), Ok(Rung::Burst { index: 2 }));
        assert_eq!(qp.poll(), [1]);
    }

    #[test]
    fn an_unsignaled_send_gets_a_signal_that_the_program_never_sees() {
        let mut qp = Example::new();
        qp.post(unsignaled(inline_send(1, b"ping"))).unwrap();
        assert!(qp.first_wqe().flags.comp_flg());
        qp.nic_finishes_sends(1);
        assert_eq!(qp.poll(), [0_u64; 0]);
        assert_eq!(qp.post(inline_send(2, b"ping")), Ok(Rung::Burst { index: 2 }));
    }

    #[test]
    fn a_full_queue_refuses_until_a_poll_makes_room() {
        let mut qp = Example::new();
        (1..=Example::DEPTH).for_each(|id| _ = qp.post(inline_send(id.into(), b"")).unwrap());
        qp.nic_finishes_sends(1);
        assert_eq!(qp.post(inline_send(99, b"")), Err(Refusal::Full));
        assert_eq!(qp.poll(), [1]);
        assert!(qp.post(inline_send(99, b"")).is_ok());
    }
}
