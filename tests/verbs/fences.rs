//! The write-combining fences of the release build, recorded by running it one instruction at a
//! time. On ordinary memory nothing else would show that one is missing.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::slice;

use crate::support::*;

const SFENCE: [u8; 3] = [0x0f, 0xae, 0xf8];
/// No doorbell is made of this byte alone.
const UNTOUCHED: u8 = 0xa5;
/// The registers and the first windows.
const WATCHED_BYTES: usize = 4096;

struct Recording {
    page: *mut u8,
    record: *mut u8,
    /// `F` for a fence, `R` for a store to the recovery record, and `D` for one to the page.
    events: String,
}

thread_local!(static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) });

/// Whether the bytes were stored to since the last call.
unsafe fn was_stored_to(start: *mut u8, length: usize) -> bool {
    // SAFETY: an inert NIC's pages are plain memory, and the one thread that uses them is stopped.
    let bytes = unsafe { slice::from_raw_parts_mut(start, length) };
    let was = *bytes != [UNTOUCHED; WATCHED_BYTES][..length];
    bytes.fill(UNTOUCHED);
    was
}

fn before_instruction(next: *const u8) {
    RECORDING.with_borrow_mut(|recording| {
        let Some(Recording { page, record, events }) = recording else { return };
        // SAFETY: the recording's memory is mapped, and code is read no further than it matches.
        let happened = unsafe {
            let is_fence = SFENCE.iter().enumerate().all(|(index, byte)| *next.add(index) == *byte);
            [was_stored_to(*record, 8), was_stored_to(*page, WATCHED_BYTES), is_fence]
        };
        events.extend("RDF".chars().zip(happened).filter(|(_, it)| *it).map(|(letter, _)| letter));
    });
}

fn record(context: &Context, record: Option<u64>, action: impl FnOnce()) -> String {
    let (page, record) = (doorbell_page(context).start as *mut u8, record.unwrap() as *mut u8);
    // With room enough, the handler never allocates.
    RECORDING.set(Some(Recording { page, record, events: String::with_capacity(4096) }));
    // SAFETY: the context and the queue keep both mapped.
    unsafe {
        was_stored_to(page, WATCHED_BYTES);
        was_stored_to(record, 8);
    }
    step_through(before_instruction, action);
    RECORDING.take().unwrap().events
}

/// A fence, the stores with a fence after each eight and after the last, and the record.
fn fenced(stores: usize) -> String {
    let transfers = (0..stores).step_by(8).map(|done| "D".repeat((stores - done).min(8)) + "F");
    format!("F{}R", transfers.collect::<String>())
}

fn record_post(pair: &Pair, requests: &[SendWr], as_batch: bool) -> String {
    let End { host, qp, .. } = &pair.a;
    let mut list = SendList::new(requests);
    record(&host.context, qp_info(qp).sq.unwrap().record, || match as_batch {
        true => qp.post_batch(requests).unwrap(),
        false => qp.post_send_list(&mut list).unwrap(),
    })
}

/// Each way of sharing and each interface has machine code of its own.
fn on_every_variant(check: impl Fn(&dyn Fn() -> Pair, bool)) {
    inert().test(|| {
        let shared = Host::both();
        let unlocked = shared.each_ref().map(|host| host.in_parent_domain(true));
        for hosts in [shared, unlocked] {
            for as_batch in [false, true] {
                check(&|| Pair::between(&hosts, Setup::modern()), as_batch);
            }
        }
    });
}

#[test]
fn a_burst_has_a_fence_before_it_and_after_each_64_bytes() {
    assert_eq!(fenced(11), "FDDDDDDDDFDDDFR");
    on_every_variant(|new_pair, as_batch| {
        let remote = Remote { addr: 1 << 40, rkey: 0x100 };
        for (op, headers) in [(Op::Send, 0), (Op::Write(remote), 16), (Op::SendWithImm(1), 4)] {
            for length in [0, 8, 13, 40, 41, 56, 57, 64, 119, 121, 256] {
                let pair = new_pair();
                let request = SendWr::new(0, op, [pair.a.memory.sge(0, length)]).inline();
                let expected = fenced(1 + (headers + length).div_ceil(8));
                assert_eq!(record_post(&pair, &[request], as_batch), expected, "{op:?} {length}");
            }
            for sges in 1..=4 {
                let pair = new_pair();
                let request = SendWr::new(0, op, vec![pair.a.memory.sge(0, 8); sges]);
                assert_eq!(record_post(&pair, &[request], as_batch), fenced(5 + 2 * sges));
            }
        }
    });
}

#[test]
fn a_plain_doorbell_has_a_fence_on_each_side() {
    on_every_variant(|new_pair, as_batch| {
        let pair = new_pair();
        let read = SendWr { op: Op::Read(pair.b.memory.remote(0)), ..pair.write(0) };
        let lone =
            [pair.write(0), pair.write(0).inline(), pair.a.send(0), read].map(|one| vec![one]);
        // A list's head finds the queue idle, and nothing after it does.
        assert_eq!(record_post(&pair, &pair.writes(0..3), as_batch), fenced(7) + "FRDF");
        for requests in [pair.writes(0..3)].iter().chain(&lone) {
            assert_eq!(record_post(&pair, requests, as_batch), "FRDF");
        }

        let End { host, qp, recv_cq, .. } = &pair.a;
        for count in [1, 3] {
            let receives = pair.a.receives(0..count);
            let mut list = RecvList::new(&receives);
            let post = || qp.post_recv_list(&mut list).unwrap();
            assert_eq!(record(&host.context, qp_info(qp).rq.unwrap().record, post), "FRDF");
        }
        let arm = || recv_cq.arm(false).unwrap();
        assert_eq!(record(&host.context, CqRing::of(recv_cq).info.record, arm), "FRDF");
    });
}

#[test]
fn iwarps_second_doorbell_is_fenced_from_the_first() {
    inert().flags(["--iwarp"]).test(|| {
        let End { host, qp, memory, .. } = &Pair::new().a;
        let post = || qp.post_recv(&[RecvWr::new(0, [memory.sge(0, 8)])]).unwrap();
        assert_eq!(record(&host.context, qp_info(qp).rq.unwrap().record, post), "FRDFDF");
    });
}
