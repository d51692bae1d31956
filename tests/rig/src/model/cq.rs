//! What a CQ must tell the NIC.

use std::collections::VecDeque;

use crate::device::{CQ_ICID, Cq, Settings};
use crate::wire::Cqe;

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
    /// The flags that doorbells must carry until the event.
    arm_flags: u8,
    /// The widest of the armings that the NIC may hold. A record must bring it back.
    held_flags: u8,
    /// A CQE has come since the NIC last heard the flags. Until then an event is an earlier one's.
    is_answered: bool,
    /// A doorbell has repeated them, after which the provider may wait for a later CQE.
    was_repeated: bool,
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
            arm_flags: 0,
            held_flags: 0,
            is_answered: false,
            was_repeated: false,
            stock_doorbells: settings.stock_doorbells,
        }
    }

    /// How many more CQEs the program has been promised room for.
    pub fn promised_room(&self) -> u32 {
        let used = self.waiting.iter().filter(|waiting| !waiting.is_extra).count();
        self.real.queue().depth().saturating_sub(used as u32)
    }

    pub fn write(&mut self, cqe: Cqe, is_extra: bool) {
        assert!(self.produced - self.reported < self.real.slots() - 1, "the CQ overran");
        self.store(self.produced, cqe);
        self.waiting.push_back(Waiting { cqe, position: self.produced, is_extra });
        (self.produced, self.is_answered) = (self.produced + 1, true);
    }

    /// The flush of a queue that the NIC does not know, which takes no slot.
    pub fn imagine(&mut self, cqe: Cqe) {
        self.waiting.push_back(Waiting { cqe, position: self.produced, is_extra: true });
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
        let earlier = if self.is_armed() { self.held_flags } else { 0 };
        self.arm_flags = if solicited_only { 0x08 } else { 0x10 };
        (self.held_flags, self.is_answered) = (earlier.max(self.arm_flags), false);
        assert!(self.hear_doorbell(), "arming rings");
        self.was_repeated = false;
        assert!(!is_waiting || self.reported < self.produced, "no event will come");
    }

    pub fn event(&mut self) {
        self.real.event();
        self.arm_flags = 0;
        if self.is_answered && !self.was_repeated {
            self.held_flags = 0;
        }
        self.check_recorded_flags();
    }

    pub fn is_armed(&self) -> bool {
        self.arm_flags != 0 || self.held_flags != 0 && !self.is_answered
    }

    /// At least `completions` of the waiting CQEs are real, and `added` signals may hold slots.
    pub fn resize(&mut self, depth: u32, completions: usize, added: u32) {
        let outcome = self.real.queue().resize(depth).map_err(|error| error.errno);
        match outcome {
            Err(libc::EINVAL) => assert!((depth as usize) < self.waiting.len()),
            Err(errno) => assert!(errno == libc::EOPNOTSUPP && depth + added >= self.real.slots()),
            Ok(()) => assert!(depth < self.real.slots() && (depth + added) as usize >= completions),
        }
        assert!(outcome.is_err() || self.real.queue().depth() >= depth);
    }

    /// Returns whether it was rung.
    pub fn hear_doorbell(&mut self) -> bool {
        let Some(word) = self.real.bell.register.take() else { return false };
        let (head, count) = word.split_at(4);
        assert_eq!(head, [&CQ_ICID.to_le_bytes()[..], &[self.arm_flags, 1]].concat());
        let mut record = self.real.bell.record.all();
        record[2] = self.arm_flags;
        assert_eq!(record, word, "the recovery record");
        self.check_recorded_flags();
        if self.arm_flags != 0 {
            (self.is_answered, self.was_repeated) = (false, true);
        }
        let count = u32::from_le_bytes(count.try_into().unwrap());
        assert!((self.reported..=self.produced).contains(&count), "a doorbell for {count} CQEs");
        // These slots are the NIC's again, so the provider must have what it needs of them.
        (self.reported..count).for_each(|position| self.store(position, Cqe::default()));
        self.reported = count;
        true
    }

    fn check_recorded_flags(&self) {
        let flags = self.real.bell.record.all()[2];
        assert!(!self.is_armed() || flags >= self.held_flags, "the record lost an arming");
        assert!(self.held_flags != 0 || flags == 0, "the record kept a spent arming");
    }

    /// Holds at any moment at which the program could post. Added signals are `owed` their slots.
    pub fn check_room(&mut self, owed: u32) {
        self.hear_doorbell();
        let room = self.real.slots() - 1 - (self.produced - self.reported);
        assert!(room >= self.promised_room() + owed, "the NIC knows of room for only {room} CQEs");
        // The NIC raises an event for any CQE that it believes unconsumed.
        let polled = self.waiting.front().map_or(self.produced, |oldest| oldest.position);
        assert!(self.reported >= polled || !self.is_armed() && !self.stock_doorbells);
    }
}

impl Drop for ModelCq {
    fn drop(&mut self) {
        let is_intact = std::thread::panicking() || self.real.ring.all() == self.image;
        assert!(is_intact, "the provider wrote to the ring");
    }
}
