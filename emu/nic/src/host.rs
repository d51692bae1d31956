//! What a NIC needs from the machine that it is plugged into.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use qedr_emu_api::{Count, Fault, RecordKind, Violation};

use crate::packet::Packet;

/// There is no memory at the address, or it cannot be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unmapped;

/// The object that an [`Event`] is about: a CQ's or QP's icid, or an SRQ's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Cq(u16),
    Qp(u16),
    Srq(u16),
}

/// An interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed CQ has a new entry.
    Completion,
    CqOverrun,
    InvalidRequest,
    AccessError,
    QpFatal,
    SqDrained,
    SrqLimit,
    SrqEmpty,
}

/// DMA. What an address means is up to the host, which gave it to the NIC.
pub trait Memory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unmapped>;
    /// The last byte becomes visible last.
    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Unmapped>;
    /// Reads eight bytes at one instant.
    fn load(&self, address: u64) -> Result<[u8; 8], Unmapped>;
    /// Writes eight bytes at one instant, after all earlier writes.
    fn store(&mut self, address: u64, word: [u8; 8]) -> Result<(), Unmapped>;
    /// Returns what was there.
    fn compare_exchange(&mut self, address: u64, old: u64, new: u64) -> Result<u64, Unmapped>;
}

/// Carries transport packets, in whatever headers the host has for the QP with `icid`.
pub trait Wire {
    fn transmit(&mut self, icid: u16, to: IpAddr, packet: &Packet);
    /// How long a healthy QP at the other end may take to answer.
    fn answer_time(&self, icid: u16, to: IpAddr, qp_number: u32) -> Duration;
}

pub trait Interrupts {
    fn raise(&mut self, source: Source, event: Event);
}

/// Those three, a clock, and whoever watches the NIC and injects its faults.
pub trait Host: Memory + Wire + Interrupts {
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Decides whether `fault` strikes at this opportunity.
    fn strikes(&mut self, fault: Fault) -> bool;
    fn count(&mut self, count: Count);
    fn count_fault(&mut self, fault: Fault);
    fn violation(&mut self, violation: Violation, details: fmt::Arguments);
    /// The arguments are the fields of a [`qedr_emu_api::Record`].
    fn observe(&mut self, kind: RecordKind, queue: u16, offset: u32, bytes: &[u8]);
}
