//! The guest's interrupts. QEMU's proxy device can raise them only through KVM, so they are those
//! of an `ivshmem-doorbell` device, whose server this is.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::NICS;

/// Each NIC has these, in this order.
#[derive(Clone, Copy)]
pub enum Line {
    Completions,
    Events,
}

pub const VECTORS: usize = 2 * NICS;

pub struct Interrupter {
    vectors: Vec<EventFd>,
    socket: UnixStream,
}

impl Interrupter {
    /// Also gives QEMU's socket.
    pub fn new() -> io::Result<(Self, UnixStream)> {
        const VERSION: i64 = 0;
        const GUEST: i64 = 0;
        const MEMORY: i64 = -1;
        let (socket, theirs) = UnixStream::pair()?;
        let vector = |_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let this = Self { vectors: (0..VECTORS).map(vector).collect::<Result<_, _>>()?, socket };
        // The device insists on memory, which nobody uses.
        let memory = File::from(memfd_create("ivshmem", MFdFlags::MFD_CLOEXEC)?);
        memory.set_len(4096)?;
        this.say(VERSION, None)?;
        this.say(GUEST, None)?;
        this.say(MEMORY, Some(memory.as_raw_fd()))?;
        this.vectors.iter().try_for_each(|vector| this.say(GUEST, Some(vector.as_raw_fd())))?;
        Ok((this, theirs))
    }

    fn say(&self, number: i64, descriptor: Option<RawFd>) -> nix::Result<()> {
        let rights =
            descriptor.is_some().then_some(ControlMessage::ScmRights(descriptor.as_slice()));
        let (socket, bytes) = (self.socket.as_raw_fd(), number.to_le_bytes());
        sendmsg::<()>(socket, &[IoSlice::new(&bytes)], rights.as_slice(), MsgFlags::empty(), None)
            .map(drop)
    }

    pub fn raise(&self, nic: usize, line: Line) {
        // It fails only if the interrupt is pending already.
        let _ = self.vectors[2 * nic + line as usize].write(1);
    }
}
