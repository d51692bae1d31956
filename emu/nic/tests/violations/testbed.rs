//! A NIC with one connected QP, in a machine that is an array. The fuzzers use it too.
//!
//! The machine asserts what must hold whatever the NIC is given: it writes only to its CQ and to
//! the writable region, and sends only well-formed packets, to its peer.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::time::{Duration, Instant};

use qedr_emu_api::config::Device;
use qedr_emu_api::{Count, Fault, RecordKind, RingInfo, Violation};
use qedr_hsi::*;
use qedr_nic::packet::Packet;
use qedr_nic::*;
use zerocopy::{Immutable, IntoBytes};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
pub const PEER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
pub const CQ_ICID: u16 = 1;
pub const RQ_ICID: u16 = 2;
pub const SQ_ICID: u16 = 3;

const PAGE: u64 = 4096;
pub const SQ: u64 = PAGE;
/// The RQ or the SRQ.
pub const RQ: u64 = 2 * PAGE;
pub const SRQ_PRODUCERS: u64 = 3 * PAGE;
pub const SQ_RECORD: u64 = SRQ_PRODUCERS + 8;
const CQ: Range<u64> = 4 * PAGE..5 * PAGE;
pub const WRITABLE: Range<u64> = 6 * PAGE..8 * PAGE;
pub const WRITABLE_KEY: u32 = 0x100;
pub const READ_ONLY: Range<u64> = 8 * PAGE..9 * PAGE;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Rc,
    Loopback,
    Srq,
    XrcSend,
}

pub struct Machine {
    pub memory: Vec<u8>,
    pub violations: Vec<Violation>,
    pub sent: Vec<Vec<u8>>,
    pub drops_doorbells: bool,
    now: Instant,
    peer: Ipv4Addr,
}

pub struct Testbed {
    pub nic: Nic,
    pub machine: Machine,
}

impl Testbed {
    /// The QP is in RTS, with both sequence numbers at 0. There are two DPM windows.
    pub fn new(kind: Kind, device: &Device) -> Self {
        let peer = if kind == Kind::Loopback { ADDRESS } else { PEER };
        let (memory, now) = (vec![0; 10 * PAGE as usize], Instant::now());
        let (violations, sent) = Default::default();
        let mut machine = Machine { memory, violations, sent, drops_doorbells: false, now, peer };
        let mut nic = Nic::new(ADDRESS, device);
        let ring = |address| RingInfo { address, bytes: PAGE };
        let page = nic.add_page(2, false);
        let cq = nic.add_cq(page, ring(CQ.start), PAGE as u32 / CQE_BYTES as u32);
        let all = Access(0xf);
        for (range, access) in [(WRITABLE, all), (READ_ONLY, Access::REMOTE_READ)] {
            let (address, length) = (range.start, range.end - range.start);
            nic.add_region(Region { pd: 0, address, iova: address, length, access });
        }
        let srq = SrqSpec { pd: 0, ring: ring(RQ), producers: SRQ_PRODUCERS, xrc: None };
        let receives = match kind {
            Kind::Rc | Kind::Loopback => Receives::Own { ring: ring(RQ), cq },
            Kind::Srq => Receives::Shared { srq: nic.add_srq(srq).unwrap(), cq },
            Kind::XrcSend => Receives::None,
        };
        let sends = Some(Sends { ring: ring(SQ), cq });
        nic.add_qp(RQ_ICID, QpSpec { page, pd: 0, cqe_handle: 7, sends, receives });
        nic.set_record(Recorded::Sq(RQ_ICID), SQ_RECORD);
        let attributes = Attributes {
            peer: peer.into(),
            access: all,
            max_fetches: 2,
            timeout: 14,
            retry_count: 2,
            ..Default::default()
        };
        nic.modify_qp(&mut machine, RQ_ICID, State::ReadyToSend, attributes);
        Self { nic, machine }
    }

    /// As the provider writes to memory.
    pub fn put(&mut self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let bytes = value.as_bytes();
        self.machine.memory[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// One store to the doorbell page.
    pub fn store(&mut self, offset: u32, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.nic.store(&mut self.machine, 0, offset, value.as_bytes());
    }

    pub fn ring(&mut self, offset: u32, icid: u16, value: u16) {
        self.store(offset, &RdmaPwmVal16Data { icid: icid.into(), value: value.into() });
    }

    /// Addresses the packet to the QP.
    pub fn receive(&mut self, packet: Packet) {
        let (qp_number, peer) = (self.nic.qp_number(RQ_ICID), self.machine.peer);
        self.nic.receive(&mut self.machine, peer, &Packet { qp_number, ..packet });
    }

    pub fn wait(&mut self, milliseconds: u64) {
        self.machine.now += Duration::from_millis(milliseconds);
        self.nic.tick(&mut self.machine);
    }
}

impl Memory for Machine {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        into.copy_from_slice(&self.memory[address as usize..][..into.len()]);
        Ok(())
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Unmapped> {
        let end = address + from.len() as u64;
        let is_within = |range: Range<u64>| range.start <= address && end <= range.end;
        assert!(
            from.is_empty() || is_within(CQ) || is_within(WRITABLE),
            "wrote {address:#x}..{end:#x}"
        );
        self.memory[address as usize..end as usize].copy_from_slice(from);
        Ok(())
    }

    fn load(&self, address: u64) -> Result<[u8; 8], Unmapped> {
        let mut word = [0; 8];
        self.read(address, &mut word).map(|()| word)
    }

    fn store(&mut self, address: u64, word: [u8; 8]) -> Result<(), Unmapped> {
        self.write(address, &word)
    }

    fn compare_exchange(&mut self, address: u64, old: u64, new: u64) -> Result<u64, Unmapped> {
        let found = u64::from_ne_bytes(self.load(address)?);
        self.store(address, if found == old { new } else { found }.to_ne_bytes()).map(|()| found)
    }
}

impl Wire for Machine {
    fn transmit(&mut self, _: u16, to: IpAddr, packet: &Packet) {
        assert_eq!(to, self.peer);
        let mut bytes = Vec::new();
        packet.emit(&mut bytes);
        assert_eq!(Packet::parse(&bytes).map(|parsed| parsed.payload), Some(packet.payload));
        self.sent.push(bytes);
    }

    fn answer_time(&self, _: u16, _: IpAddr, _: u32) -> Duration {
        Duration::ZERO
    }
}

impl Interrupts for Machine {
    fn raise(&mut self, _: Source, _: Event) {}
}

impl Host for Machine {
    fn now(&self) -> Instant {
        self.now
    }

    fn strikes(&mut self, fault: Fault) -> bool {
        fault == Fault::DroppedDoorbell && self.drops_doorbells
    }

    fn violation(&mut self, violation: Violation, _: fmt::Arguments) {
        self.violations.push(violation);
    }

    fn count(&mut self, _: Count) {}
    fn count_fault(&mut self, _: Fault) {}
    fn observe(&mut self, _: RecordKind, _: u16, _: u32, _: &[u8]) {}
}
