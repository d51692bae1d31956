//! This process's NICs and kernel objects, behind one lock.

use std::sync::Mutex;
use std::time::Instant;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::config::Config;
use qedr_nic::Nic;
use qedr_nic::iwarp::QpAddress;
use slab::Slab;

use crate::bus::{Bus, Slot};
use crate::driver::{Context, Driver};
use crate::process::{as_kernel, lock};
use crate::run::Run;
use crate::service::{Service, Wake};
use crate::wire::Datagram;

pub static MACHINE: Mutex<Option<Machine>> = Mutex::new(None);

pub struct Machine {
    pub config: &'static Config,
    pub nics: Vec<Nic>,
    /// What the kernel keeps for each NIC.
    pub drivers: Vec<Driver>,
    pub contexts: Slab<Context>,
    /// An iWARP QP that is ready to send and has no peer yet.
    pub unpaired: Option<QpAddress>,
    pub bus: Bus,
    /// An inert machine has none.
    pub service: Option<Service>,
}

/// Runs `work` on the machine, which the first call starts, and then all that follows from it.
pub fn with<T>(work: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
    as_kernel(|| {
        let mut slot = lock(&MACHINE);
        let machine = match &mut *slot {
            Some(machine) => machine,
            None => slot.insert(Machine::new(crate::run::current().ok_or(Errno::ENODEV)?)?),
        };
        let result = work(machine);
        machine.settle();
        result
    })
}

/// As [`with`], for a caller that exists only because the machine does.
pub fn if_running(work: impl FnOnce(&mut Machine)) {
    let _ = with(|machine| {
        work(machine);
        Ok(())
    });
}

/// What the service thread does when it wakes.
fn attend(wakes: &mut dyn Iterator<Item = Wake>) {
    if_running(|machine| {
        for wake in wakes {
            match wake {
                Wake::Timer => machine.service.iter_mut().for_each(Service::note_timer),
                Wake::Port(port) => machine.bus.wire.receive(port),
            }
        }
        machine.tick();
    });
}

impl Machine {
    fn new(run: &'static Run) -> Result<Self> {
        let config = &run.config;
        Ok(Self {
            config,
            nics: config
                .addresses
                .iter()
                .map(|address| Nic::new(*address, &config.device).with_quirks(&run.quirks))
                .collect(),
            drivers: (0..config.addresses.len())
                .map(|nic| Driver::new(run, nic))
                .collect::<Result<_>>()?,
            contexts: Slab::new(),
            unpaired: None,
            bus: Bus::new(run)?,
            service: (!config.device.inert).then(|| Service::start(attend)).transpose()?,
        })
    }

    /// A NIC, and what it is plugged into.
    pub fn nic(&mut self, index: usize) -> (&mut Nic, Slot<'_>) {
        (&mut self.nics[index], Slot { nic: index, bus: &mut self.bus })
    }

    /// Acts on the deadlines that have passed.
    pub fn tick(&mut self) {
        self.bus.wire.release_held(Instant::now());
        // A packet that has arrived must not time out.
        self.deliver_all();
        for index in 0..self.nics.len() {
            let (nic, mut host) = self.nic(index);
            nic.tick(&mut host);
        }
    }

    fn deliver_all(&mut self) {
        while let Some((nic, datagram)) = self.bus.wire.arrived.pop_front() {
            self.deliver(nic, &datagram);
        }
    }

    fn deliver(&mut self, index: usize, datagram: &Datagram) {
        if let Some(packet) = datagram.route.open(&datagram.bytes)
            && self.bus.admits(index, datagram)
        {
            let (nic, mut host) = self.nic(index);
            nic.receive(&mut host, datagram.route.from, &packet);
        }
    }

    fn settle(&mut self) {
        self.deliver_all();
        for (nic, source, event) in self.bus.interrupts.drain(..) {
            self.drivers[nic].listeners.tell(source, event);
        }
        let deadlines = self.nics.iter().filter_map(Nic::deadline).chain(self.bus.wire.deadline());
        if let (Some(service), Some(deadline)) = (&mut self.service, deadlines.min()) {
            service.wake_by(deadline);
        }
    }
}
