//! What the NICs are plugged into: memory, the wire, interrupts, and those who watch.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use qedr_emu_api::{Count, Fault, RecordKind, Violation};
use qedr_nic::frame::Route;
use qedr_nic::packet::Packet;
use qedr_nic::{Event, Host, IN_PARENT, Injector, Interrupts, Memory, Source, Unmapped};

use crate::output::Output;
use crate::process::memory;
use crate::run::Run;
use crate::wire::{self, Datagram, Wire};

/// A NIC in another process answers only when that process is scheduled, which a real one does
/// not wait for.
const OTHER_PROCESS_ANSWER_TIME: Duration = Duration::from_millis(250);

pub struct Bus {
    addresses: &'static [Ipv4Addr],
    is_dead: Vec<bool>,
    pub wire: Wire,
    pub faults: Injector,
    pub output: Output,
    /// Those that the kernel has yet to handle, each with its NIC.
    pub interrupts: Vec<(usize, Source, Event)>,
}

/// The bus as one NIC sees it.
pub struct Slot<'a> {
    pub nic: usize,
    pub bus: &'a mut Bus,
}

impl Bus {
    pub fn new(run: &'static Run) -> nix::Result<Self> {
        Ok(Self {
            addresses: &run.config.addresses,
            is_dead: vec![false; run.config.addresses.len()],
            wire: Wire::default(),
            faults: Injector::new(&run.config.faults),
            output: Output::new(run)?,
            interrupts: Vec::new(),
        })
    }

    /// Decides whether `fault` strikes at this opportunity, and counts it if so.
    pub fn inject(&mut self, fault: Fault) -> bool {
        let strikes = self.faults.strikes(fault);
        if strikes {
            self.output.count(fault);
        }
        strikes
    }

    /// Whether a NIC takes a packet that has reached it.
    pub fn admits(&mut self, nic: usize, datagram: &Datagram) -> bool {
        // The run's own packets were captured as they left.
        if !self.addresses.contains(&datagram.route.from) {
            self.output.capture(datagram);
        }
        if nic + 1 == self.addresses.len() && !self.is_dead[nic] && self.inject(Fault::DeadNic) {
            self.is_dead[nic] = true;
        }
        !self.is_dead[nic]
    }
}

/// Runs `access`, unless the address is in the pages of this process's parent. Those read as zeros
/// here, and what is written to them is lost.
fn reach<T: Default>(address: u64, access: impl FnOnce() -> nix::Result<T>) -> Result<T, Unmapped> {
    if address & IN_PARENT == 0 { access().or(Err(Unmapped)) } else { Ok(T::default()) }
}

impl Memory for Slot<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        into.fill(0);
        reach(address, || memory::read(address, into))
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Unmapped> {
        reach(address, || memory::write(address, from))
    }

    fn load(&self, address: u64) -> Result<[u8; 8], Unmapped> {
        reach(address, || memory::load(address))
    }

    fn store(&mut self, address: u64, word: [u8; 8]) -> Result<(), Unmapped> {
        reach(address, || memory::store(address, word))
    }

    fn compare_exchange(&mut self, address: u64, old: u64, new: u64) -> Result<u64, Unmapped> {
        reach(address, || memory::compare_exchange(address, old, new))
    }
}

/// The kernel gives the NICs each peer by its loopback address, whatever the GID.
impl qedr_nic::Wire for Slot<'_> {
    fn transmit(&mut self, _: u16, to: IpAddr, packet: &Packet) {
        let bus = &mut *self.bus;
        let (IpAddr::V4(to), false) = (to, bus.is_dead[self.nic]) else { return };
        let route = Route { from: bus.addresses[self.nic], to };
        let datagram = Datagram { route, bytes: route.seal(packet) };
        bus.output.capture(&datagram);
        if !bus.inject(Fault::LostPacket) {
            let send = if bus.inject(Fault::ReorderedPacket) { Wire::hold } else { Wire::send };
            send(&mut bus.wire, wire::address_of(to, packet.qp_number), datagram);
        }
    }

    fn answer_time(&self, _: u16, to: IpAddr, qp_number: u32) -> Duration {
        let IpAddr::V4(to) = to else { return Duration::ZERO };
        match self.bus.wire.local_nic(wire::address_of(to, qp_number)) {
            Some(_) => Duration::ZERO,
            None => OTHER_PROCESS_ANSWER_TIME,
        }
    }
}

impl Interrupts for Slot<'_> {
    fn raise(&mut self, source: Source, event: Event) {
        self.bus.interrupts.push((self.nic, source, event));
    }
}

impl Host for Slot<'_> {
    fn strikes(&mut self, fault: Fault) -> bool {
        self.bus.faults.strikes(fault)
    }

    fn count(&mut self, count: Count) {
        self.bus.output.count(count);
    }

    fn count_fault(&mut self, fault: Fault) {
        self.bus.output.count(fault);
    }

    fn violation(&mut self, violation: Violation, details: fmt::Arguments) {
        self.bus.output.violation(self.nic, violation, details);
    }

    fn observe(&mut self, kind: RecordKind, queue: u16, offset: u32, bytes: &[u8]) {
        self.bus.output.observe(self.nic, kind, queue, offset, bytes);
    }
}
