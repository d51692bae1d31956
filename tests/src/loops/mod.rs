//! The loops that real programs run, on a scripted NIC. The benchmark times them, and a test holds
//! their instruction counts.

mod counting;
mod program;
mod shapes;
mod verbs;

pub use counting::Counts;
pub use program::Program;
pub use shapes::{PROGRAMS, VARIED, WAKE_UPS};
pub use verbs::{Probe, Verb};

use qedr_client::Op;

/// Of each SQ, RQ and SRQ, and of most CQs.
pub const DEPTH: u32 = 256;
/// Of each message that arrives, and of the sends of the simplest loops.
pub const MESSAGE_BYTES: usize = 24;
/// The completions that a poll asks for.
pub const POLL_ENTRIES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub op: Op,
    /// The bytes in each SGE.
    pub sges: &'static [usize],
    pub is_inline: bool,
}

/// Where the receives complete that the program answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    /// The traffic goes one way.
    None,
    OnSendCq,
    OnOwnCq,
}

/// In each round the program polls. Then, for each message of the round, it posts its requests and
/// posts again any receive that it took.
#[derive(Clone, Copy, Debug)]
pub struct Loop {
    /// One word, for filters and for tables of limits.
    pub name: &'static str,
    pub description: &'static str,
    /// The list that is posted for each message. Only its last request is ever signalled.
    pub requests: &'static [Request],
    /// Each QP signals one list in this many.
    pub signal_every: u64,
    /// QPs that share the CQs and take turns.
    pub peers: u64,
    pub receives: Receives,
    /// Whether each QP takes its receives from an SRQ of its own.
    pub has_srqs: bool,
    /// Receives are posted again in lists of this many.
    pub refill: u64,
    pub cq_depth: u32,
    pub messages_in_a_round: u64,
    /// Rounds from one poll of the send CQ to the next.
    pub poll_every: u64,
    /// Whether each round starts with an event and an arming, and ends with an empty poll.
    pub sleeps: bool,
    /// Messages that the NIC has yet to finish when a round starts.
    pub lag: u64,
}

impl Loop {
    pub fn all() -> impl Iterator<Item = Self> {
        [PROGRAMS, VARIED, WAKE_UPS].into_iter().flatten().copied()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|shape| shape.name == name)
    }

    pub fn has_reply(&self) -> bool {
        self.receives != Receives::None
    }

    /// A loop without requests measures only a wake-up, and not the posting of its receives.
    pub fn is_wake_up(&self) -> bool {
        self.requests.is_empty()
    }

    /// The messages after which the signals, refills and polls repeat. Each of their intervals is a
    /// power of two, so the longest is a multiple of the others.
    pub fn period(&self) -> u64 {
        (self.signal_every.max(self.refill) * self.peers)
            .max(self.poll_every * self.messages_in_a_round)
    }

    /// What a total over `rounds` is divided by: figures are for one message, or for one wake-up.
    pub fn units_in(&self, rounds: u64) -> f64 {
        (rounds * if self.is_wake_up() { 1 } else { self.messages_in_a_round }) as f64
    }
}
