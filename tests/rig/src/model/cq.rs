//! What a CQ must tell the NIC.

use std::collections::VecDeque;

use super::arming::{ANY, Arming};
use crate::device::{CQ_ICID, Cq, SPARE_SLOTS, Settings};
use crate::wire::{Cqe, CqeType};

/// How the NIC is to merge a doorbell's count with its own.
const SET: u8 = 1;
const MAX: u8 = 3;

/// A CQE that the program has not polled past. The provider may have taken it from the ring.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub cqe: Cqe,
    position: u32,
    /// It is an added signal's, and does not count against the CQ's depth.
    is_extra: bool,
}

pub struct ModelCq {
    pub real: Cq,
    pub waiting: VecDeque<Waiting>,
    /// Between `ibv_start_poll` and `ibv_end_poll`.
    pub is_open: bool,
    /// What the NIC has put in the ring.
    image: Vec<u8>,
    produced: u32,
    /// The count in the last doorbell.
    reported: u32,
    /// The count in the last one that the NIC did not drop.
    heard: u32,
    pub arming: Arming,
    stock_doorbells: bool,
}

impl ModelCq {
    pub fn new(settings: Settings) -> Self {
        let real = Cq::new(settings);
        Self {
            image: real.ring.all(),
            real,
            waiting: VecDeque::new(),
            is_open: false,
            produced: 0,
            reported: 0,
            heard: 0,
            arming: Arming::default(),
            stock_doorbells: settings.stock_doorbells,
        }
    }

    /// How many more CQEs the program has been promised room for.
    pub fn promised_room(&self) -> u32 {
        let used = self.waiting.iter().filter(|waiting| !waiting.is_extra).count();
        self.real.depth().saturating_sub(used as u32)
    }

    /// How many CQEs come before the oldest that waits.
    fn polled(&self) -> u32 {
        self.waiting.front().map_or(self.produced, |oldest| oldest.position)
    }

    pub fn write(&mut self, cqe: Cqe, is_extra: bool) {
        assert!(self.produced - self.reported < self.real.slots() - 1, "the CQ overran");
        if self.arming.is_dropping && self.produced - self.heard >= self.real.slots() - 1 {
            // The NIC would overflow by the count that it has, so the kernel must be quick.
            self.recover();
        }
        self.store(self.produced, cqe);
        self.waiting.push_back(Waiting { cqe, position: self.produced, is_extra });
        self.produced += 1;
        self.arming.write_cqe(cqe.status() != 0);
    }

    fn store(&mut self, position: u32, cqe: Cqe) {
        let offset = 32 * (position % self.real.slots()) as usize;
        let slot = &mut self.image[offset..offset + 32];
        assert_eq!(self.real.ring.read(offset, 32), slot, "the provider wrote to the ring");
        self.real.write(position, cqe.0);
        slot.copy_from_slice(&self.real.ring.read(offset, 32));
    }

    /// With a completion `is_waiting`, the NIC must know of a CQE to raise the event for.
    pub fn arm(&mut self, solicited_only: bool, is_waiting: bool) {
        self.real.arm(solicited_only);
        let word = self.real.bell.register.all();
        let consumed = u32::from_le_bytes(word[4..].try_into().unwrap());
        // The NIC would not fire for a solicited CQE that it takes for consumed.
        let may_be_missed = |waiting: &Waiting| {
            let Waiting { cqe, position, .. } = waiting;
            *position <= consumed && (cqe.kind() != CqeType::Requester || cqe.status() != 0)
        };
        let is_widened = word[2] == ANY && self.waiting.iter().any(may_be_missed);
        self.arming.arm(solicited_only && !is_widened, consumed);
        assert!(self.hear_doorbell(), "arming rings");
        assert!(!is_waiting || self.reported < self.produced, "no event will come");
    }

    /// Reads an event, if there is one.
    pub fn event(&mut self) {
        if self.arming.read_event(self.polled()) {
            self.real.event();
            let is_armed_again = self.real.bell.register.all()[2] != 0;
            assert!(!is_armed_again || self.real.object.body().rings.is_empty());
        }
    }

    /// The kernel rings the recovery record, and the NIC hears doorbells again.
    pub fn recover(&mut self) {
        self.heard = self.reported;
        self.arming.recover(self.real.bell.record.all()[2]);
    }

    /// At least `completions` of the waiting CQEs are real.
    pub fn shrink(&mut self, depth: u32, completions: usize) {
        match self.real.resize(depth.min(self.real.depth()), false) {
            Err(errno) => assert!(errno == libc::EINVAL && (depth as usize) < self.waiting.len()),
            // The provider counts each credit as a CQE that may be an added signal's.
            Ok(_) => assert!((depth + SPARE_SLOTS / 2) as usize >= completions),
        }
    }

    /// Returns whether it was rung.
    pub fn hear_doorbell(&mut self) -> bool {
        let Some(word) = self.real.bell.register.take() else { return false };
        let (flags, count) = (word[2], u32::from_le_bytes(word[4..].try_into().unwrap()));
        let command = if self.stock_doorbells { SET } else { MAX };
        assert_eq!(word[..4], [&CQ_ICID.to_le_bytes()[..], &[flags, command]].concat());
        let mut record = self.real.bell.record.all();
        record[2] = flags;
        assert_eq!(record, word, "the recovery record");
        self.arming.note_count(count, self.real.slots());
        self.arming.hear(flags, self.stock_doorbells);
        assert!((self.reported..=self.produced).contains(&count), "a doorbell for {count} CQEs");
        // These slots are the NIC's again, so the provider must have what it needs of them.
        (self.reported..count).for_each(|position| self.store(position, Cqe::default()));
        self.reported = count;
        if !self.arming.is_dropping {
            self.heard = count;
        }
        true
    }

    /// Holds at any moment at which the program could post. Added signals are `owed` their slots.
    pub fn check_room(&mut self, owed: u32) {
        self.hear_doorbell();
        let room = self.real.slots() - 1 - (self.produced - self.reported);
        assert!(room >= self.promised_room() + owed, "the NIC knows of room for only {room} CQEs");
        let polled = self.polled();
        self.arming.check_record(self.real.bell.record.all()[2], polled);
        assert!(self.reported >= polled || !self.stock_doorbells, "stock rings after each poll");
    }
}

impl Drop for ModelCq {
    fn drop(&mut self) {
        let is_intact = std::thread::panicking() || self.real.ring.all() == self.image;
        assert!(is_intact, "the provider wrote to the ring");
    }
}
