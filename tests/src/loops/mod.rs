//! The loops that real programs run, on a scripted NIC. The benchmark times them, and a test holds
//! their instruction counts.

mod counting;
mod program;

pub use counting::Counts;
pub use program::{Probe, Program, Verb};

/// Of each SQ, RQ and CQ.
pub const DEPTH: u32 = 256;
pub const MESSAGE_BYTES: usize = 24;
/// The completions that a poll asks for.
pub const POLL_ENTRIES: usize = 16;

/// What the program posts for each message. All but reads are inline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Send,
    Write,
    WriteWithImm,
    Read,
}

/// Where the receives complete that the program answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    /// The traffic goes one way.
    None,
    OnSendCq,
    OnOwnCq,
}

/// For each message the program polls, posts a request, and posts again any receive that it took.
#[derive(Clone, Copy, Debug)]
pub struct Loop {
    /// One word, for filters and for tables of limits.
    pub name: &'static str,
    pub description: &'static str,
    pub request: Request,
    pub receives: Receives,
    /// QPs that share the CQ and take turns.
    pub peers: u64,
    /// Each QP signals one request in this many.
    pub signal_every: u64,
    /// Messages from one poll of the send CQ to the next.
    pub poll_every: u64,
    /// Requests that the NIC has yet to finish when the next is posted.
    pub lag: u64,
}

const RPC: Loop = Loop {
    name: "rpc-signalled",
    description: "RPC, all signalled",
    request: Request::Send,
    receives: Receives::OnSendCq,
    peers: 1,
    signal_every: 1,
    poll_every: 1,
    lag: 0,
};

const TWO_CQS: Loop = Loop {
    name: "rpc-two-cqs",
    description: "RPC, 1 in 64 signalled, a CQ for each direction",
    receives: Receives::OnOwnCq,
    signal_every: 64,
    ..RPC
};

const WRITES: Loop = Loop {
    name: "writes-unsignalled",
    description: "Writes, 1 in 64 signalled, polled after 64",
    request: Request::Write,
    receives: Receives::None,
    signal_every: 64,
    poll_every: 64,
    ..RPC
};

/// The first this many of [`ALL`] are those that the speed targets are set for.
pub const MAIN: usize = 8;

pub const ALL: [Loop; 10] = [
    RPC,
    Loop {
        name: "rpc-unsignalled",
        description: "RPC, 1 in 64 signalled",
        signal_every: 64,
        ..RPC
    },
    TWO_CQS,
    Loop {
        name: "server",
        description: "A server with 8 peers on one CQ, 1 in 16 signalled",
        peers: 8,
        signal_every: 16,
        ..RPC
    },
    WRITES,
    Loop {
        name: "writes-signalled",
        description: "Writes, all signalled, polled after 64",
        signal_every: 1,
        ..WRITES
    },
    Loop {
        name: "reads",
        description: "Reads, one at a time",
        request: Request::Read,
        receives: Receives::None,
        ..RPC
    },
    Loop {
        name: "stream",
        description: "A stream that the NIC trails by 100",
        request: Request::Send,
        lag: 100,
        ..WRITES
    },
    Loop {
        name: "writes-immediate",
        description: "Writes with immediate data, 1 in 64 signalled",
        request: Request::WriteWithImm,
        ..WRITES
    },
    Loop {
        name: "rpc-seldom-polled",
        description: "RPC, 1 in 64 signalled, the send CQ polled after 64",
        poll_every: 64,
        ..TWO_CQS
    },
];
