//! The completion queue (CQ), where the NIC reports on the work queues.
//!
//! Any number of queues may share a CQ. Start at `poll.rs`. `table.rs` finds the queue that a CQE
//! is about, and `decode.rs` says what the CQE completes.
//!
//! Three kinds of thread use a CQ, and a poll and a post must never wait for each other. Programs
//! expect that, because it is true of the stock provider:
//!
//! | Who | May | May wait for |
//! |---|---|---|
//! | A poll, an arming or an event | Hold the lock | One another, or one short step of a control verb |
//! | A post | Only read the ring and its head, and ask for credits | Nothing |
//! | A control verb | Seize the lock, and make its change before it returns | A call that is under way |
//!
//! No verb holds a work queue's lock and a CQ's at once.
//!
//! The ring has slots for the program's depth, and one that the NIC leaves free. With the shortcuts
//! it also has *spare* slots, which serve two ends. Some are [credits](super::credits) for added
//! signals. The others are *slack*: that many CQEs may be consumed before the NIC is told.

mod backlog;
mod completion;
mod decode;
mod doorbell;
mod events;
mod mailbox;
mod poll;
mod table;

use qedr_hsi::RdmaPwmVal32Data;

pub(super) use self::backlog::{Backlog, Chunk};
pub(super) use self::completion::Completions;
pub(super) use self::decode::Decoded;
use self::doorbell::{CqDoorbell, SpareRegister};
use self::mailbox::Mailbox;
pub(super) use self::table::{Flush, Handle, Publish, Queue, Row, Table};
use super::credits::SignalCredits;
use crate::counts::tally::Tally;
use crate::hw::cq_ring::CqRing;
use crate::hw::doorbell::Doorbell;
use crate::os::cpu::atomic::AtomicBool;
use crate::os::cpu::atomic::Ordering::{Acquire, Release};
use crate::os::error::Result;
use crate::os::heap::Shared;
use crate::os::lock::{Lock, LockMode, Patience};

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
    pub has_shortcuts: bool,
    pub pollers: LockMode,
    pub tally: Option<Tally>,
}

/// The first cache line is what posts and empty polls read. The lock starts on the next one.
#[repr(C, align(64))]
pub struct CompletionQueue {
    pub(super) ring: CqRing,
    pub(super) credits: SignalCredits,
    welcomes_added_signals: AtomicBool,
    mailbox: Mailbox,
    pub(super) has_channel: bool,
    pub(super) has_shortcuts: bool,
    spare: u32,
    /// Tells it from every other CQ that the process has had.
    pub(super) serial: u64,
    _next_line: [CacheLine; 0],
    pub state: Lock<CqState>,
    spare_register: SpareRegister,
}

#[repr(align(64))]
struct CacheLine;

/// What a CQ's lock guards. Its holder also moves the ring's head.
#[repr(C)]
pub struct CqState {
    /// How many more CQEs polls may consume with no doorbell, and nothing else to see to.
    slack_left: i32,
    pub(super) doorbell: CqDoorbell,
    pub(super) table: Table,
    pub(super) backlog: Backlog,
}

impl CompletionQueue {
    pub fn new(setup: CqSetup) -> Result<Shared<Self>> {
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
        static SERIAL: AtomicU64 = AtomicU64::new(1);

        let CqSetup { ring, spare, icid, doorbell, has_channel, has_shortcuts, tally, .. } = setup;
        // A doorbell for every 32 CQEs costs little, so most spare slots go to added signals.
        let slack = (spare / 8).max(32).min(spare / 2);
        // Any thread may read an event, whatever the program has promised of its polls. It could
        // take the lock from plain stores only by a system call.
        let mode = if has_channel { LockMode::any_thread() } else { setup.pollers };
        let doorbell = CqDoorbell::new(doorbell, icid, &ring, slack, has_shortcuts);
        let spare_register = doorbell.spare_register();
        let state = CqState {
            slack_left: 0,
            doorbell,
            table: Table::new(tally),
            backlog: Backlog::default(),
        };
        Shared::new(Self {
            ring,
            credits: SignalCredits::new((spare - slack) as u16),
            welcomes_added_signals: AtomicBool::new(has_shortcuts),
            mailbox: Mailbox::closed(),
            has_channel,
            has_shortcuts,
            spare,
            serial: SERIAL.fetch_add(1, Relaxed),
            _next_line: [],
            state: Lock::new(state, mode),
            spare_register,
        })
    }

    /// How many CQEs may wait to be polled.
    pub fn depth(&self) -> u32 {
        self.ring.slots() - 1 - self.spare
    }

    /// At least this many of the program's CQEs are waiting.
    pub fn waiting(&self) -> Result<u32> {
        let state = self.state.seize(Patience::Long)?;
        let (ring, head) = (&self.ring, self.ring.head());
        let in_ring = ring.count(ring.end_of_written(head)).wrapping_sub(ring.count(head));
        let cqes = state.backlog.len() + in_ring;
        Ok(cqes.saturating_sub(self.credits.granted().into()))
    }

    /// Takes no lock.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }

    #[inline(always)]
    pub(super) fn welcomes_added_signals(&self) -> bool {
        self.welcomes_added_signals.load(Acquire)
    }

    #[inline(always)]
    fn welcome_added_signals(&self, is_welcome: bool) {
        self.welcomes_added_signals.store(is_welcome, Release);
    }
}
