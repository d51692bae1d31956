//! What a function keeps beside the NIC model: whom to tell of events, and how.

use std::collections::{BTreeMap, VecDeque};

use qedr_emu_api::RingInfo;
use qedr_nic::frame::Envelope;
use qedr_nic::{Event, Source, Unmapped};

use crate::dma::Dma;

/// A CQ, QP or SRQ as the driver knows it.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub handle: u64,
    pub process: u32,
    /// Completion events so far. The driver waits for them all before it frees a CQ.
    pub notified: u16,
}

/// What the module fetches when it is interrupted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Affiliated { code: u64, source: Source },
    MadReceived { length: u64, from_mac: u64 },
    MadSent { cookie: u64 },
}

/// The ring in which the NIC names each CQ that has an event.
pub struct NotificationQueue {
    pub ring: RingInfo,
    pub status_block: u64,
    pub produced: u16,
}

#[derive(Default)]
pub struct Card {
    pub is_dead: bool,
    pub owners: BTreeMap<Source, Owner>,
    /// By icid. An iWARP QP has none.
    pub envelopes: BTreeMap<u16, Envelope>,
    pub notifications: Option<NotificationQueue>,
    pub notices: VecDeque<Notice>,
    /// The address and length of each buffer that waits for a MAD.
    pub mad_buffers: VecDeque<(u64, u64)>,
    /// The fragments so far of the MAD that is being sent.
    pub mad: Vec<u8>,
}

impl Card {
    /// The driver is about to free the object, so it must hear no more of it.
    pub fn forget(&mut self, gone: Source) -> Option<Owner> {
        self.notices.retain(
            |notice| !matches!(notice, Notice::Affiliated { source, .. } if *source == gone),
        );
        self.owners.remove(&gone)
    }

    /// The words of the module's `enum event` and its arguments.
    pub fn next_notice(&mut self) -> [u64; 3] {
        match self.notices.pop_front() {
            None => [0; 3],
            Some(Notice::Affiliated { code, source }) => [1, code, self.owners[&source].handle],
            Some(Notice::MadReceived { length, from_mac }) => [2, length, from_mac],
            Some(Notice::MadSent { cookie }) => [3, cookie, 0],
        }
    }
}

impl NotificationQueue {
    pub fn push(&mut self, dma: &Dma, handle: u64) -> Result<(), Unmapped> {
        // RoCE's count is the fourth of the status block's.
        const SHIFT: u32 = 3 * u16::BITS;
        dma.store(self.ring.address + 8 * u64::from(self.produced) % self.ring.bytes, handle)?;
        self.produced = self.produced.wrapping_add(1);
        dma.store(self.status_block, u64::from(self.produced) << SHIFT)
    }
}

/// The firmware's `roce_async_events_type` or `qed_iwarp_event_type`, if `qedr` takes it this way.
pub fn event_code(event: Event, iwarp: bool) -> Option<u64> {
    Some(match (event, iwarp) {
        (Event::SqDrained, false) => 2,
        (Event::SrqLimit, false) => 3,
        (Event::InvalidRequest, false) => 6,
        (Event::AccessError, false) => 8,
        (Event::QpFatal, false) => 9,
        (Event::CqOverrun, false) => 10,
        (Event::SrqEmpty, false) => 11,
        (Event::SrqLimit, true) => 15,
        (Event::SrqEmpty, true) => 16,
        _ => return None,
    })
}
