//! Arbitrary CQEs against live RC, SRQ and XRC queues, through both polling interfaces.
#![no_main]

use arbitrary::Arbitrary;
use qedr_rig::device::Settings;
use qedr_rig::request::{Receive, Send};
use qedr_rig::step::{Aim, Control, Interface, Step};
use qedr_rig::wire::Cqe;
use qedr_rig::world::World;

#[derive(Arbitrary, Debug)]
enum Event {
    /// Taken as it is.
    Raw(Cqe),
    /// Given a live handle, which the fuzzer could not guess.
    Aimed(Aim, Cqe),
    NearMiss(Aim, Cqe, u8),
    Poll {
        room: u8,
        extended: bool,
    },
    /// An unsignalled one, which may get an added signal.
    LoneSend(u8),
    /// Leaves CQEs of a queue that is gone, and a backlog.
    Restart(u8),
}

/// Leaves six requests outstanding in each queue of the first CQ.
fn post_everywhere(world: &mut World, signalled: u8) {
    let send = |id| Send { id, signalled: signalled >> id & 1 != 0, ..Send::default() };
    let receives: Vec<_> = (10..16).map(|id| Receive { id, ..Receive::default() }).collect();
    for qp in 0..4 {
        let requests = (0..6).map(send).collect();
        world.step(&Step::Send { qp, interface: Interface::PostSend, requests });
    }
    world.step(&Step::Receive { qp: 0, requests: receives.clone() });
    for xrc in [false, true] {
        world.step(&Step::SharedReceive { xrc, requests: receives.clone() });
    }
}

libfuzzer_sys::fuzz_target!(|input: (Settings, u8, Vec<Event>)| {
    let (settings, signalled, events) = input;
    let mut world = World::new(settings);
    post_everywhere(&mut world, signalled);
    for event in events {
        world.step(&match event {
            Event::Raw(cqe) => Step::Garbage { cq: 0, cqe },
            Event::Aimed(aim, cqe) => Step::Complete(aim, cqe),
            Event::NearMiss(aim, cqe, bit) => Step::Misdirect { aim, cqe, bit },
            Event::Poll { room, extended } => Step::Poll { cq: 0, room, extended },
            Event::LoneSend(qp) => {
                Step::Send { qp, interface: Interface::PostSend, requests: vec![Send::default()] }
            }
            Event::Restart(qp) => Step::Control(Control::Restart { qp }),
        });
    }
    world.finish();
});
