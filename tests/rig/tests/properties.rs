//! Seeded properties of the data path. They also run on other architectures: `cargo xtask cross`.
#![cfg(not(loom))]

use arbitrary::{Arbitrary, Unstructured};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use qedr_rig::device::{Cq, Qp, QpSpec, Receiver, SPARE_SLOTS, Settings};
use qedr_rig::growth::{GrowingCq, GrowthStep};
use qedr_rig::request::{Buffer, Opcode, Receive, Send};
use qedr_rig::step::{Aim, Control, Interface, Step};
use qedr_rig::wire::{Cqe, CqeType};
use qedr_rig::world::World;

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0x1077_8070);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// The values that the fuzzers make, from random bytes.
fn fuzzed<T: for<'a> Arbitrary<'a> + std::fmt::Debug>() -> impl Strategy<Value = T> {
    let expand = |seed: u64| {
        let mix = |word: &u64| Some((word ^ word >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) ^ 1);
        let words = std::iter::successors(mix(&seed), mix).take(256);
        let bytes: Vec<_> = words.flat_map(|word| ((word >> 32) as u32).to_le_bytes()).collect();
        Unstructured::new(&bytes).arbitrary().unwrap()
    };
    any::<u64>().no_shrink().prop_map(expand)
}

fn steps(most: usize) -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(fuzzed(), 0..most)
}

fn complete(qp: u8, kind: CqeType, requests: u8) -> Step {
    Step::Complete(Aim { qp, kind, requests, succeeds: true }, Cqe::default())
}

fn poll(cq: u8, room: u8) -> Step {
    Step::Poll { cq, room, extended: false }
}

fn inline_send(opcode: Opcode, lengths: &[u32]) -> Send {
    let buffer =
        |&length| Buffer { address: 0x0123_4567_89ab_cdef + u64::from(length), length, key: 0 };
    Send {
        opcode,
        inline: true,
        signalled: true,
        buffers: lengths.iter().map(buffer).collect(),
        remote_address: 0x1122_3344_5566_7788,
        remote_key: 0xa1a2_a3a4,
        imm_or_rkey: 0xb1b2_b3b4,
        ..Send::default()
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_steps_follow_the_model(settings in fuzzed(), steps in steps(400)) {
        let mut world = World::new(settings);
        for step in &steps {
            world.step(step);
        }
        world.finish();
    }

    #[test]
    fn armings_lose_no_wake_up(
        settings in fuzzed(),
        choices in prop::collection::vec((0..12_u8, any::<bool>()), 0..600),
    ) {
        let mut world = World::new(settings);
        for (choice, flag) in choices {
            let send = Send { signalled: flag, ..inline_send(Opcode::Send, &[]) };
            let completion = Aim { qp: 3, kind: CqeType::Requester, requests: 1, succeeds: flag };
            world.step(&match choice {
                0 => Step::Control(Control::Arm { cq: 0, solicited_only: flag }),
                1 => Step::Control(Control::Event { cq: 0 }),
                2 => Step::Control(Control::DropOrRecover { cq: 0 }),
                3..=5 => Step::Send { qp: 3, interface: Interface::PostSend, requests: vec![send] },
                6..=8 => Step::Complete(completion, Cqe::default().with_status(Cqe::SEND_FLUSH)),
                _ => poll(0, 4),
            });
        }
        world.finish();
    }

    #[test]
    fn a_cq_that_grows_follows_its_model(settings in fuzzed(), steps in prop::collection::vec(fuzzed(), 0..100)) {
        let mut cq = GrowingCq::new(settings);
        cq.step(GrowthStep::Create { extra_depth: 80 });
        cq.step(GrowthStep::Resize { depth: 50, kernel_agrees: true });
        steps.into_iter().for_each(|step| cq.step(step));
        prop_assert!(cq.finish() > 1);
    }

    #[test]
    fn each_request_decodes_to_itself_from_ring_and_burst(
        settings in fuzzed(),
        posts in prop::collection::vec((0..4_u8, fuzzed::<Interface>(), fuzzed::<Send>()), 1..100),
    ) {
        let mut world = World::new(settings);
        for (qp, interface, request) in posts {
            world.step(&Step::Send { qp, interface, requests: vec![request] });
            world.step(&complete(qp, CqeType::Requester, 1));
            world.step(&poll(0, 1));
        }
    }

    #[test]
    fn polls_of_any_size_give_the_same_completions(
        steps in steps(300),
        rooms in prop::collection::vec((1..20_u8, any::<bool>()), 1..10),
    ) {
        let drain = |rooms: &[(u8, bool)]| {
            let mut world = World::new(Settings::default());
            for step in steps.iter().filter(|step| !matches!(step, Step::Poll { .. } | Step::NextPoll { .. })) {
                world.step(step);
            }
            let polls = rooms.iter().cycle();
            let polls = polls.map(|&(room, extended)| world.step(&Step::Poll { cq: 0, room, extended }));
            polls.take_while(|completions| !completions.is_empty()).flatten().collect::<Vec<_>>()
        };
        prop_assert_eq!(drain(&rooms), drain(&[(255, false)]));
    }
}

proptest! {
    #![proptest_config(seeded(3))]

    #[test]
    fn counters_wrap_at_16_bits(settings in fuzzed(), steps in steps(600)) {
        const DEEP_QP: u8 = 3;
        let mut world = World::new(settings);
        let send = Step::Send { qp: DEEP_QP, interface: Interface::PostSend, requests: vec![Send::default(); 63] };
        let receive = Step::Receive { qp: DEEP_QP, requests: vec![Receive::default(); 63] };
        let flush = Cqe::default().with_status(Cqe::RECEIVE_FLUSH);
        let flush = Step::Complete(Aim { qp: DEEP_QP, kind: CqeType::Rq, requests: 63, succeeds: false }, flush);
        let round = [send, receive, complete(DEEP_QP, CqeType::Requester, 63), flush, poll(0, 1), poll(1, 63)];
        // 1040 rounds stop 16 short of the wrap.
        for step in round.iter().cycle().take(1040 * round.len()) {
            world.step(step);
        }
        let keeps_counts = |step: &&Step| !matches!(step, Step::Control(_));
        for step in round[..2].iter().chain(steps.iter().filter(keeps_counts)).chain(&round) {
            world.step(step);
        }
        world.finish();
    }
}

/// Each length starts at another place in the ring, so WQEs wrap at each of their elements.
#[test]
fn every_inline_length_follows_the_model() {
    use Opcode::*;
    for interface in [Interface::PostSend, Interface::Batch] {
        let mut world = World::new(Settings::default());
        for length in 0..=256 {
            for opcode in [Send, SendWithImm, SendWithInv, Write, WriteWithImm] {
                for lengths in [&[length][..], &[length / 3, length - length / 3]] {
                    world.step(&Step::Send {
                        qp: 0,
                        interface,
                        requests: vec![inline_send(opcode, lengths)],
                    });
                    world.step(&complete(0, CqeType::Requester, 1));
                    assert_eq!(world.step(&poll(0, 1))[0].length, length);
                }
            }
        }
    }
}

#[test]
fn a_cq_polled_one_at_a_time_holds_its_full_depth_on_every_lap() {
    let mut world = World::new(Settings::default());
    let send = Step::Send {
        qp: 3,
        interface: Interface::PostSend,
        requests: vec![inline_send(Opcode::Send, &[])],
    };
    for round in 0..600 {
        world.step(&send);
        world.step(&complete(3, CqeType::Requester, 1));
        assert_eq!(world.step(&poll(0, 1)).len(), 1);
        if round % 37 == 36 {
            // The model stops at the promised depth, and panics if the NIC has no room before that.
            for _ in 0..128 {
                world.step(&Step::Garbage { cq: 0, cqe: Cqe::default() });
            }
            world.step(&poll(0, 1));
        }
    }
    world.finish();
}

/// The example in docs/architecture.md.
#[test]
fn a_write_with_immediate_is_these_bytes_on_any_host() {
    let settings = Settings { always_ack: true, ..Settings::default() };
    let cq = Cq::new(settings);
    let spec = QpSpec { number: 0x0102, depth: 4, signal_all: false };
    let qp = Qp::new(settings, spec, &cq, Receiver::Own(&cq));
    let mut request = inline_send(Opcode::WriteWithImm, &[10]);
    request.buffers[0].address = 0;
    qp.post_send(&[request]).unwrap();

    let words = |bytes: Vec<u8>| {
        let hex = |word: &[u8]| word.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        bytes.chunks(8).map(hex).collect::<Vec<_>>().join(" ")
    };
    let ring = "b4b3b2b10a000000 0000000004110300 8877665544332211 a4a3a2a100000000 \
        0807060504030201 0000000000000a09";
    assert_eq!(words(qp.send_ring.read(0, 48)), ring);
    let burst =
        "02010100450b1e50 1122334455667788 a1a2a3a40000000a b1b2b3b401020304 05060708090a0000";
    assert_eq!(words(qp.window.read(0, 40)), burst);
}

#[test]
fn a_cqs_doorbells_keep_their_pace_across_the_wrap_of_its_32_bit_count() {
    for (stock_doorbells, cqes_per_doorbell) in [(true, 1), (false, SPARE_SLOTS / 2)] {
        let settings = Settings { stock_doorbells, ..Settings::default() };
        let (cq, start) = Cq::near_its_wrap(settings);
        let spec = QpSpec { number: 1, depth: 4, signal_all: true };
        let qp = Qp::new(settings, spec, &cq, Receiver::None);
        // Connecting the QP may have rung, to tell the NIC of the CQ's age.
        cq.bell.register.take();
        let (cqes, mut counts) = (4 * cq.slots(), Vec::new());
        for produced in 0..cqes {
            qp.post_send(&[Send { id: produced.into(), ..Send::default() }]).unwrap();
            let cqe = Cqe::default().aimed(CqeType::Requester, qp.handle, produced as u16 + 1);
            cq.write(produced, cqe.0);
            assert_eq!(Vec::from_iter(cq.poll(2).iter().map(|it| it.id)), [produced.into()]);
            let rung = cq.bell.register.take();
            counts.extend(rung.map(|word| u32::from_le_bytes(word[4..].try_into().unwrap())));
        }
        let due = (cqes_per_doorbell..=cqes).step_by(cqes_per_doorbell as usize);
        assert_eq!(counts, Vec::from_iter(due.map(|consumed| start.wrapping_add(consumed))));
        assert!(counts.last() < counts.first(), "the count never wrapped");
    }
}
