//! Every loop, as data.

use qedr_client::Op::{self, *};

use super::{DEPTH, Loop, MESSAGE_BYTES, Receives, Request};
use crate::scripted::NO_MEMORY;

const WRITE: Op = Write(NO_MEMORY);
const WRITE_WITH_IMM: Op = WriteWithImm(NO_MEMORY, 7);
const READ: Op = Read(NO_MEMORY);

const fn inline(op: Op, sges: &'static [usize]) -> Request {
    Request { op, sges, is_inline: true }
}

/// A request whose data the NIC reads from registered memory.
const fn gathered(op: Op, sges: &'static [usize]) -> Request {
    Request { op, sges, is_inline: false }
}

/// A loop with a name and a description, which is like another but for some fields.
macro_rules! shape {
    ($name:literal, $description:literal, $like:ident $(, $field:ident: $value:expr)*) => {
        Loop { name: $name, description: $description, $($field: $value,)* ..$like }
    };
}

const RPC: Loop = Loop {
    name: "rpc-signalled",
    description: "RPC, all signalled",
    requests: &[inline(Send, &[MESSAGE_BYTES])],
    signal_every: 1,
    peers: 1,
    receives: Receives::OnSendCq,
    has_srqs: false,
    refill: 1,
    cq_depth: DEPTH,
    messages_in_a_round: 1,
    poll_every: 1,
    sleeps: false,
    lag: 0,
};
const TWO_CQS: Loop = Loop { receives: Receives::OnOwnCq, signal_every: 64, ..RPC };
const UCX: Loop = Loop { has_srqs: true, refill: 16, ..TWO_CQS };
const ONE_WAY: Loop = Loop { receives: Receives::None, ..RPC };
const WRITES: Loop = Loop {
    requests: &[inline(WRITE, &[MESSAGE_BYTES])],
    signal_every: 64,
    poll_every: 64,
    ..ONE_WAY
};
const WAKE_UP: Loop = Loop { requests: &[], sleeps: true, ..RPC };

/// What real programs do.
pub const PROGRAMS: &[Loop] = &[
    RPC,
    shape!("rpc-unsignalled", "RPC, 1 in 64 signalled", RPC, signal_every: 64),
    shape!("rpc-two-cqs", "RPC, 1 in 64 signalled, a CQ for each direction", TWO_CQS),
    shape!("rpc-seldom-polled", "The same, with the send CQ polled after 64", TWO_CQS,
        poll_every: 64),
    shape!("server", "A server with 8 peers on one CQ, 1 in 16 signalled", RPC,
        peers: 8, signal_every: 16),
    shape!("writes-unsignalled", "Writes, 1 in 64 signalled, polled after 64", WRITES),
    shape!("writes-signalled", "Writes, all signalled, polled after 64", WRITES, signal_every: 1),
    shape!("writes-immediate", "Writes with immediate data, 1 in 64 signalled", WRITES,
        requests: &[inline(WRITE_WITH_IMM, &[MESSAGE_BYTES])]),
    shape!("reads", "Reads, one at a time", ONE_WAY, requests: &[gathered(READ, &[MESSAGE_BYTES])]),
    shape!("stream", "A stream that the NIC trails by 100", WRITES,
        requests: RPC.requests, lag: 100),
    shape!("ucx-short", "UCX's short message: 9 and 8 bytes inline, two CQs, an SRQ", UCX,
        requests: &[inline(Send, &[9, 8])]),
    shape!("ucx-bcopy", "UCX's buffered message: the same with 200 bytes not inline", UCX,
        requests: &[gathered(Send, &[200])]),
    shape!("ceph", "Ceph's event loop: 4 peers a wake-up, 100 bytes not inline, SRQs", RPC,
        requests: &[gathered(Send, &[100])], has_srqs: true,
        peers: 4, messages_in_a_round: 4, sleeps: true),
    shape!("valkey-gloo", "Valkey and Gloo: a wake-up a message, 3 SGEs and an immediate", RPC,
        requests: &[gathered(WRITE_WITH_IMM, &[16, 64, 20])], signal_every: 16, sleeps: true),
    shape!("spdk-initiator", "SPDK's NVMe command: 64 bytes not inline, signalled", RPC,
        requests: &[gathered(Send, &[64])]),
    shape!("spdk-target", "SPDK's reply to a read: a list of a 4 KiB write and a send", RPC,
        requests: &[gathered(WRITE, &[4096]), gathered(Send, &[16])]),
];

/// Other opcodes, sizes and lists, which show whether a gain holds beyond [`PROGRAMS`].
pub const VARIED: &[Loop] = &[
    shape!("inline-1", "RPC of 1 byte inline, 1 in 8 signalled", RPC,
        requests: &[inline(Send, &[1])], signal_every: 8),
    shape!("inline-256", "RPC of 256 bytes inline, signalled", RPC,
        requests: &[inline(Send, &[256])]),
    shape!("inline-3-sges", "RPC of 5, 70 and 38 bytes inline with an immediate, an SRQ", UCX,
        requests: &[inline(SendWithImm(7), &[5, 70, 38])]),
    shape!("inline-4-sges", "Writes of 4 SGEs inline, 1 in 64 signalled", WRITES,
        requests: &[inline(WRITE, &[3, 16, 31, 12])]),
    shape!("invalidate", "RPC of 2 SGEs that invalidates a key, a wake-up a message", TWO_CQS,
        requests: &[gathered(SendWithInv(0x100), &[76, 512])], signal_every: 4, sleeps: true),
    shape!("gather-reads", "Reads of 16 KiB into 4 SGEs", ONE_WAY,
        requests: &[gathered(READ, &[4096; 4])]),
    shape!("fetch-add", "Fetch and add, one at a time", ONE_WAY,
        requests: &[gathered(FetchAdd { target: NO_MEMORY, add: 1 }, &[8])]),
    shape!("compare-swap", "Compare and swap, then a write, in one list", ONE_WAY,
    requests: &[
        gathered(CompareSwap { target: NO_MEMORY, compare: 0, swap: 1 }, &[8]),
        inline(WRITE, &[48]),
    ]),
    shape!("list-8", "RPC whose reply is a list of 8 sends of 1 KiB, refilled in lists of 8", RPC,
        requests: &[gathered(Send, &[1024]); 8], refill: 8),
];

/// The event, the arming, a poll that finds completions and one that finds none.
pub const WAKE_UPS: &[Loop] = &[
    shape!("wake-up-64", "A CQ of 64, with one completion", WAKE_UP, cq_depth: 64),
    shape!("wake-up-1024", "A CQ of 1,024, with one completion", WAKE_UP, cq_depth: 1024),
    shape!("wake-up-16384", "A CQ of 16,384, with one completion", WAKE_UP, cq_depth: 16384),
    shape!("wake-up-crowd", "A CQ of 1,024, with 12 completions", WAKE_UP,
        cq_depth: 1024, messages_in_a_round: 12),
];
