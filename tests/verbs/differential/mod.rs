//! The same seeded requests through each provider, in separate processes, must show the NIC the
//! same bytes. docs/differences.md lists what may differ.

mod compare;
mod stale;
mod stream;

use std::collections::BTreeSet;

use compare::Seen;
use qedr_emu_api::{Record, RecordKind};
use qedr_hsi::RdmaSqCommonWqe;
use stale::Stale;
use stream::Stream;
use zerocopy::FromBytes;

use crate::support::*;

/// Holds both of our doorbell modes and both of our interfaces to stock. Gives what stock showed.
fn compare(flags: &[&str], transport: Transport, requests: u64) -> Seen {
    let body = Body::new(Stream::run);
    let run = |emulated: Emulated, modern| {
        Seen::new(
            emulated.flags(flags).recorded().call(&body, Stream { transport, modern, requests }),
        )
    };

    let mut stock = run(on(Provider::Stock), false);
    stock.replace_stale_bytes();
    run(like_stock(), false).assert_identical(&stock);
    for modern in [false, true] {
        let mut default = run(ours(), modern);
        let added = default.assert_only_planned_differences(&stock);
        assert_eq!(added > 0, paths(&stock)[1], "a signal is added only for the sake of a burst");
        // Only stock repeats an arming after each poll.
        let (armed, stocks) = (default.armed_doorbells(), stock.armed_doorbells());
        assert!((1..=stocks).contains(&armed), "{armed} doorbells armed a CQ, of stock's {stocks}");
    }
    stock
}

fn header(wqe: &Record) -> RdmaSqCommonWqe {
    RdmaSqCommonWqe::read_from_prefix(&wqe.bytes).unwrap().0
}

fn paths(seen: &Seen) -> [bool; 3] {
    let kinds = [RecordKind::Edpm, RecordKind::Ldpm, RecordKind::SqDoorbell];
    kinds.map(|kind| seen.of_kind(kind).next().is_some())
}

#[test]
fn rc_past_the_wrap_of_its_counters() {
    let stock = compare(&[], Transport::Rc, 66_000);
    let wqes = || stock.of_kind(RecordKind::SqWqe);
    assert!(wqes().count() > 65_536);
    assert_eq!(paths(&stock), [true; 3]);

    let wraps = |wqe: &&Record| wqe.offset as usize + wqe.bytes.len() > stock.summary.sq_ring_bytes;
    let splits: BTreeSet<_> = wqes().filter(wraps).map(|wqe| wqe.offset).collect();
    assert_eq!(splits.len(), 17, "the ring must end after each element of the largest WQE");

    let inline = wqes().map(header).filter(|wqe| wqe.flags.inline_flg());
    let lengths: BTreeSet<_> = inline.map(|wqe| wqe.length.get()).collect();
    assert_eq!(lengths, (1..=256).collect());

    let in_sq = Stale::ALL.into_iter().filter(|field| *field != Stale::SrqHeaderPadding);
    assert_eq!(stock.stale, in_sq.collect(), "only bytes that really are stale may be excused");
}

#[test]
fn srq() {
    let stock = compare(&[], Transport::Srq, 2000);
    assert!(stock.of_kind(RecordKind::SrqWqe).count() > 1000);
    assert!(stock.stale.contains(&Stale::SrqHeaderPadding));
}

#[test]
fn xrc() {
    let stock = compare(&[], Transport::Xrc, 2000);
    assert!(stock.of_kind(RecordKind::SrqWqe).count() > 500);
    assert_eq!(paths(&stock), [false, true, true]);
}

#[test]
fn iwarp() {
    let stock = compare(&["--iwarp"], Transport::Rc, 2000);
    let count = |kind| stock.of_kind(kind).count();
    assert_eq!(paths(&stock), [false, true, true]);
    assert_eq!(count(RecordKind::RqDoorbell2), count(RecordKind::RqWqe));
}

#[test]
fn edpm_that_asks_for_an_ack_only_when_signalled() {
    assert_eq!(paths(&compare(&["--kernel", "no-edpm-mode"], Transport::Rc, 2000)), [true; 3]);
}

#[test]
fn the_oldest_kernel() {
    let flags = ["--kernel", "write-only,no-recovery,no-dpm-sizes"];
    assert_eq!(paths(&compare(&flags, Transport::Rc, 2000)), [true; 3]);
}

#[test]
fn dpm_off() {
    assert_eq!(paths(&compare(&["--kernel", "no-dpm"], Transport::Rc, 2000)), [false, false, true]);
}

#[test]
fn error_completions() {
    let body = Body::new(|()| stream::failures());
    let mut stock = Seen::new(on(Provider::Stock).recorded().call(&body, ()));
    stock.replace_stale_bytes();
    Seen::new(like_stock().recorded().call(&body, ())).assert_identical(&stock);
}
