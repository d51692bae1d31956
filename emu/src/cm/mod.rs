//! The RDMA connection manager, `/dev/infiniband/rdma_cm`.
//!
//! Programs see what Linux shows them on a RoCE port. Between processes the handshake travels on
//! local sockets rather than as management datagrams: see [`link`].

mod address;
mod command;
mod connection;
mod event;
mod id;
mod link;
mod manager;
mod qp_attr;
pub mod service;

use std::os::fd::RawFd;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;

use crate::node::{self, Node, Opener};
use crate::ready::Ready;
use event::{ChannelKey, EventQueue};
use id::Host;

/// One open `/dev/infiniband/rdma_cm`. Closing it destroys its ids.
struct Channel {
    key: ChannelKey,
    host: Host,
    ready: Arc<Ready>,
    opener: Opener,
}

/// The descriptor is readable while an event waits.
pub fn open() -> Result<RawFd> {
    // iWARP connects over TCP and in another way, and the emulator does not speak it.
    let config = crate::run::config().filter(|config| !config.device.iwarp).ok_or(Errno::ENODEV)?;
    let ready = Arc::new(Ready::new()?);
    let (descriptor, queue) = (ready.descriptor()?, EventQueue::new(Arc::clone(&ready)));
    let key = service::with_manager(|manager| Ok(manager.add_channel(queue)))?;
    let channel = Channel { key, host: &config.addresses, ready, opener: Opener::current() };
    Ok(node::register(descriptor, Arc::new(channel)))
}

impl Node for Channel {
    /// Runs one command. Fetching an event blocks until there is one.
    fn write(&self, bytes: &[u8]) -> Result<usize> {
        self.opener.permit_write()?;
        loop {
            match service::with_manager(|manager| command::run(manager, self.key, self.host, bytes))
            {
                Err(Errno::EAGAIN) => self.ready.wait()?,
                outcome => return outcome.map(|()| bytes.len()),
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // A forked child has a manager of its own, which does not know this channel.
        if !self.opener.has_forked() {
            service::if_running(|manager| manager.remove_channel(self.key));
        }
    }
}
