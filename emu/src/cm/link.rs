//! Ports and handshakes, on sockets in Linux's abstract namespace.
//!
//! A port is a socket named after the NIC's address and the port's number. So the kernel keeps
//! ports unique among the processes of one NIC, frees a dead process's ports and tells its peers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram, UnixListener};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, SockaddrStorage, UnixAddr,
};
use qedr_emu_api::config::claim_name;
use serde::{Deserialize, Serialize};

use crate::process::errno;

const LONGEST_MESSAGE: usize = 2048;

/// Whether some run has a NIC at `address`. Nothing is sent to find out.
pub fn nic_exists(address: Ipv4Addr) -> bool {
    is_held(&claim_name(address))
}

/// Whether one of the real host's interfaces has `ip`. The socket never listens or connects.
pub fn interface_exists(ip: IpAddr) -> bool {
    let family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let address = SockaddrStorage::from(SocketAddr::new(ip, 0));
    socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)
        .is_ok_and(|probe| socket::bind(probe.as_raw_fd(), &address).is_ok())
}

/// Whether some process has a datagram socket of that name.
fn is_held(name: &str) -> bool {
    let address = net::SocketAddr::from_abstract_name(name);
    address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok()
}

fn hold(name: &str) -> Result<UnixDatagram> {
    let address = net::SocketAddr::from_abstract_name(name);
    address.and_then(|address| UnixDatagram::bind_addr(&address)).map_err(errno)
}

/// What one end tells the other about its queue pair.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Offer {
    pub qp_num: u32,
    pub starting_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub ece_vendor: u32,
    pub ece_options: u32,
    pub private_data: Vec<u8>,
}

#[derive(Deserialize, Serialize)]
pub struct Request {
    pub source: SocketAddr,
    pub source_nic: Ipv4Addr,
    pub destination: SocketAddr,
    pub destination_nic: Ipv4Addr,
    pub tos: u8,
    pub offer: Offer,
}

/// The InfiniBand handshake. Hanging up is the reply to `Disconnect`.
#[derive(Deserialize, Serialize)]
pub enum Message {
    Request(Request),
    Reply(Offer),
    ReadyToUse,
    Reject { reason: u8, private_data: Vec<u8> },
    Disconnect,
}

pub enum Received {
    Message(Message),
    HungUp,
}

#[derive(Clone, Copy)]
pub struct Port {
    pub nic: Ipv4Addr,
    pub space: u32,
    pub number: u16,
    /// An IPv6-only id leaves the number free for IPv4.
    pub ipv6_only: bool,
}

/// How an id wants a port.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub is_wildcard: bool,
    /// Ids with `RDMA_OPTION_ID_REUSEADDR` may share a port until one of them listens.
    pub is_sharing: bool,
}

impl Port {
    fn name(self) -> String {
        let Self { nic, space, number, ipv6_only } = self;
        let family = if ipv6_only { "ipv6" } else { "ip" };
        format!("qedr-emu/cm/{nic}/{space:#x}/{family}/{number}")
    }

    fn address(self) -> Result<UnixAddr> {
        UnixAddr::new_abstract(self.name().as_bytes())
    }

    /// Gives no claim if the port is shared with its holder. The errors are `cma_check_port`'s.
    pub fn claim(self, manner: Manner) -> Result<Option<Claim>> {
        let [wildcard, sharing] = ["wildcard", "sharing"].map(|mark| self.name() + "/" + mark);
        let socket = new_socket()?;
        match socket::bind(socket.as_raw_fd(), &self.address()?) {
            Err(Errno::EADDRINUSE) if manner.is_sharing && is_held(&sharing) => Ok(None),
            Err(Errno::EADDRINUSE) if manner.is_wildcard || is_held(&wildcard) => {
                Err(Errno::EADDRNOTAVAIL)
            }
            Err(error) => Err(error),
            Ok(()) => Ok(Some(Claim {
                _wildcard: manner.is_wildcard.then(|| hold(&wildcard)).transpose()?,
                sharing: manner.is_sharing.then(|| hold(&sharing)).transpose()?,
                socket: socket.into(),
            })),
        }
    }

    pub fn connect(self) -> Result<Link> {
        let socket = new_socket()?;
        socket::connect(socket.as_raw_fd(), &self.address()?)?;
        Ok(Link(socket))
    }
}

fn new_socket() -> Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)
}

/// A port, held until this is dropped.
pub struct Claim {
    // These two tell other processes the holder's manner. They close before the port is free.
    _wildcard: Option<UnixDatagram>,
    sharing: Option<UnixDatagram>,
    socket: UnixListener,
}

impl Claim {
    /// Linux makes requests beyond a listener's backlog retry, so none is refused for that.
    pub fn listen(&mut self) -> Result<()> {
        self.sharing = None;
        socket::listen(self, Backlog::MAXALLOWABLE)
    }

    pub fn accept(&self) -> Option<Link> {
        self.socket.accept().ok().map(|(stream, _)| Link(stream.into()))
    }
}

impl AsFd for Claim {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// One end of a connection.
pub struct Link(OwnedFd);

impl Link {
    /// A failure means that the peer has gone, which `receive` reports.
    pub fn send(&self, message: &Message) {
        if let Ok(bytes) = serde_json::to_vec(message) {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = socket::send(self.0.as_raw_fd(), &bytes, flags);
        }
    }

    pub fn receive(&self) -> Option<Received> {
        let mut buffer = [0; LONGEST_MESSAGE];
        match socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => None,
            // A reset is reported once, ahead of the peer's last messages.
            Err(Errno::ECONNRESET) => self.receive(),
            Err(_) => Some(Received::HungUp),
            Ok(length) => Some(
                serde_json::from_slice(&buffer[..length])
                    .map_or(Received::HungUp, Received::Message),
            ),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
