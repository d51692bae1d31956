//! This process's NICs and kernel objects, behind one lock.

use std::mem;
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

pub static MACHINE: Mutex<Power> = Mutex::new(Power::Off(None));

#[expect(clippy::large_enum_variant, reason = "there is one in each process")]
pub enum Power {
    /// Most forked children use no verb, so a child's machine has no thread or file until one does.
    Off(Option<Records>),
    On(Machine),
}

/// The part of a machine that a forked child inherits: its NICs, drivers and contexts.
type Records = (Vec<Nic>, Vec<Driver>, Slab<Context>);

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
    as_kernel(|| lock(&MACHINE).start()?.run(work))
}

/// As [`with`], but it does nothing in a forked child whose machine has not started.
pub fn if_running(work: impl FnOnce(&mut Machine)) {
    as_kernel(|| {
        if let Power::On(machine) = &mut *lock(&MACHINE) {
            machine.run(work);
        }
    });
}

impl Power {
    fn start(&mut self) -> Result<&mut Machine> {
        if let Self::Off(inherited) = self {
            *self = Self::On(Machine::new(crate::run::current().ok_or(Errno::ENODEV)?, inherited)?);
        }
        let Self::On(machine) = self else { unreachable!("it has just been started") };
        Ok(machine)
    }

    /// In a forked child: keeps the objects, and closes its copies of the parent's sockets and logs.
    pub fn leave_to_parent(&mut self) {
        *self = match mem::replace(self, Self::Off(None)) {
            Self::On(Machine { mut nics, mut drivers, mut contexts, .. }) => {
                nics.iter_mut().for_each(Nic::leave_to_parent);
                drivers.iter_mut().for_each(|driver| driver.qps.leave_to_parent());
                contexts.iter_mut().for_each(|(_, context)| context.leave_to_parent());
                Self::Off(Some((nics, drivers, contexts)))
            }
            off => off,
        };
    }
}

fn new_records(run: &Run) -> Result<Records> {
    let Config { addresses, device, .. } = &run.config;
    let nics = addresses.iter().map(|address| Nic::new(*address, device).with_quirks(&run.quirks));
    let drivers = (0..addresses.len()).map(|nic| Driver::new(run, nic));
    Ok((nics.collect(), drivers.collect::<Result<_>>()?, Slab::new()))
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
    fn new(run: &'static Run, inherited: &mut Option<Records>) -> Result<Self> {
        let (config, bus) = (&run.config, Bus::new(run)?);
        let service = (!config.device.inert).then(|| Service::start(attend)).transpose()?;
        let (nics, drivers, contexts) = inherited.take().map_or_else(|| new_records(run), Ok)?;
        Ok(Self { config, nics, drivers, contexts, unpaired: None, bus, service })
    }

    fn run<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let result = work(self);
        self.settle();
        result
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
