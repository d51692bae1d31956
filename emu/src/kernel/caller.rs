//! What every command has: the context that gave it, and its buffers.

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Violation;
use qedr_emu_api::config::Device;
use qedr_nic::{Host, Nic, QpId};
use zerocopy::FromBytes;

use crate::driver::{Context, Driver};
use crate::machine::Machine;
use crate::process::memory;
use crate::process::plain;

/// The machine, as seen through one open device file.
pub struct Caller<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) context: usize,
    /// Pages pinned for the object that this command is making.
    pub(super) pinning: u64,
}

/// A place in the program for a response.
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub(super) address: u64,
    pub(super) length: usize,
}

/// The driver's part of a command.
#[derive(Default)]
pub struct DriverData {
    pub(super) request: Vec<u8>,
    pub(super) response: Buffer,
}

impl Buffer {
    /// An older program gets as much as it has room for.
    pub(super) fn put<T>(self, value: &T) -> Result<()> {
        memory::write_value(self.address, value, self.length)
    }
}

impl DriverData {
    pub(super) fn request<T: FromBytes>(&self) -> T {
        plain::parse(&self.request)
    }
}

/// `Ok` if `condition` holds.
pub fn require(condition: bool, otherwise: Errno) -> Result<()> {
    condition.then_some(()).ok_or(otherwise)
}

impl<'a> Caller<'a> {
    pub(super) fn new(machine: &'a mut Machine, context: usize) -> Self {
        Self { machine, context, pinning: 0 }
    }

    pub(super) fn device(&self) -> &'static Device {
        &self.machine.config.device
    }

    pub fn nic_index(&self) -> usize {
        self.machine.contexts[self.context].nic
    }

    pub(super) fn context(&mut self) -> &mut Context {
        &mut self.machine.contexts[self.context]
    }

    pub(super) fn driver(&mut self) -> &mut Driver {
        let index = self.nic_index();
        &mut self.machine.drivers[index]
    }

    pub(super) fn nic(&mut self) -> &mut Nic {
        self.machine.nic(self.nic_index()).0
    }

    /// Runs `work` on the NIC, with the QP's own context at its icid.
    pub(super) fn with_qp<T>(&mut self, id: QpId, work: impl FnOnce(&mut Nic, u16) -> T) -> T {
        let index = self.nic_index();
        self.machine.drivers[index].qps.visit(&mut self.machine.nics[index], id, work)
    }

    pub(super) fn violation(&mut self, violation: Violation, details: std::fmt::Arguments) {
        self.machine.nic(self.nic_index()).1.violation(violation, details);
    }
}
