//! What Linux's uverbs layer and `qedr.ko` do for a program.
//!
//! [`write`] and [`ioctl`] decode the two forms of a command. Both end in the same methods of
//! [`Caller`], which take and give the structures of the `write` form.

mod context;
mod cq;
mod device;
mod events;
mod file;
mod ioctl;
mod iwarp;
mod memlock;
mod modify;
mod objects;
mod qp;
mod region;
mod srq;
mod write;
mod xrc;

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Violation;
use qedr_emu_api::config::Device;
use qedr_nic::{Host, Nic, QpId, QpTable};
use slab::Slab;

pub use context::Context;
pub use file::open;
pub use ioctl::Attribute;
pub use iwarp::QpAddress;
pub use objects::count_objects;

use crate::machine::Machine;
use crate::memory;
use crate::process::plain::{self, Plain};

/// What the kernel keeps for one NIC.
#[derive(Default)]
pub struct Driver {
    pub listeners: events::Listeners,
    pds: Slab<()>,
    xrcds: Slab<xrc::Domain>,
    qps: QpTable<qp::Qp>,
}

/// The machine, as seen through one open device file.
pub struct Caller<'a> {
    machine: &'a mut Machine,
    context: usize,
    /// Pages pinned for the object that this command is making.
    pinning: u64,
}

/// A place in the program for a response.
#[derive(Clone, Copy, Default)]
struct Buffer {
    address: u64,
    length: usize,
}

/// The driver's part of a command.
#[derive(Default)]
struct DriverData {
    request: Vec<u8>,
    response: Buffer,
}

impl Buffer {
    /// An older program gets as much as it has room for.
    fn put<T>(self, value: &T) -> Result<()> {
        memory::write_value(self.address, value, self.length)
    }
}

impl DriverData {
    fn request<T: Plain>(&self) -> T {
        plain::parse(&self.request)
    }
}

/// `Ok` if `condition` holds.
fn require(condition: bool, otherwise: Errno) -> Result<()> {
    condition.then_some(()).ok_or(otherwise)
}

impl<'a> Caller<'a> {
    fn new(machine: &'a mut Machine, context: usize) -> Self {
        Self { machine, context, pinning: 0 }
    }

    fn device(&self) -> &'static Device {
        &self.machine.config.device
    }

    pub fn nic_index(&self) -> usize {
        self.machine.contexts[self.context].nic
    }

    fn context(&mut self) -> &mut Context {
        &mut self.machine.contexts[self.context]
    }

    fn driver(&mut self) -> &mut Driver {
        let index = self.nic_index();
        &mut self.machine.drivers[index]
    }

    fn nic(&mut self) -> &mut Nic {
        self.machine.nic(self.nic_index()).0
    }

    /// Runs `work` on the NIC, with the QP's own context at its icid.
    fn with_qp<T>(&mut self, id: QpId, work: impl FnOnce(&mut Nic, u16) -> T) -> T {
        let index = self.nic_index();
        self.machine.drivers[index].qps.visit(&mut self.machine.nics[index], id, work)
    }

    fn violation(&mut self, violation: Violation, details: std::fmt::Arguments) {
        self.machine.nic(self.nic_index()).1.violation(violation, details);
    }
}
