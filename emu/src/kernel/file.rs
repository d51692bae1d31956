//! An open `/dev/infiniband/uverbsN`.

use std::fs;
use std::os::fd::RawFd;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::Result;
use nix::errno::Errno;
use qedr_emu_api::Fault;
use qedr_emu_api::config::{KernelLimit, OUR_PROVIDER_LINK, PROVIDER_LINK};

use super::caller::{Caller, require};
use super::{ioctl, write};
use crate::driver::Context;
use crate::machine::{self, Machine};
use crate::node::{self, Node, Opener};
use crate::process::{Uninterrupted, errno, provider};
use crate::run::Run;

struct File {
    context: usize,
    opener: Opener,
    has_had_command: AtomicBool,
}

pub fn open(nic: usize) -> Result<RawFd> {
    let descriptor = fs::File::open("/dev/null").map_err(errno)?;
    let context = machine::with(|machine| Ok(machine.contexts.insert(Context::new(nic))))?;
    let file = File { context, opener: Opener::current(), has_had_command: false.into() };
    Ok(node::register(descriptor.into(), Arc::new(file)))
}

impl<'a> Caller<'a> {
    pub fn of(machine: &'a mut Machine, descriptor: RawFd) -> Result<Self> {
        Ok(Self::new(machine, node::get_as::<File>(descriptor).ok_or(Errno::EBADF)?.context))
    }
}

impl File {
    /// Does `work`, unless `fault` strikes first.
    fn call<T>(&self, fault: Fault, work: impl FnOnce(&mut Caller) -> Result<T>) -> Result<T> {
        if !self.has_had_command.swap(true, Relaxed) {
            crate::run::current().and_then(note_provider);
        }
        machine::with(|machine| {
            require(!machine.bus.inject(fault), Errno::ENOMEM)?;
            work(&mut Caller::new(machine, self.context))
        })
    }
}

/// Links the run's directory to the first provider that serves a device, or to any wrong one.
fn note_provider(run: &Run) -> Option<()> {
    let _whole = Uninterrupted::new();
    let (library, link) = (provider::on_stack()?, run.directory.join(PROVIDER_LINK));
    if library.ends_with(OUR_PROVIDER_LINK) == run.config.stock {
        let _ = fs::remove_file(&link);
    }
    symlink(library, link).ok()
}

impl Node for File {
    fn write(&self, bytes: &[u8]) -> Result<usize> {
        self.opener.permit_write()?;
        self.call(Fault::FailedCommand, |caller| write::run(caller, bytes)).map(|()| bytes.len())
    }

    fn ioctl(&self, request: u32, argument: u64) -> Result<()> {
        let has_ioctl =
            crate::run::config().is_some_and(|config| !config.device.has(KernelLimit::WriteOnly));
        require(has_ioctl && request == ioctl::REQUEST, Errno::ENOTTY)?;
        self.call(Fault::FailedCommand, |caller| ioctl::run(caller, argument))
    }

    fn mmap(&self, length: usize, flags: i32, offset: u64) -> Result<u64> {
        require(flags & libc::MAP_SHARED != 0, Errno::EINVAL)?;
        self.call(Fault::FailedMmap, |caller| caller.mmap(offset, length))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        machine::if_running(|machine| Caller::new(machine, self.context).close());
    }
}
