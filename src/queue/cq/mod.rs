//! The completion queue.
//!
//! | Party | May | May wait for |
//! |---|---|---|
//! | A poll | Hold `state`, which owns the head, the table of queues and the backlog | Another poll, an arming, or one short step of a control verb |
//! | An arming, or an event | Hold the doorbell | The same |
//! | A post | Only read the ring, the head and the arming. Rarely, take credits from the pool | Nothing |
//! | A control verb | Seize `state`, and make its change before it returns | A call that is under way, never the program |
//!
//! **Lock order:** a QP's control mutex, then its SQ or RQ or the CQ's `state`, then the doorbell.
//! Nothing holds a queue and a CQ at once, but a program that has a batch or a poll open.
//!
//! **Invariants:**
//!
//! 1. The ring is the NIC's, and is only read. It is consumed from the head alone.
//! 2. Its slots are the program's depth, the slack, the credits, and one that the NIC leaves free.
//! 3. A poster gets a request's slot or a signal's credit back only while the NIC lacks news of at
//!    most `slack` consumed CQEs. So a program that keeps within the depth cannot overflow the ring.
//! 4. The head is published before the NIC hears of it. So a CQE that the head has not passed, when
//!    a poster looks again, was whole when the poster read it.
//! 5. The backlog has only CQEs of attached queues, all older than those in the ring.
//! 6. A signal is added only when no earlier CQE of its queue is still to come. So its CQE stands for
//!    no completion of the program's, even if the NIC merges CQEs.

mod arming;
mod backlog;
mod binding;
mod completion;
mod credits;
mod decode;
mod doorbell;
mod fast_poll;
mod look_ahead;
mod output;
mod slow_poll;
mod state;
mod table;

use qedr_hsi::RdmaPwmVal32Data;

pub(super) use self::binding::CqBinding;
use self::credits::SignalCredits;
use self::doorbell::CqDoorbell;
use self::fast_poll::fast_poll;
pub(super) use self::look_ahead::LookAhead;
pub use self::output::{Output, Single};
use self::slow_poll::SlowPoll;
use self::state::CqShared;
pub use self::state::CqState;
pub(super) use self::table::Queue;
use crate::counts::tally::Tally;
use crate::hw::cq_ring::{CqRing, Position, Run};
use crate::hw::doorbell::Doorbell;
use crate::os::cpu::atomic::Ordering::Relaxed;
use crate::os::cpu::atomic::{AtomicU32, AtomicUsize};
use crate::os::cpu::prefetch;
use crate::os::error::Result;
use crate::os::heap::Shared;
use crate::os::lock::{Lock, LockMode};

const LEAST_SPARE: u32 = 128;
const MOST_SPARE: u32 = 1024;

/// The slots that a CQ of `depth` would like beyond it.
pub fn spare_slots(depth: u32) -> u32 {
    depth.clamp(LEAST_SPARE, MOST_SPARE)
}

pub struct CqSetup {
    pub ring: CqRing,
    /// Slots beyond those that the program is promised.
    pub spare: u32,
    pub icid: u16,
    pub doorbell: Doorbell<RdmaPwmVal32Data>,
    pub has_channel: bool,
    pub stock_doorbells: bool,
    pub pollers: LockMode,
    pub tally: Option<Tally>,
}

/// The lock has cache lines of its own, so that posters on other CPUs do not slow a poll.
#[repr(C, align(64))]
pub struct CompletionQueue {
    pub state: Lock<CqState>,
    shared: Aligned<CqShared>,
    spare: u32,
}

#[repr(align(64))]
struct Aligned<T>(T);

impl<T> std::ops::Deref for Aligned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl CompletionQueue {
    pub fn new(setup: CqSetup) -> Result<Shared<Self>> {
        let CqSetup { ring, spare, icid, doorbell, has_channel, stock_doorbells, pollers, .. } =
            setup;
        // A CQ doorbell for every 32 CQEs costs little, so most spare slots go to added signals.
        let slack = (spare / 8).max(32).min(spare / 2);
        let mut quiet = Run::new(&ring);
        quiet.aim(Position::START, slack);
        let state = CqState {
            quiet,
            table: Default::default(),
            reported: 0,
            backlog: Default::default(),
            tally: setup.tally,
        };
        let shared = CqShared {
            ring,
            arming: AtomicU32::new(0),
            next_reply_cqe: AtomicUsize::new(0),
            credits: SignalCredits::new((spare - slack) as u16),
            slack,
            has_channel,
            stock_doorbells,
            doorbell: Lock::new(
                CqDoorbell::new(doorbell, icid, stock_doorbells),
                LockMode::any_thread(),
            ),
        };
        Shared::new(Self { state: Lock::new(state, pollers), shared: Aligned(shared), spare })
    }

    /// How many CQEs may wait to be polled.
    pub fn depth(&self) -> u32 {
        self.shared.ring.slots() - 1 - self.spare
    }

    /// At least this many of the program's CQEs are waiting.
    pub fn waiting(&self) -> u32 {
        let (state, CqShared { ring, credits, .. }) = (self.state.seize(), &*self.shared);
        let in_ring = ring.count(ring.end_of_written()).wrapping_sub(ring.count(ring.head()));
        (state.backlog.len() + in_ring).saturating_sub(credits.granted().into())
    }

    /// Takes no lock.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.shared.ring.is_empty()
    }

    /// A CQE that the NIC wrote is not in the cache. Before a poll's lock, this lets the miss for the
    /// reply's look ahead overlap the poll's own.
    #[inline(always)]
    pub fn prefetch_for_reply(&self) {
        let address = self.shared.next_reply_cqe.load(Relaxed);
        if address != 0 {
            prefetch(address as *const u8);
        }
    }

    pub fn lock_and_poll(&self, output: &mut impl Output) {
        match self.state.lock_unless_open() {
            Some(mut state) => self.poll(&mut state, output),
            // The program may never end that extended poll: it could be this very thread's.
            None => self.poll(&mut self.state.seize(), output),
        }
    }

    /// Fills `output` until it or the CQ runs out.
    pub fn poll(&self, state: &mut CqState, output: &mut impl Output) {
        if !self.start_poll(state, output) {
            self.finish_poll(state, output);
        }
    }

    /// Fills `output` until it or the CQ runs out, as far as that needs no call. If this returns
    /// false, [`finish_poll`](Self::finish_poll) must follow.
    #[inline(always)]
    pub fn start_poll(&self, state: &mut CqState, output: &mut impl Output) -> bool {
        fast_poll::<false>(&self.shared, state, output)
    }

    #[inline(never)]
    pub fn finish_poll(&self, state: &mut CqState, output: &mut impl Output) {
        let cq = &*self.shared;
        // Most often the slack has run out, and a doorbell is all that the fast poll needs.
        if state.quiet.is_over() {
            state.report(cq);
        }
        while !fast_poll::<true>(cq, state, output) {
            let mut poll = SlowPoll::new(cq, state);
            loop {
                if output.is_full() || !poll.step::<true>(output) {
                    return;
                }
                if poll.may_hurry() {
                    break;
                }
            }
        }
    }

    pub fn arm(&self, solicited_only: bool) {
        let cq = &*self.shared;
        // An added signal in the ring would raise the event at once.
        if cq.credits.granted() > 0 && !self.is_sleeper() {
            self.skip_hidden_cqes();
        }
        cq.with_doorbell(|doorbell| doorbell.arm(&cq.ring, solicited_only));
    }

    /// The program has read an event of this CQ's.
    pub fn read_event(&self) {
        let cq = &*self.shared;
        let at_risk = cq.with_doorbell(|doorbell| {
            let at_risk = doorbell.arming.at_risk(cq.credits.granted() > 0);
            doorbell.read_event(&cq.ring);
            at_risk
        });
        // If the event was for a CQE that the program never sees, its own must still raise one.
        if let Some(solicited_only) = at_risk {
            self.skip_hidden_cqes();
            if self.is_empty() {
                self.arm(solicited_only);
            }
        }
    }

    /// Makes this CQ, which has no queues yet, as armed and as slept on as `other`.
    pub fn copy_arming(&self, other: &Self) {
        if other.is_sleeper() {
            self.read_event();
        }
        let pending = other.shared.with_doorbell(|doorbell| doorbell.arming.pending());
        pending.inspect(|solicited_only| self.arm(*solicited_only));
    }

    fn is_sleeper(&self) -> bool {
        self.shared.with_doorbell(|doorbell| doorbell.arming.is_sleeper())
    }

    /// Any thread may get here, and at any time, so it enters as a control verb.
    fn skip_hidden_cqes(&self) {
        if !self.is_empty() {
            let mut state = self.state.seize();
            let mut poll = SlowPoll::new(&self.shared, &mut state);
            (0..MOST_SPARE).take_while(|_| poll.skip()).count();
        }
    }
}
