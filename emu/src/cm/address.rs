//! Socket addresses, as commands and replies hold them.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use nix::Result;
use nix::errno::Errno;
use rdma_core_sys::kernel::sockaddr_in6;

use crate::process::plain::{ipv6_octets, parse};

/// The ABI keeps either IP family in a `sockaddr_in6`. Family 0 stands for no address.
pub fn parse_address(address: &sockaddr_in6) -> Result<Option<SocketAddr>> {
    let ip = match i32::from(address.sin6_family) {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => IpAddr::from(address.sin6_flowinfo.to_ne_bytes()),
        libc::AF_INET6 => IpAddr::from(ipv6_octets(address)),
        _ => return Err(Errno::EINVAL),
    };
    Ok(Some(SocketAddr::new(ip, u16::from_be(address.sin6_port))))
}

pub fn encode_address(address: Option<SocketAddr>) -> sockaddr_in6 {
    let Some(address) = address else { return sockaddr_in6::default() };
    let (family, first_word, rest) = match address.ip() {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets(), Ipv6Addr::UNSPECIFIED),
        IpAddr::V6(ip) => (libc::AF_INET6, [0; 4], ip),
    };
    let family = (family as u16).to_ne_bytes();
    parse(&[&family[..], &address.port().to_be_bytes(), &first_word, &rest.octets()].concat())
}
