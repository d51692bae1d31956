//! What the NICs are plugged into: the guest's memory and interrupts, and the switch.

use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use qedr_emu_api::config::mac;
use qedr_emu_api::{Count, Fault, Record, RecordKind, Violation};
use qedr_nic::frame::{Envelope, Route};
use qedr_nic::packet::Packet;
use qedr_nic::{Event, Host, Interrupts, Memory, Source, Unmapped, Wire};

use crate::card::{Card, Notice, event_code};
use crate::dma::Dma;
use crate::interrupter::{Interrupter, Line};
use crate::switch::Switch;
use crate::watch::Watch;
use crate::{ADDRESSES, NICS};

/// Soft-RoCE answers only when the guest's one slow CPU gets round to it.
const SOFT_ROCE_ANSWER_TIME: Duration = Duration::from_secs(1);

pub struct Bus {
    pub iwarp: bool,
    pub cards: [Card; NICS],
    pub dma: Dma,
    pub interrupter: Interrupter,
    pub switch: Switch,
    pub watch: Watch,
}

/// The bus as one NIC sees it.
pub struct Slot<'a> {
    pub nic: usize,
    pub bus: &'a mut Bus,
}

impl Slot<'_> {
    pub fn card(&mut self) -> &mut Card {
        &mut self.bus.cards[self.nic]
    }

    pub fn notify(&mut self, notice: Notice) {
        self.card().notices.push_back(notice);
        self.bus.interrupter.raise(self.nic, Line::Events);
    }

    pub fn send_frame(&mut self, frame: Vec<u8>) {
        if !self.card().is_dead {
            self.bus.switch.incoming.push_back((self.nic, frame));
        }
    }

    fn envelope(&self, icid: u16, to: IpAddr) -> Option<Envelope> {
        match (self.bus.iwarp, to) {
            (true, IpAddr::V4(to)) => Some(Route { from: ADDRESSES[self.nic], to }.envelope()),
            _ => self.bus.cards[self.nic].envelopes.get(&icid).copied(),
        }
    }
}

impl Memory for Slot<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        self.bus.dma.read(address, into)
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Unmapped> {
        self.bus.dma.write(address, from)
    }

    fn load(&self, address: u64) -> Result<[u8; 8], Unmapped> {
        self.bus.dma.load(address).map(u64::to_ne_bytes)
    }

    fn store(&mut self, address: u64, word: [u8; 8]) -> Result<(), Unmapped> {
        self.bus.dma.store(address, u64::from_ne_bytes(word))
    }

    fn compare_exchange(&mut self, address: u64, old: u64, new: u64) -> Result<u64, Unmapped> {
        let word = self.bus.dma.word(address)?;
        Ok(word.compare_exchange(old, new, SeqCst, SeqCst).unwrap_or_else(|found| found))
    }
}

impl Wire for Slot<'_> {
    fn transmit(&mut self, icid: u16, to: IpAddr, packet: &Packet) {
        if let Some(envelope) = self.envelope(icid, to) {
            self.send_frame(envelope.seal(packet));
        }
    }

    fn answer_time(&self, icid: u16, to: IpAddr, _: u32) -> Duration {
        match self.envelope(icid, to) {
            Some(envelope) if envelope.to_mac == mac(ADDRESSES[NICS]) => SOFT_ROCE_ANSWER_TIME,
            _ => Duration::ZERO,
        }
    }
}

impl Interrupts for Slot<'_> {
    fn raise(&mut self, source: Source, event: Event) {
        let Bus { cards, dma, interrupter, iwarp, .. } = self.bus;
        let card = &mut cards[self.nic];
        let Some(owner) = card.owners.get_mut(&source) else { return };
        if let Some(code) = event_code(event, *iwarp) {
            self.notify(Notice::Affiliated { code, source });
        } else if let (Event::Completion, Some(queue)) = (event, &mut card.notifications)
            && queue.push(dma, owner.handle).is_ok()
        {
            owner.notified = owner.notified.wrapping_add(1);
            interrupter.raise(self.nic, Line::Completions);
        }
    }
}

impl Host for Slot<'_> {
    fn strikes(&mut self, fault: Fault) -> bool {
        self.bus.watch.strikes(fault)
    }

    fn count(&mut self, count: Count) {
        self.bus.watch.count(count);
    }

    fn count_fault(&mut self, fault: Fault) {
        self.bus.watch.count(fault);
    }

    fn violation(&mut self, violation: Violation, details: fmt::Arguments) {
        self.bus.watch.violation(self.nic, violation, details);
    }

    fn observe(&mut self, kind: RecordKind, queue: u16, offset: u32, bytes: &[u8]) {
        let source = match kind {
            RecordKind::Cqe | RecordKind::CqDoorbell => Source::Cq(queue),
            RecordKind::SrqWqe => Source::Srq(queue),
            _ => Source::Qp(queue & !1),
        };
        let (owners, nic) = (&self.bus.cards[self.nic].owners, self.nic as u8);
        self.bus.watch.observe(|| {
            let pid = owners.get(&source).map_or(0, |owner| owner.process);
            Record { pid, nic, kind, queue, offset, bytes: bytes.into() }
        });
    }
}
