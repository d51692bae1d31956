//! RoCE v2 over UDP between loopback addresses.
//!
//! Several processes may use one NIC, so a process takes QP numbers in blocks, and owns a block by
//! binding its UDP port. The first block's port is RoCE's own. A packet for a QP of this process
//! needs no socket.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use qedr_emu_api::config::ROCE_PORT;
use qedr_nic::frame::Route;
use qedr_nic::packet::MAX_PAYLOAD;

use crate::process::{complain, errno};

/// The lower half of the icids come in large blocks, so that many QPs need few sockets, and the
/// upper half in small ones, so that many processes can share a NIC.
const LARGE_BLOCK: u16 = 512;
const SMALL_BLOCK: u16 = 16;
const FIRST_SMALL: u16 = 1 << 15;
const BLOCKS: u16 = FIRST_SMALL / LARGE_BLOCK + FIRST_SMALL / SMALL_BLOCK;
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// How long a reordered packet waits for another to overtake it.
const HOLD: Duration = Duration::from_micros(200);
/// Packets taken from a socket before the program gets a turn.
const BATCH: usize = 64;

pub struct Datagram {
    pub route: Route,
    pub bytes: Vec<u8>,
}

struct Port {
    nic: usize,
    address: SocketAddrV4,
    socket: UdpSocket,
}

#[derive(Default)]
pub struct Wire {
    ports: Vec<Port>,
    /// Each with the NIC that it is for.
    pub arrived: VecDeque<(usize, Datagram)>,
    held: VecDeque<(Instant, SocketAddrV4, Datagram)>,
}

/// Where a QP's packets go.
pub fn address_of(nic: Ipv4Addr, qp_number: u32) -> SocketAddrV4 {
    let block = match (qp_number as u16).checked_sub(FIRST_SMALL) {
        None => qp_number as u16 / LARGE_BLOCK,
        Some(above) => FIRST_SMALL / LARGE_BLOCK + above / SMALL_BLOCK,
    };
    SocketAddrV4::new(nic, ROCE_PORT + block)
}

fn blocks() -> impl Iterator<Item = RangeInclusive<u16>> {
    let cut = |icids: RangeInclusive<u16>, size: u16| {
        icids.step_by(size.into()).map(move |first| first..=first + (size - 1))
    };
    cut(0..=FIRST_SMALL - 1, LARGE_BLOCK).chain(cut(FIRST_SMALL..=u16::MAX, SMALL_BLOCK))
}

impl Wire {
    /// Takes the lowest block that is free. Returns its icids, its port's number and its socket.
    pub fn claim_block(
        &mut self,
        nic: usize,
        ip: Ipv4Addr,
    ) -> Result<(RangeInclusive<u16>, usize, &UdpSocket)> {
        for icids in blocks() {
            let address = address_of(ip, (*icids.start()).into());
            let socket = match UdpSocket::bind(address) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                bound => bound.map_err(errno)?,
            };
            socket.set_nonblocking(true).map_err(errno)?;
            setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES)?;
            let number = self.ports.len();
            self.ports.push(Port { nic, address, socket });
            return Ok((icids, number, &self.ports[number].socket));
        }
        complain(format_args!(
            "qedr{nic} has QPs in as many processes as it can serve, at most {BLOCKS}; \
             use more NICs, with --nics or a run for each process"
        ));
        Err(Errno::ENOMEM)
    }

    /// The NIC that takes packets for `address`, if it does so in this process.
    pub fn local_nic(&self, address: SocketAddrV4) -> Option<usize> {
        self.ports.iter().find(|port| port.address == address).map(|port| port.nic)
    }

    pub fn send(&mut self, to: SocketAddrV4, datagram: Datagram) {
        let overtaken = self.held.iter().position(|(_, held_for, _)| *held_for == to);
        self.put(to, datagram);
        if let Some((_, _, datagram)) = overtaken.and_then(|index| self.held.remove(index)) {
            self.put(to, datagram);
        }
    }

    /// Sends it after the next packet to the same place, or in a moment.
    pub fn hold(&mut self, to: SocketAddrV4, datagram: Datagram) {
        self.held.push_back((Instant::now() + HOLD, to, datagram));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held.front().map(|(deadline, ..)| *deadline)
    }

    pub fn release_held(&mut self, now: Instant) {
        while self.deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, to, datagram)) = self.held.pop_front()
        {
            self.put(to, datagram);
        }
    }

    fn put(&mut self, to: SocketAddrV4, datagram: Datagram) {
        if let Some(nic) = self.local_nic(to) {
            self.arrived.push_back((nic, datagram));
        } else if to.ip().is_loopback()
            && let Some(port) =
                self.ports.iter().find(|port| *port.address.ip() == datagram.route.from)
        {
            // A packet that cannot be sent is lost, and the transport knows what to do about that.
            let _ = port.socket.send_to(&datagram.bytes, to);
        }
    }

    /// Moves what waits at a port to `arrived`.
    pub fn receive(&mut self, port: usize) {
        let Port { nic, address, socket } = &self.ports[port];
        let mut buffer = [0; MAX_PAYLOAD + 64];
        for _ in 0..BATCH {
            let Ok((length, SocketAddr::V4(from))) = socket.recv_from(&mut buffer) else { return };
            let route = Route { from: *from.ip(), to: *address.ip() };
            self.arrived.push_back((*nic, Datagram { route, bytes: buffer[..length].into() }));
        }
    }
}
