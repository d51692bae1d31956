//! One arming needs one event: polls need not repeat it, and yet no wake-up may be lost.

use crate::support::*;

#[test]
fn a_program_that_arms_once_and_reads_no_event_gets_bursts_and_seldom_rings() {
    const MESSAGES: u64 = 2048;
    uncounted(ours()).test_wake_ups(|| {
        for has_two_cqs in [false, true] {
            let pair = Pair::for_many();
            let channel = pair.a.host.context.create_channel().unwrap();
            let armed_cq = || {
                let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
                cq.arm(false).map(|()| cq).unwrap()
            };
            let send_cq = armed_cq();
            let recv_cq = if has_two_cqs { armed_cq() } else { send_cq.clone() };
            let config = QpConfig { recv_cq, send_depth: 256, ..QpConfig::rc(&send_cq) };
            let Connection { near, far } = pair.add_connection(&config);
            let before = counters();
            for number in 1..=MESSAGES {
                // The peer's sends are not inline, so all EDPM is this program's.
                near.post_recv(&pair.a.receives([0])).unwrap();
                pair.send_back(&far, 0);
                wait_until(|| ids(&poll(&config.recv_cq, 16)).contains(&0));
                poll(&send_cq, 16);
                pair.expect(&far, 1);
                let reply = pair.inline_send(number);
                near.post_send(&[if number % 64 == 0 { reply } else { reply.unsignalled() }])
                    .unwrap();
                take(&pair.b.recv_cq, 1);
            }
            let after = counters();
            let (edpm, rings) =
                (after.edpm - before.edpm, after.cq_doorbells - before.cq_doorbells);
            let is_good = edpm * 10 >= MESSAGES * 9 && rings * 4 < MESSAGES;
            assert!(is_good, "{edpm} by EDPM and {rings} CQ doorbells; two CQs: {has_two_cqs}");
            assert!(channel.event(PATIENCE).unwrap().is_some());
        }
    });
}

/// How late a program may read the event of its last arming.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Lateness {
    BeforeArmingAgain,
    /// After that, but before any completion that could answer the new arming.
    BeforeNextCause,
    /// If the new arming's doorbell were dropped, this one event could fairly answer both.
    AfterNextCause,
}

/// A program that arms, polls and reads its events in random orders.
struct Program<'a> {
    pair: &'a Pair,
    channel: Channel,
    cq: Cq,
    connection: Connection,
    random: fastrand::Rng,
    /// Receives that are posted, and completions that are sure to come.
    receives: usize,
    unpolled: usize,
    has_unread_event: bool,
}

impl<'a> Program<'a> {
    fn new(pair: &'a Pair, seed: u64) -> Self {
        let channel = pair.a.host.context.create_channel().unwrap();
        let cq = pair.a.host.context.create_cq_on(256, Some(&channel)).unwrap();
        let connection = pair.add_connection(&QpConfig { send_depth: 256, ..QpConfig::rc(&cq) });
        let random = fastrand::Rng::with_seed(seed);
        Self {
            pair,
            channel,
            cq,
            connection,
            random,
            receives: 0,
            unpolled: 0,
            has_unread_event: false,
        }
    }

    fn receive(&mut self, flags: u32) {
        // Most receives are older than the arming, so their CQEs do not show that the NIC heard it.
        if self.receives == 0 {
            self.receives = self.random.usize(1..16);
            self.connection.near.post_recv(&self.pair.a.receives(0..self.receives as u64)).unwrap();
        }
        self.pair.send_back(&self.connection.far, flags);
        (self.receives, self.unpolled) = (self.receives - 1, self.unpolled + 1);
    }

    fn write(&mut self, is_signalled: bool) {
        let write = self.pair.inline_writes([0]).remove(0);
        let write = if is_signalled { write } else { write.unsignalled() };
        self.connection.near.post_send(&[write]).unwrap();
        self.unpolled += usize::from(is_signalled);
    }

    fn drain(&mut self) {
        take(&self.cq, std::mem::take(&mut self.unpolled));
    }

    /// Traffic with no solicited message in it, all of it polled.
    fn chatter(&mut self, most: usize) {
        for _ in 0..self.random.usize(..=most) {
            match self.random.u8(..8) {
                0 | 1 => self.receive(0),
                2 => self.write(true),
                3 => self.drain(),
                _ => self.write(false),
            }
        }
        self.drain();
    }

    fn cause_wake_up(&mut self, solicited_only: bool) {
        match self.random.bool() {
            _ if solicited_only => self.receive(IBV_SEND_SOLICITED),
            true => self.receive(0),
            false => self.write(true),
        }
    }

    fn read_earlier_event(&mut self, surely: bool) {
        if (surely || self.random.bool()) && std::mem::take(&mut self.has_unread_event) {
            assert!(self.channel.event(PATIENCE).unwrap().is_some());
        }
    }

    /// Waits for an event without reading it.
    #[allow(unsafe_code)]
    fn is_woken(&self) -> bool {
        // SAFETY: the channel is open, and one entry is passed.
        unsafe {
            let mut entry =
                libc::pollfd { fd: (*self.channel.raw()).fd, events: libc::POLLIN, revents: 0 };
            libc::poll(&mut entry, 1, PATIENCE.as_millis() as i32) == 1
        }
    }

    /// Arms, and tells whether an event then came besides the earlier arming's.
    fn sleep(&mut self, lateness: Lateness) -> bool {
        self.read_earlier_event(lateness == Lateness::BeforeArmingAgain);
        if self.random.u8(..3) == 0 {
            // A spare event could stand in for one that is lost.
            while self.channel.event(std::time::Duration::ZERO).unwrap().is_some() {}
            self.has_unread_event = false;
        }
        let solicited_only = self.random.bool();
        if self.random.u8(..4) == 0 {
            self.cq.arm(true).unwrap();
        }
        self.cq.arm(solicited_only).unwrap();
        if self.random.u8(..4) == 0 {
            self.cq.arm(true).unwrap();
        }
        self.read_earlier_event(lateness <= Lateness::BeforeNextCause && !solicited_only);
        // If the arming's doorbell is dropped, these completions may be polled before it is rung again.
        self.chatter(3);
        self.read_earlier_event(lateness <= Lateness::BeforeNextCause);
        self.cause_wake_up(solicited_only);
        self.read_earlier_event(true);
        self.has_unread_event = self.is_woken();
        self.has_unread_event
    }
}

fn assert_no_wake_up_is_lost(lateness: Lateness) {
    let pair = Pair::for_many();
    for seed in 0..80 {
        let mut program = Program::new(&pair, seed);
        for round in 0..4 {
            // A long spell lets the provider start to add signals.
            program.chatter(if seed % 4 == 0 && round < 2 { 200 } else { 4 });
            assert!(program.sleep(lateness), "seed {seed}, round {round}");
        }
    }
}

#[test]
fn no_wake_up_is_lost() {
    for emulated in [uncounted(ours()), like_stock(), on(Provider::Stock)] {
        emulated.test_wake_ups(|| assert_no_wake_up_is_lost(Lateness::AfterNextCause));
    }
}

fn dropping_doorbells() -> Emulated {
    uncounted(ours()).flags(["--drop-doorbells", "0.15"])
}

#[test]
fn no_wake_up_is_lost_when_doorbells_are_dropped() {
    dropping_doorbells().test_wake_ups(|| assert_no_wake_up_is_lost(Lateness::BeforeArmingAgain));
}

#[test]
fn no_wake_up_is_lost_when_doorbells_are_dropped_and_events_are_read_late() {
    dropping_doorbells().test_wake_ups(|| assert_no_wake_up_is_lost(Lateness::BeforeNextCause));
}
