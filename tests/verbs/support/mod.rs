//! What the tests share: connected QPs, checked traffic, and the NIC's side of a CQ.

mod allocator;
mod armings;
mod failure;
mod holding;
mod open_poll;
mod pair;
mod traffic;

use std::io;
use std::time::Duration;

pub use allocator::{allocations, fail_allocation};
pub use armings::{WakeUps, wake_ups_on_both};
pub use failure::Failure;
pub use holding::{Activity, Hold, Watched, at_each_instruction, for_each_hold};
pub use open_poll::OpenPoll;
pub use pair::{Connection, End, Host, Pair, Setup, Transport};
pub use qedr_client::sys::*;
pub use qedr_client::*;
use qedr_emu_api::Counters;
pub use qedr_tests::compile::compile;
pub use qedr_tests::{
    Body, CqRing, Cqe, Emulated, PATIENCE, Provider, doorbell_page, instructions_of, nowhere,
    qp_info, recovery_record, step_through, wait_until,
};
pub use traffic::{Kind, Plan, Traffic};

/// How long to wait for something that must not happen.
pub const A_MOMENT: Duration = Duration::from_millis(50);

/// Two NICs, because EDPM is not used in loopback.
pub fn on(provider: Provider) -> Emulated {
    Emulated::new(provider).nics(2)
}

pub fn ours() -> Emulated {
    on(Provider::Ours)
}

/// As [`ours`], without the differences that are only for speed.
pub fn like_stock() -> Emulated {
    ours().env("QEDR_RS_DOORBELLS", "stock")
}

/// As [`ours`], but nothing executes and the test writes the CQEs.
pub fn inert() -> Emulated {
    ours().flags(["--inert"])
}

/// `run --stats` has the provider keep counts, which takes it off the paths that programs get.
pub fn uncounted(emulated: Emulated) -> Emulated {
    emulated.under(["env", "-u", "QEDR_RS_STATS", "-u", "QEDR_RS_STATS_DIR"])
}

/// Runs a body on each provider. Passing on stock shows that the test and the emulator are right.
#[track_caller]
pub fn on_both(flags: &[&str], body: impl Fn()) {
    for provider in Provider::BOTH {
        on(provider).flags(flags).test(&body);
    }
}

pub fn counters() -> Counters {
    qedr_emu_api::counters().unwrap()
}

/// How sends reached the NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paths {
    pub edpm: u64,
    pub ldpm: u64,
    pub plain: u64,
}

impl Paths {
    pub const NONE: Self = Self { edpm: 0, ldpm: 0, plain: 0 };
    pub const EDPM: Self = Self { edpm: 1, ..Self::NONE };
    pub const LDPM: Self = Self { ldpm: 1, ..Self::NONE };
    pub const PLAIN: Self = Self { plain: 1, ..Self::NONE };

    pub fn taken_by(action: impl FnOnce()) -> Self {
        let before = counters();
        action();
        let after = counters();
        Self {
            edpm: after.edpm - before.edpm,
            ldpm: after.ldpm - before.ldpm,
            plain: after.sq_doorbells - before.sq_doorbells,
        }
    }
}

/// The error code of a verb that must fail.
#[track_caller]
pub fn code<T>(result: io::Result<T>) -> i32 {
    result.err().expect("the verb must fail").raw_os_error().expect("an error code")
}

pub fn refused(code: i32, index: usize) -> Result<(), PostError> {
    Err(PostError { code, index: Some(index) })
}

pub fn ids(completions: &[Completion]) -> Vec<u64> {
    completions.iter().map(|completion| completion.id).collect()
}

pub fn statuses(completions: &[Completion]) -> Vec<(u64, ibv_wc_status)> {
    completions.iter().map(|completion| (completion.id, completion.status)).collect()
}

/// One poll, through the newest interface that the CQ has.
pub fn poll(cq: &Cq, at_most: usize) -> Vec<Completion> {
    if cq.raw_ex().is_some() { cq.poll_ex(at_most) } else { cq.poll(at_most) }.unwrap()
}

/// Polls `step` at a time until a poll gives nothing.
pub fn poll_all(cq: &Cq, step: usize) -> Vec<Completion> {
    std::iter::repeat_with(|| poll(cq, step))
        .take_while(|some| !some.is_empty())
        .flatten()
        .collect()
}

#[track_caller]
pub fn take(cq: &Cq, count: usize) -> Vec<Completion> {
    let mut all = Vec::new();
    wait_until(|| {
        all.extend(poll(cq, count - all.len()));
        all.len() == count
    });
    all
}
