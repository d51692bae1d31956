//! The guest's only network: a switch between its own three ports.
//!
//! Each port ends in a virtio interface. On a FastLinQ port, RoCE goes to the NIC model instead.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use qedr_emu_api::config::mac;

use crate::ADDRESSES;

/// Frames that may wait for an interface. More are lost.
const BACKLOG: usize = 4096;
/// How long a reordered frame waits for another to overtake it.
const HOLD: Duration = Duration::from_micros(200);

struct Port {
    socket: UnixDatagram,
    waiting: VecDeque<Vec<u8>>,
}

#[derive(Default)]
pub struct Switch {
    ports: Vec<Port>,
    /// Each with the port that it came from.
    pub incoming: VecDeque<(usize, Vec<u8>)>,
    /// Each with the port that it is for.
    pub outgoing: VecDeque<(usize, Vec<u8>)>,
    held: VecDeque<(Instant, usize, Vec<u8>)>,
}

/// The ports that a frame from port `from` is for.
pub fn destinations(from: usize, frame: &[u8]) -> impl Iterator<Item = usize> {
    let is_multicast = frame.first().is_some_and(|byte| byte & 1 != 0);
    let is_for = move |port: &usize| match is_multicast {
        true => *port != from,
        false => frame.starts_with(&mac(ADDRESSES[*port])),
    };
    (0..ADDRESSES.len()).filter(is_for)
}

impl Switch {
    /// Gives QEMU's socket.
    pub fn add_port(&mut self) -> io::Result<UnixDatagram> {
        let (socket, theirs) = UnixDatagram::pair()?;
        // QEMU cannot read while the guest waits for a NIC, so waiting for it would deadlock.
        socket.set_nonblocking(true)?;
        self.ports.push(Port { socket, waiting: VecDeque::new() });
        Ok(theirs)
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.ports.iter().map(|port| {
            let room =
                if port.waiting.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
            PollFd::new(port.socket.as_fd(), PollFlags::POLLIN | room)
        })
    }

    /// Takes what a port's interface has sent.
    pub fn receive(&mut self, port: usize) {
        let mut buffer = [0; 1 << 14];
        while let Ok(length @ 1..) = self.ports[port].socket.recv(&mut buffer) {
            self.incoming.push_back((port, buffer[..length].into()));
        }
    }

    pub fn forward(&mut self, to: usize, frame: Vec<u8>) {
        self.outgoing.push_back((to, frame));
        let overtaken = self.held.iter().position(|(_, held_for, _)| *held_for == to);
        self.outgoing
            .extend(overtaken.and_then(|index| self.held.remove(index)).map(|held| (to, held.2)));
    }

    /// Forwards it after the next frame for the same port, or in a moment.
    pub fn hold(&mut self, to: usize, frame: Vec<u8>) {
        self.held.push_back((Instant::now() + HOLD, to, frame));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held.front().map(|(deadline, ..)| *deadline)
    }

    pub fn release_held(&mut self) {
        let now = Instant::now();
        let due = self.held.partition_point(|(deadline, ..)| *deadline <= now);
        self.outgoing.extend(self.held.drain(..due).map(|(_, to, frame)| (to, frame)));
    }

    pub fn send_to_interface(&mut self, port: usize, frame: Vec<u8>) {
        let waiting = &mut self.ports[port].waiting;
        if waiting.len() < BACKLOG {
            waiting.push_back(frame);
        }
    }

    /// Gives the interfaces as much as they have room for.
    pub fn flush(&mut self) {
        for Port { socket, waiting } in &mut self.ports {
            while waiting.front().is_some_and(|frame| socket.send(frame).is_ok()) {
                waiting.pop_front();
            }
        }
    }
}
