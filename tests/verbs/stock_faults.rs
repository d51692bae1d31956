//! The table of stock's faults in docs/differences.md. Each test holds our behaviour, and stock's
//! too, so that the table stays true.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::sync::Barrier;
use std::thread;

use libc::{EINVAL, ENOMEM};
use qedr_emu_api::Violation;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::*;

const LIVE: &[&str] = &[];
const INERT: &[&str] = &["--inert"];

enum Stock<T> {
    Gives(T),
    Segfaults,
    Violates(Violation),
    /// The result depends on timing, so it is only printed.
    Races,
}

#[track_caller]
fn row<T>(flags: &[&str], right: T, stock: Stock<T>, observe: impl FnOnce() -> T)
where
    T: Debug + PartialEq + Serialize + DeserializeOwned,
{
    let body = Body::new(|()| observe());
    assert_eq!(ours().flags(flags).call(&body, ()).value(), right);

    let limit = if matches!(stock, Stock::Races) { PATIENCE / 12 } else { PATIENCE };
    let outcome = on(Provider::Stock).flags(flags).limit(limit).call(&body, ());
    match stock {
        Stock::Gives(wrong) => assert_eq!(outcome.returned, Some(wrong), "{outcome}"),
        Stock::Segfaults => assert_eq!(outcome.signal(), Some(libc::SIGSEGV), "{outcome}"),
        Stock::Violates(violation) => {
            assert!(outcome.stats.counters.violations.contains_key(&violation), "{outcome}");
        }
        Stock::Races => return println!("stock: {:?}, {}", outcome.returned, outcome.status),
    }
    assert_eq!(outcome.served_by(), Some(Provider::Stock));
}

/// The code that a post returned, and the request that it named.
fn answer(result: Result<(), PostError>) -> (i32, Option<usize>) {
    result.map_or_else(|error| (error.code, error.index), |()| (0, None))
}

#[test]
fn too_much_inline_data() {
    row(LIVE, ((EINVAL, Some(1)), vec![1]), Stock::Gives(((-EINVAL, Some(1)), vec![1])), || {
        let pair = Pair::new();
        let long = SendWr { sges: vec![pair.a.memory.sge(0, 257)], ..pair.write(2).inline() };
        let result = pair.a.qp.post_send(&[pair.write(1), long, pair.write(3)]);
        (answer(result), ids(&take(&pair.a.send_cq, 1)))
    });
}

#[test]
fn a_full_send_queue() {
    row(INERT, (ENOMEM, Some(64)), Stock::Gives((-ENOMEM, Some(64))), || {
        let Pair { a, .. } = Pair::new();
        answer(a.qp.post_send(&a.sends(0..65)))
    });
}

#[test]
fn inline_lengths_whose_sum_wraps() {
    row(INERT, (EINVAL, Some(0)), Stock::Segfaults, || {
        let Pair { a, .. } = Pair::new();
        // SAFETY: the request must be refused unread, and the process is expendable.
        let huge =
            unsafe { Sge::from_raw(ibv_sge { length: 0x8000_0004, ..a.memory.sge(0, 8).raw() }) };
        answer(a.qp.post_send(&[SendWr::new(1, Op::Send, [huge; 2]).inline()]))
    });
}

#[test]
fn five_sges_or_an_atomic_with_none() {
    row(INERT, [(EINVAL, Some(0)); 2], Stock::Gives([(0, None); 2]), || {
        let Pair { a, b, .. } = Pair::new();
        let add = Op::FetchAdd { target: b.memory.remote(0), add: 1 };
        [SendWr::new(1, Op::Send, [a.memory.sge(0, 8); 5]), SendWr::new(2, add, [])]
            .map(|request| answer(a.qp.post_send(&[request])))
    });
}

#[test]
fn the_inline_flag_on_a_read_or_an_atomic() {
    row(LIVE, (), Stock::Violates(Violation::DpmBadHeader), || {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 21);
        for kind in [Kind::Read, Kind::CompareSwap, Kind::FetchAdd] {
            // A read may be longer than inline data.
            for length in [8, 1000] {
                assert_eq!(
                    Paths::taken_by(|| traffic.post(&[Plan::new(kind, length).inline()])),
                    Paths::LDPM
                );
                traffic.finish();
            }
        }
    });
}

#[test]
fn an_unknown_opcode_after_some_traffic() {
    row(LIVE, ([EINVAL; 3], 1), Stock::Gives(([-EINVAL; 3], 0)), || {
        let pair = Pair::new();
        let a = &pair.a;
        a.qp.post_send(&pair.writes(0..10)).unwrap();
        take(&a.send_cq, 10);
        let codes = [IBV_WR_BIND_MW, IBV_WR_TSO, 99].map(|opcode| {
            let requests = [a.send(10)];
            let mut list = SendList::new(&requests);
            // SAFETY: the list has a request.
            unsafe { (*list.raw()).opcode = opcode };
            answer(a.qp.post_send_list(&mut list)).0
        });
        // Only a queue that knows it is empty uses EDPM.
        a.qp.post_send(&[pair.write(11).inline()]).unwrap();
        assert_eq!(ids(&take(&a.send_cq, 1)), [11]);
        (codes, counters().edpm)
    });
}

#[test]
fn more_receives_than_the_queue_holds() {
    let (right, wrong) = (((ENOMEM, Some(4)), vec![0, 1, 2, 3]), ((0, None), vec![5, 6, 7, 3]));
    row(INERT, right, Stock::Gives(wrong), || {
        let Pair { b, .. } = Pair::with(Setup { depth: 4, ..Setup::default() });
        let result = b.post_recv(&b.receives(0..8));
        let mut ring = CqRing::of(&b.recv_cq);
        (0..4).for_each(|_| ring.push(Cqe::receive(&b.qp, 8)));
        (answer(result), ids(&poll_all(&b.recv_cq, 8)))
    });
}

#[test]
fn an_inline_write_on_an_idle_xrc_qp() {
    row(LIVE, (), Stock::Segfaults, || {
        let pair = Pair::with(Setup::of(Transport::Xrc));
        assert_eq!(
            Traffic::new(&pair, 22).exchange(Plan::new(Kind::Write, 64).inline()),
            Paths::PLAIN
        );
    });
}

#[test]
fn a_received_send_with_invalidate() {
    row(LIVE, (IBV_WC_WITH_INV, 0x1234_5600), Stock::Gives((0, 0)), || {
        let Pair { a, b, .. } = Pair::new();
        b.post_recv(&b.receives([1])).unwrap();
        a.qp.post_send(&[SendWr { op: Op::SendWithInv(0x1234_5600), ..a.send(1) }]).unwrap();
        let received = take(&b.recv_cq, 1)[0];
        (received.flags, received.imm_or_key)
    });
}

#[test]
fn an_unknown_responder_status() {
    row(INERT, [IBV_WC_GENERAL_ERR; 2], Stock::Gives([IBV_WC_SUCCESS; 2]), || {
        let Pair { b, .. } = Pair::new();
        b.post_recv(&b.receives(0..2)).unwrap();
        let mut ring = CqRing::of(&b.recv_cq);
        [8, 255].map(|code| {
            ring.push(Cqe::receive(&b.qp, 8).status(code));
            take(&b.recv_cq, 1)[0].status
        })
    });
}

#[test]
fn a_cqe_with_a_wild_qp_handle() {
    row(INERT, vec![0], Stock::Segfaults, || {
        let Pair { a, .. } = Pair::new();
        a.qp.post_send(&a.sends(0..2)).unwrap();
        let (mut ring, mut wild) = (CqRing::of(&a.send_cq), Cqe::sends(&a.qp, 2));
        let real = wild.0.qp_handle.get();
        for handle in
            [0xdead_beef_0000, u64::MAX, 0].into_iter().chain((0..64).map(|bit| real ^ 1 << bit))
        {
            wild.0.qp_handle = handle.into();
            ring.push(wild);
        }
        ring.push(Cqe::sends(&a.qp, 1));
        ids(&poll_all(&a.send_cq, 8))
    });
}

#[test]
fn a_cqe_whose_consumer_is_past_the_producer() {
    row(INERT, [0; 3], Stock::Gives([8, 1, 7]), || {
        let Pair { a, .. } = Pair::new();
        a.qp.post_send(&a.sends(0..2)).unwrap();
        a.post_recv(&a.receives(0..2)).unwrap();
        let [mut sent, mut received] = [&a.send_cq, &a.recv_cq].map(CqRing::of);
        sent.push(Cqe::sends(&a.qp, 2));
        (0..2).for_each(|_| received.push(Cqe::receive(&a.qp, 8)));
        assert_eq!([&a.send_cq, &a.recv_cq].map(|cq| ids(&poll_all(cq, 8))), [[0, 1], [0, 1]]);

        // Nothing is outstanding now, so every completion is invented.
        sent.push(Cqe::sends(&a.qp, 10).status(11));
        let for_sends = poll_all(&a.send_cq, 16).len();
        let [for_receive, for_flush] = [Cqe::receive(&a.qp, 8), Cqe::receives_flushed(&a.qp, 10)]
            .map(|cqe| {
                received.push(cqe);
                poll_all(&a.recv_cq, 16).len()
            });
        [for_sends, for_receive, for_flush]
    });
}

#[test]
fn a_cqe_of_a_destroyed_qp() {
    let observe = || {
        let Pair { a, b, link } = Pair::new();
        let config = QpConfig::rc(&a.send_cq);
        let mut ring = CqRing::of(&a.send_cq);
        let posted = |id| {
            let qp = a.host.pd.create_qp(&config).unwrap();
            qp.connect(&b.qp.endpoint(&link).unwrap(), &link).unwrap();
            qp.post_send(&[a.send(id)]).unwrap();
            qp
        };
        // Stock's handle is an address, so its fault needs the allocator to give one out again.
        let mut orphans = Vec::new();
        for _ in 0..32 {
            orphans.push(Cqe::sends(&posted(1), 1));
        }
        let next = posted(2);
        let handle = qp_info(&next).cqe_handle;
        let reused = orphans.iter().find(|cqe| cqe.0.qp_handle.get() == handle);
        ring.push(*reused.unwrap_or(&orphans[31]));
        ids(&poll_all(&a.send_cq, 8))
    };
    row(INERT, vec![], Stock::Races, observe);
}

#[test]
fn rts_to_reset() {
    row(LIVE, (0, IBV_QPS_RESET), Stock::Gives((-EINVAL, IBV_QPS_RESET)), || {
        let Pair { a, .. } = Pair::new();
        let result = a.qp.move_to(IBV_QPS_RESET);
        (result.map_or_else(|error| error.raw_os_error().unwrap(), |()| 0), a.qp.state().unwrap())
    });
}

#[test]
fn two_threads_polling_one_cq() {
    const ROUNDS: u64 = 20;
    const DEPTH: u64 = 10_000;
    // How many requests did not complete exactly once.
    row(INERT, 0, Stock::Races, || {
        let depth = DEPTH as u32;
        let Pair { b, .. } = Pair::with(Setup { depth, cq_depth: depth, ..Setup::default() });
        let (mut ring, cqe) = (CqRing::of(&b.recv_cq), Cqe::receive(&b.qp, 8));
        let mut times_seen = vec![0; (ROUNDS * DEPTH) as usize];
        for round in 0..ROUNDS {
            let _ = b.post_recv(&b.receives(round * DEPTH..(round + 1) * DEPTH));
            (0..DEPTH).for_each(|_| ring.push(cqe));
            let start = Barrier::new(2);
            let poller = || {
                start.wait();
                let polls = (0..DEPTH).flat_map(|_| poll(&b.recv_cq, 1));
                polls.map(|completion| completion.id).collect::<Vec<_>>()
            };
            let (mine, theirs) = thread::scope(|scope| {
                let other = scope.spawn(poller);
                (poller(), other.join().unwrap())
            });
            mine.into_iter().chain(theirs).for_each(|id| times_seen[id as usize] += 1);
        }
        times_seen.into_iter().filter(|times| *times != 1).count()
    });
}

#[test]
fn the_recovery_record_after_a_burst() {
    row(LIVE, [1, 2], Stock::Gives([0, 0]), || {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 23);
        let plan = Plan::new(Kind::Write, 8);
        [(plan.inline(), Paths::EDPM), (plan, Paths::LDPM)].map(|(plan, paths)| {
            assert_eq!(traffic.exchange(plan), paths);
            recovery_record(&pair.a.qp)
        })
    });
}

/// Ceph waits for this completion before it frees a connection that failed.
#[test]
fn a_send_after_err_on_a_qp_that_never_connected() {
    row(LIVE, vec![(7, IBV_WC_WR_FLUSH_ERR)], Stock::Gives(vec![]), || {
        let hosts = Host::both();
        let Pair { a, link, .. } = Pair::in_reset(&hosts, Setup::default());
        a.qp.to_init(&link).unwrap();
        a.qp.move_to(IBV_QPS_ERR).unwrap();
        a.qp.post_send(&[a.send(7)]).unwrap();
        // The model flushes, if it is going to, before the post returns.
        statuses(&poll(&a.send_cq, 1))
    });
}
