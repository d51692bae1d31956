//! A descriptor that is readable while something waits for the program.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::Result;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};

use crate::process::{self, errno};

/// Keeps one byte in a socket pair while it is set.
pub struct Ready {
    readable: OwnedFd,
    writable: OwnedFd,
}

impl Ready {
    pub fn new() -> Result<Self> {
        let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
        let (readable, writable) = socket::socketpair(family, SockType::Stream, None, flags)?;
        Ok(Self { readable, writable })
    }

    /// For the program. If it sets `O_NONBLOCK` there, [`Self::wait`] does not block either.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.readable.try_clone().map_err(errno)
    }

    /// It must be clear.
    pub fn set(&self) {
        let _ = socket::send(self.writable.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
    }

    pub fn clear(&self) {
        let _ = socket::recv(self.readable.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT);
    }

    pub fn wait(&self) -> Result<()> {
        process::wait_until_readable(self.readable.as_fd())
    }
}
