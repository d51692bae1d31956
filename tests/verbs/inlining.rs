//! `QEDR_RS_INLINE=on`: small sends and writes are inline without the flag. `Traffic` checks the
//! data and the completions. `counts.rs` has the count of what the setting would give.

use qedr_emu_api::RecordKind;
use qedr_hsi::{MAX_INLINE_IWARP, MAX_INLINE_ROCE, RdmaSqCommonWqe};
use zerocopy::FromBytes;

use crate::support::*;

const VARIABLE: &str = "QEDR_RS_INLINE";

fn inlining() -> Emulated {
    uncounted(ours()).env(VARIABLE, "on")
}

/// A pair that posts lists, and one that posts batches.
fn both_interfaces() -> [Pair; 2] {
    [Setup::default(), Setup::modern()].map(Pair::with)
}

/// Each kind of send and write, with each length in each number of SGEs, and no inline flag.
fn unflagged(lengths: &[usize]) -> Vec<Plan> {
    let mut plans = Vec::new();
    for kind in Kind::ALL.into_iter().filter(|kind| kind.can_be_inline()) {
        for &length in lengths {
            plans.extend((1..=4).map(|sges| Plan { sges, ..Plan::new(kind, length) }));
        }
    }
    plans
}

#[track_caller]
fn assert_each_takes(paths: Paths, pair: &Pair, plans: &[Plan]) {
    let mut traffic = Traffic::new(pair, 29);
    for plan in plans {
        assert_eq!(traffic.exchange(*plan), paths, "{plan:?}");
    }
}

#[test]
fn a_lone_request_leaves_by_edpm_up_to_the_limit_and_no_further() {
    for emulated in [inlining(), inlining().env("QEDR_RS_DOORBELLS", "stock")] {
        emulated.test(|| {
            for pair in both_interfaces() {
                let fitting = unflagged(&[0, 1, 8, 9, 64, 129, 255, MAX_INLINE_ROCE]);
                assert_each_takes(Paths::EDPM, &pair, &fitting);
                assert_each_takes(Paths::LDPM, &pair, &unflagged(&[MAX_INLINE_ROCE + 1]));
            }
        });
    }
}

#[test]
fn it_is_off_by_default_and_when_turned_off() {
    let set_to = |value| ours().env(VARIABLE, value);
    for emulated in [ours(), set_to("off"), set_to(""), on(Provider::Stock).env(VARIABLE, "on")] {
        emulated.test(|| assert_each_takes(Paths::LDPM, &Pair::new(), &unflagged(&[8])));
    }
}

#[test]
fn a_list_or_a_batch_bursts_its_first_request_by_edpm() {
    inlining().test(|| {
        for pair in both_interfaces() {
            let mut traffic = Traffic::new(&pair, 30);
            for plans in unflagged(&[1, 64, MAX_INLINE_ROCE]).chunks(3) {
                let paths = Paths::taken_by(|| traffic.post(plans));
                assert_eq!(paths, Paths { edpm: 1, ..Paths::PLAIN }, "{plans:?}");
                traffic.finish();
            }
        }
    });
}

#[test]
fn each_request_of_a_list_or_a_batch_is_inline_only_if_it_may_be() {
    let body = Body::new(|(transport, modern): (Transport, bool)| {
        let pair = Pair::with(Setup { modern, ..Setup::of(transport) });
        let is_iwarp = pair.a.host.context.is_iwarp();
        let limit = if is_iwarp { MAX_INLINE_IWARP } else { MAX_INLINE_ROCE };
        let (mut traffic, mut expected) = (Traffic::new(&pair, 31), Vec::new());
        for list_length in 1..=48 {
            let plans = Vec::from_iter((0..list_length).map(|_| {
                let Plan { kind, flags, .. } = traffic.random_plan();
                let length = [1, 40, limit, limit + 1][traffic.rng.usize(..4)];
                let sges = if kind.is_atomic() { 1 } else { traffic.rng.usize(1..=4) };
                Plan { sges, ..Plan::new(kind, length).with(flags & !IBV_SEND_INLINE) }
            }));
            expected.extend(plans.iter().map(|plan| {
                plan.kind.can_be_inline()
                    && plan.length <= limit
                    && plan.flags & IBV_SEND_FENCE == 0
            }));
            traffic.post(&plans);
            traffic.finish();
        }
        expected
    });
    let kinds = [(&[][..], Transport::Rc), (&[], Transport::Xrc), (&["--iwarp"], Transport::Rc)];
    for (flags, transport) in kinds {
        for modern in [false, true] {
            let outcome = inlining().flags(flags).recorded().call(&body, (transport, modern));
            let wqes = outcome.records.iter().filter(|record| record.kind == RecordKind::SqWqe);
            let headers = wqes.map(|wqe| RdmaSqCommonWqe::read_from_prefix(&wqe.bytes).unwrap().0);
            let seen = Vec::from_iter(headers.map(|header| header.flags.inline_flg()));
            let expected = outcome.value();
            assert!(expected.contains(&true) && expected.contains(&false));
            assert_eq!(seen, expected, "{flags:?} {transport:?} {modern}");
        }
    }
}

#[test]
fn a_lone_read_atomic_or_fenced_request_is_left_alone() {
    inlining().test(|| {
        let fetches = [Kind::Read, Kind::CompareSwap, Kind::FetchAdd].map(|it| Plan::new(it, 8));
        let fenced = unflagged(&[8]).into_iter().map(|plan| plan.with(IBV_SEND_FENCE));
        let plans = Vec::from_iter(fenced.chain(fetches));
        both_interfaces().iter().for_each(|pair| assert_each_takes(Paths::LDPM, pair, &plans));
    });
}

/// Through the newest interface that `a` has.
fn post(pair: &Pair, requests: &[SendWr]) {
    match pair.a.qp.raw_ex() {
        Some(_) => pair.a.qp.post_batch(requests).unwrap(),
        None => pair.a.qp.post_send(requests).unwrap(),
    }
    assert!(take(&pair.a.send_cq, requests.len()).iter().all(|it| it.status == IBV_WC_SUCCESS));
}

#[test]
fn a_fenced_write_carries_what_the_read_before_it_brings() {
    inlining().test(|| {
        for pair in both_interfaces() {
            let Pair { a, b, .. } = &pair;
            a.memory.write(0, b"outdated");
            b.memory.write(64, b"just now");
            let read = SendWr { op: Op::Read(b.memory.remote(64)), ..a.send(0) };
            post(&pair, &[read, pair.write(1).with(IBV_SEND_FENCE)]);
            assert_eq!(b.memory.read(0, 8), b"just now");
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn a_region_with_an_iova_of_its_own_turns_it_off_for_its_context_alone() {
    inlining().test(|| {
        for (modern, is_zero_based) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let setup = Setup { modern, ..Setup::default() };
            let (pair, elsewhere) = (Pair::with(setup), Pair::with(setup));
            let Pair { a, b, .. } = &pair;
            let small = unflagged(&[8]);
            assert_each_takes(Paths::EDPM, &pair, &small);

            // This iova is the address of other bytes, so a copy from there would go unnoticed.
            let (start, decoy) = (a.memory.remote(4096).addr, a.memory.remote(0).addr);
            let (iova, access) = match is_zero_based {
                true => (start, IBV_ACCESS_ZERO_BASED),
                false => (decoy, 0),
            };
            a.memory.write(0, b"the CPUs");
            a.memory.write(4096, b"the NICs");
            let verbs = library().unwrap();
            // SAFETY: the page is part of `a.memory`, which outlives the region and its SGE.
            let (region, sge) = unsafe {
                let region =
                    (verbs.ibv_reg_mr_iova2)(a.host.pd.raw(), start as *mut _, 4096, iova, access);
                let (addr, lkey) =
                    (if is_zero_based { 0 } else { iova }, region.as_ref().unwrap().lkey);
                (region, Sge::from_raw(ibv_sge { addr, length: 8, lkey }))
            };
            for list_length in [1, 3] {
                b.memory.write(0, &[0; 8]);
                post(&pair, &vec![SendWr { sges: vec![sge], ..pair.write(0) }; list_length]);
                assert_eq!(b.memory.read(0, 8), b"the NICs");
            }

            let later = Pair::between(&[a.host.clone(), b.host.clone()], setup);
            assert_each_takes(Paths::LDPM, &pair, &small);
            assert_each_takes(Paths::LDPM, &later, &small);
            assert_each_takes(Paths::EDPM, &later, &[Plan::new(Kind::Send, 8).inline()]);
            assert_each_takes(Paths::EDPM, &elsewhere, &small);
            // SAFETY: no request uses the region any more.
            assert_eq!(unsafe { (verbs.ibv_dereg_mr)(region) }, 0);
        }
    });
}

#[test]
fn a_batch_reads_no_buffer_before_it_is_completed() {
    const WRITES: usize = 30;
    inlining().test(|| {
        let pair = Pair::with(Setup::modern());
        let Pair { a, b, .. } = &pair;
        let mut batch = a.qp.start_batch().unwrap();
        for at in 0..WRITES {
            batch.push(&SendWr::new(1, Op::Write(b.memory.remote(at)), [a.memory.sge(at, 1)]));
        }
        a.memory.write(0, &[0xa5; WRITES]);
        batch.complete().unwrap();
        take(&a.send_cq, WRITES);
        assert_eq!(b.memory.read(0, WRITES), [0xa5; WRITES]);
    });
}
