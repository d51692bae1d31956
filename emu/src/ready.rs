//! A descriptor that is readable while something waits for the program.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, setsockopt, sockopt};

use crate::process::{self, errno};

/// Keeps one byte in a socket pair while a queue holds events.
pub struct Ready {
    readable: OwnedFd,
    writable: OwnedFd,
}

impl Ready {
    pub fn new() -> Result<Self> {
        let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
        let (readable, writable) = socket::socketpair(family, SockType::Stream, None, flags)?;
        // Linux never reports an event file as writable. Nor is a socket whose buffer is used up.
        setsockopt(&readable, sockopt::SndBuf, &0)?;
        socket::send(readable.as_raw_fd(), &[0; 2048], MsgFlags::MSG_DONTWAIT)?;
        Ok(Self { readable, writable })
    }

    /// For the program. If it sets `O_NONBLOCK` there, [`Self::wait`] does not block either.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.readable.try_clone().map_err(errno)
    }

    /// To be called when the queue has gone from `before` events to `after`.
    ///
    /// Linux wakes the file's waiters for each event, even if an earlier one is unread, and
    /// edge-triggered epoll relies on that. So a new byte takes the place of the old.
    pub fn follow(&self, before: usize, after: usize) {
        let has_grown = after > before;
        if has_grown {
            let _ = socket::send(self.writable.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
        }
        if before != 0 && (has_grown || after == 0) {
            let _ = socket::recv(self.readable.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT);
        }
    }

    pub fn wait(&self) -> Result<()> {
        process::wait_until_readable(self.readable.as_fd())
    }

    /// Puts a new, empty socket pair behind this and the program's `descriptors`.
    pub fn renew(&self, descriptors: &[RawFd]) -> Result<()> {
        let (new, flags) = (Self::new()?, fcntl(&self.readable, FcntlArg::F_GETFL)?);
        fcntl(&new.readable, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags)))?;
        process::redirect(self.writable.as_raw_fd(), new.writable.as_fd())?;
        let mut all = descriptors.iter().copied().chain([self.readable.as_raw_fd()]);
        all.try_for_each(|descriptor| process::redirect(descriptor, new.readable.as_fd()))
    }
}
