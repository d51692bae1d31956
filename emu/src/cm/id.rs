//! An id, up to the point where it connects: binding, listening, and address and route resolution.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::Result;
use nix::errno::Errno;
use nix::sys::timerfd::TimerFd;

use super::event::{ChannelKey, Event, Handle, Kind};
use super::link::{Claim, Link, Manner, Offer, Port, interface_exists, nic_exists};
use crate::process::complain;

/// The addresses of this host's NICs. There is at least one.
pub type Host = &'static [Ipv4Addr];

/// Linux's default `ip_local_port_range`.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// A peer has reached `listener`, and its request is on the way.
    Arriving {
        listener: Handle,
    },
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Timewait,
    Closed,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub tos: u8,
    pub ack_timeout: Option<u8>,
    pub reuse_address: bool,
    pub one_family: bool,
}

pub struct Id {
    pub host: Host,
    /// Unset until the program has fetched the request that made this id.
    pub channel: Option<ChannelKey>,
    /// The program's name for this id. Until there is one, its events are dropped.
    pub uid: u64,
    pub events_reported: u32,
    pub port_space: u32,
    pub qp_type: u32,
    pub options: Options,
    pub state: State,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// A wildcard address belongs to no NIC.
    pub nic: Option<Ipv4Addr>,
    pub peer_nic: Option<Ipv4Addr>,
    pub ours: Offer,
    pub theirs: Offer,
    /// The port, on each NIC that `source` covers.
    pub claims: Vec<Claim>,
    pub link: Option<Link>,
    pub timer: Option<TimerFd>,
}

fn random() -> u32 {
    RandomState::new().hash_one(()) as u32
}

/// Whether `ip` stands for the whole host. `localhost` does, unless a NIC was given that address.
pub fn means_this_host(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(Ipv4Addr::LOCALHOST) => !nic_exists(Ipv4Addr::LOCALHOST),
        _ => ip.is_unspecified() || ip == Ipv6Addr::LOCALHOST,
    }
}

/// Says once why a client has not reached its server, whose NIC it may not have named.
pub fn hint_at_addresses(problem: fmt::Arguments) {
    static HINTED: AtomicBool = AtomicBool::new(false);
    if !HINTED.swap(true, Relaxed) {
        complain(format_args!(
            "{problem}; if the server has a run of its own, start that with --addr 127.0.0.2 \
             and connect to 127.0.0.2"
        ));
    }
}

impl Id {
    pub fn new(host: Host, port_space: u32, qp_type: u32) -> Self {
        Self {
            host,
            channel: None,
            uid: 0,
            events_reported: 0,
            port_space,
            qp_type,
            options: Options::default(),
            state: State::Idle,
            source: None,
            destination: None,
            nic: None,
            peer_nic: None,
            ours: Offer { starting_psn: random() & 0xff_ffff, ..Offer::default() },
            theirs: Offer::default(),
            claims: Vec::new(),
            link: None,
            timer: None,
        }
    }

    pub fn require(&self, state: State) -> Result<()> {
        if self.state == state { Ok(()) } else { Err(Errno::EINVAL) }
    }

    fn own_nic(&self, ip: IpAddr) -> Option<Ipv4Addr> {
        self.host.iter().copied().find(|nic| *nic == ip)
    }

    fn manner(&self, address: SocketAddr) -> Manner {
        let is_wildcard = self.own_nic(address.ip()).is_none();
        Manner { is_wildcard, is_sharing: self.options.reuse_address }
    }

    /// The ports that `address` covers, one on each NIC.
    fn ports(&self, address: SocketAddr) -> Vec<Port> {
        let (space, number) = (self.port_space, address.port());
        let ipv6_only = address.is_ipv6() && self.options.one_family;
        let only = self.own_nic(address.ip());
        let nics = self.host.iter().filter(|nic| only.is_none_or(|only| only == **nic));
        nics.map(|&nic| Port { nic, space, number, ipv6_only }).collect()
    }

    /// Gives no claims if it shares any of the ports, and must then claim them all to listen.
    fn claim(&self, address: SocketAddr, manner: Manner) -> Result<Vec<Claim>> {
        let claims = self.ports(address).into_iter().map(|port| port.claim(manner));
        let claims: Vec<_> = claims.collect::<Result<_>>()?;
        Ok(claims.into_iter().collect::<Option<_>>().unwrap_or_default())
    }

    fn claim_free_port(&self, address: &mut SocketAddr) -> Result<Vec<Claim>> {
        let count = EPHEMERAL_PORTS.len();
        for number in EPHEMERAL_PORTS.cycle().skip(random() as usize % count).take(count) {
            address.set_port(number);
            // With no manner, as that takes more descriptors and every client has such a port.
            match self.claim(*address, Manner::default()) {
                Err(Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => {}
                claimed => return claimed,
            }
        }
        Err(Errno::EADDRNOTAVAIL)
    }

    /// Linux gives ENODEV for the address of an interface with no RDMA, and EADDRNOTAVAIL for one of
    /// another host. Here a loopback address of no NIC of ours stands for another host's.
    pub fn bind(&mut self, mut address: SocketAddr) -> Result<()> {
        self.require(State::Idle)?;
        let nic = self.own_nic(address.ip());
        if nic.is_none() && !means_this_host(address.ip()) {
            let is_local = !address.ip().is_loopback() && interface_exists(address.ip());
            return Err(if is_local { Errno::ENODEV } else { Errno::EADDRNOTAVAIL });
        }
        self.claims = match address.port() {
            0 => self.claim_free_port(&mut address)?,
            _ => self.claim(address, self.manner(address))?,
        };
        (self.source, self.nic) = (Some(address), nic);
        self.state = State::Bound;
        Ok(())
    }

    pub fn listen(&mut self) -> Result<()> {
        if self.state == State::Idle {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.require(State::Bound)?;
        if let (true, Some(address)) = (self.claims.is_empty(), self.source) {
            let alone = Manner { is_sharing: false, ..self.manner(address) };
            self.claims = self.claim(address, alone)?;
        }
        self.claims.iter_mut().try_for_each(Claim::listen)?;
        self.state = State::Listening;
        Ok(())
    }

    /// The NIC that has `ip`. Only loopback addresses are ever looked for.
    fn find_nic(&self, ip: IpAddr) -> Result<Ipv4Addr> {
        match ip {
            _ if means_this_host(ip) => Ok(self.nic.unwrap_or(self.host[0])),
            IpAddr::V4(ip) if ip.is_loopback() => {
                nic_exists(ip).then_some(ip).ok_or(Errno::EHOSTUNREACH)
            }
            _ => Err(Errno::ENETUNREACH),
        }
    }

    pub fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<Event> {
        if self.state == State::Idle {
            let wildcard = match destination {
                SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
                SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
            };
            self.bind(source.unwrap_or(SocketAddr::new(wildcard, 0)))?;
        }
        self.require(State::Bound)?;
        let source = self.source.filter(|source| source.is_ipv4() == destination.is_ipv4());
        let mut source = source.ok_or(Errno::EINVAL)?;
        match self.find_nic(destination.ip()) {
            Ok(nic) => self.peer_nic = Some(nic),
            Err(error) => {
                hint_at_addresses(format_args!("no emulated NIC has {}", destination.ip()));
                return Ok(Event::failure(Kind::AddressError, error));
            }
        }
        // As in Linux, the route to one of the host's own addresses starts at that address.
        let nic = self.nic.or(self.own_nic(destination.ip())).unwrap_or(self.host[0]);
        source.set_ip(if source.is_ipv4() { nic.into() } else { Ipv6Addr::LOCALHOST.into() });
        (self.source, self.destination, self.nic) = (Some(source), Some(destination), Some(nic));
        self.state = State::AddressResolved;
        Ok(Event::new(Kind::AddressResolved))
    }

    pub fn resolve_route(&mut self) -> Result<Event> {
        self.require(State::AddressResolved)?;
        self.state = State::RouteResolved;
        Ok(Event::new(Kind::RouteResolved))
    }
}
