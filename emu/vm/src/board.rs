//! Puts the parts together, describes them to QEMU, and serves the guest.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use qedr_emu_api::config::{KernelLimit, mac};
use qedr_emu_api::{Counters, Fault, Violation};
use qedr_nic::Nic;
use qedr_nic::frame::Frame;
use qedr_nic::packet::Packet;

use crate::Logs;
use crate::bus::{Bus, Slot};
use crate::dma::Dma;
use crate::firmware::Firmware;
use crate::interrupter::{Interrupter, VECTORS};
use crate::proxy::{Access, Function};
use crate::ram::{RAM_BYTES, Ram};
use crate::settings::Settings;
use crate::switch::{self, Switch};
use crate::watch::Watch;
use crate::{ADDRESSES, MTU, NICS, mad};

/// Frames switched before the guest gets a turn.
const BATCH: usize = 1024;

/// Arguments for QEMU, and the descriptors that they name.
#[derive(Default)]
pub struct Hardware {
    pub arguments: Vec<String>,
    pub descriptors: Vec<OwnedFd>,
}

pub struct Board {
    functions: Vec<Function>,
    firmware: Firmware,
    bus: Bus,
}

/// What the NICs saw of the command.
pub struct Report {
    pub counters: Counters,
    /// Whether it opened one.
    pub has_served: bool,
}

impl Hardware {
    /// Adds arguments that hold no spaces.
    pub fn add(&mut self, line: impl AsRef<str>) {
        self.arguments.extend(line.as_ref().split(' ').map(String::from));
    }

    /// Returns the number by which QEMU will know it.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> RawFd {
        let descriptor = descriptor.into();
        let number = descriptor.as_raw_fd();
        self.descriptors.push(descriptor);
        number
    }
}

impl Board {
    /// Counts, logs and faults wait until `has_started` is set. The machine must use the memory
    /// backend `ram`, and have a PCI bus.
    pub fn new(
        settings: &Settings,
        logs: Logs,
        has_started: Arc<AtomicBool>,
        qemu: &mut Hardware,
    ) -> io::Result<Self> {
        let (ram, file) = Ram::new()?;
        let path = format!("/proc/self/fd/{}", qemu.pass(file));
        qemu.add(format!("-m {RAM_BYTES}B"));
        qemu.add(format!(
            "-object memory-backend-file,id=ram,size={RAM_BYTES},share=on,mem-path={path}"
        ));

        let (interrupter, socket) = Interrupter::new()?;
        let socket = qemu.pass(socket);
        qemu.add(format!("-chardev socket,id=interrupts,fd={socket}"));
        qemu.add(format!("-device ivshmem-doorbell,chardev=interrupts,vectors={VECTORS}"));

        let mut switch = Switch::default();
        for (port, address) in ADDRESSES.into_iter().enumerate() {
            let socket = qemu.pass(switch.add_port()?);
            let mac = mac(address).map(|byte| format!("{byte:02x}")).join(":");
            qemu.add(format!("-netdev dgram,id=port{port},local.type=fd,local.str={socket}"));
            qemu.add(format!(
                "-device virtio-net-pci,netdev=port{port},romfile=,mac={mac},host_mtu={MTU}"
            ));
        }

        let mut functions = Vec::new();
        for nic in 0..NICS {
            let (function, socket) = Function::new(!settings.device.has(KernelLimit::NoAtomics))?;
            let socket = qemu.pass(socket);
            qemu.add(format!("-device x-pci-proxy-dev,id=qedr{nic},fd={socket}"));
            functions.push(function);
        }

        let (dma, watch) = (Dma::new(ram), Watch::new(&settings.faults, logs, has_started));
        let (iwarp, cards) = (settings.device.iwarp, Default::default());
        let bus = Bus { iwarp, cards, dma, interrupter, switch, watch };
        Ok(Self { functions, firmware: Firmware::new(settings), bus })
    }

    /// Returns when QEMU has ended.
    pub fn serve(mut self) -> io::Result<Report> {
        let has_gone =
            [ErrorKind::UnexpectedEof, ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
        loop {
            match self.step() {
                Ok(()) => {}
                Err(error) if has_gone.contains(&error.kind()) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(Report { counters: self.bus.watch.counters(), has_served: self.bus.watch.has_served })
    }

    fn step(&mut self) -> io::Result<()> {
        for ready in self.wait()? {
            match ready.checked_sub(NICS) {
                None => self.serve_function(ready)?,
                Some(port) => self.bus.switch.receive(port),
            }
        }
        self.bus.switch.release_held();
        // A packet that has arrived must not time out.
        if self.switch_frames() {
            for (index, nic) in self.firmware.nics.iter_mut().enumerate() {
                nic.tick(&mut Slot { nic: index, bus: &mut self.bus });
            }
        }
        self.bus.switch.flush();
        Ok(())
    }

    /// Gives those that are ready, of the functions and then the ports.
    fn wait(&self) -> io::Result<Vec<usize>> {
        let switch = &self.bus.switch;
        let deadline =
            self.firmware.nics.iter().filter_map(Nic::deadline).chain(switch.deadline()).min();
        let timeout = match switch.incoming.is_empty() && switch.outgoing.is_empty() {
            true => deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            false => Some(Duration::ZERO),
        };
        let functions =
            self.functions.iter().map(|function| PollFd::new(function.as_fd(), PollFlags::POLLIN));
        let mut watched: Vec<_> = functions.chain(switch.watched()).collect();
        match ppoll(&mut watched, timeout.map(Into::into), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok((0..watched.len()).filter(|index| watched[*index].any() == Some(true)).collect())
    }

    fn serve_function(&mut self, nic: usize) -> io::Result<()> {
        let Self { functions, firmware, bus } = self;
        let page_bytes = firmware.page_bytes();
        functions[nic].serve(|access| match access {
            // With no mailbox, there is nowhere to report the mistake.
            Access::Command { mailbox } => drop(firmware.obey(bus, nic, mailbox)),
            Access::DoorbellStore { offset, bytes } => {
                let (page, offset) = ((offset / page_bytes) as usize, offset % page_bytes);
                firmware.nics[nic].store(&mut Slot { nic, bus }, page, offset, bytes);
            }
            Access::DoorbellLoad { offset } => {
                let details = format_args!("a load from {:#x}", offset % page_bytes);
                bus.watch.violation(nic, Violation::DoorbellNotAStore, details);
            }
        })
    }

    /// Tells whether none is left.
    fn switch_frames(&mut self) -> bool {
        for _ in 0..BATCH {
            if let Some((to, frame)) = self.bus.switch.outgoing.pop_front() {
                self.deliver(to, frame);
            } else if let Some((from, frame)) = self.bus.switch.incoming.pop_front() {
                self.forward(from, frame);
            } else {
                return true;
            }
        }
        false
    }

    /// As on the emulator, the connection manager's traffic meets no faults.
    fn forward(&mut self, from: usize, bytes: Vec<u8>) {
        let Bus { switch, watch, .. } = &mut self.bus;
        let frame = Frame::parse(&bytes).inspect(|_| watch.capture(&bytes));
        let is_exposed = frame
            .and_then(|frame| frame.transport())
            .is_some_and(|packet| mad::in_packet(packet).is_none());
        if is_exposed && watch.inject(Fault::LostPacket) {
            return;
        }
        let is_held = is_exposed && watch.inject(Fault::ReorderedPacket);
        let send = if is_held { Switch::hold } else { Switch::forward };
        switch::destinations(from, &bytes).for_each(|to| send(switch, to, bytes.clone()));
    }

    fn deliver(&mut self, to: usize, bytes: Vec<u8>) {
        let Some(frame) = Frame::parse(&bytes).filter(|_| to < NICS) else {
            return self.bus.switch.send_to_interface(to, bytes);
        };
        let is_alive = !self.bus.cards[to].is_dead;
        let Some(transport) = frame.transport().filter(|_| is_alive) else { return };
        let mut slot = Slot { nic: to, bus: &mut self.bus };
        if let Some(mad) = mad::in_packet(transport) {
            mad::deliver(&mut slot, &frame, mad);
        } else if to + 1 == NICS && slot.bus.watch.inject(Fault::DeadNic) {
            slot.card().is_dead = true;
        } else if let Some(packet) = Packet::parse(transport) {
            self.firmware.nics[to].receive(&mut slot, frame.source(), &packet);
        }
    }
}
