//! RoCE v2 around a transport packet: the invariant CRC, and the headers that a capture shows.

use std::net::Ipv4Addr;

use qedr_emu_api::config::{ROCE_PORT, mac};

use crate::packet::Packet;

const SOURCE_PORT: u16 = 0xc000;
const IP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
const ICRC_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
}

impl Route {
    /// The UDP payload that carries `packet`.
    pub fn seal(self, packet: &Packet) -> Vec<u8> {
        let mut datagram = Vec::with_capacity(packet.payload.len() + 64);
        packet.emit(&mut datagram);
        let icrc = self.icrc(&datagram);
        datagram.extend(icrc);
        datagram
    }

    /// The packet in a UDP payload, if it is intact.
    pub fn open(self, datagram: &[u8]) -> Option<Packet<'_>> {
        let (transport, icrc) = datagram.split_last_chunk()?;
        Packet::parse(transport).filter(|_| self.icrc(transport) == *icrc)
    }

    /// The Ethernet frame that would carry a UDP payload between real NICs.
    pub fn ethernet_frame(self, datagram: &[u8]) -> Vec<u8> {
        let headers = self.ip_and_udp_headers(datagram.len());
        [&mac(self.to)[..], &mac(self.from), &[0x08, 0x00], &headers, datagram].concat()
    }

    fn ip_and_udp_headers(self, payload: usize) -> [u8; IP_HEADER_BYTES + UDP_HEADER_BYTES] {
        let udp_length = (UDP_HEADER_BYTES + payload) as u16;
        let [from, to] = [self.from, self.to].map(Ipv4Addr::to_bits);
        #[rustfmt::skip]
        let mut words: [u16; 14] = [
            0x4500, IP_HEADER_BYTES as u16 + udp_length,
            0, 0x4000, // Not to be fragmented.
            0x4011, 0, // 64 hops, UDP, and the checksum's place.
            (from >> 16) as u16, from as u16,
            (to >> 16) as u16, to as u16,
            SOURCE_PORT, ROCE_PORT,
            udp_length, 0,
        ];
        let sum: u32 = words[..IP_HEADER_BYTES / 2].iter().map(|word| u32::from(*word)).sum();
        words[5] = (0xffff - sum % 0xffff) as u16;
        std::array::from_fn(|index| words[index / 2].to_be_bytes()[index % 2])
    }

    /// Fields that routers may change count as all ones.
    fn icrc(self, transport: &[u8]) -> [u8; ICRC_BYTES] {
        const VARIANT_IN_BTH: usize = 4;
        let mut headers = self.ip_and_udp_headers(transport.len() + ICRC_BYTES);
        for variant in [1, 8, 10, 11, 26, 27] {
            headers[variant] = 0xff;
        }
        let (before, after) = (&transport[..VARIANT_IN_BTH], &transport[VARIANT_IN_BTH + 1..]);
        let mut crc = crc32fast::Hasher::new();
        for part in [&[0xff; 8][..], &headers, before, &[0xff], after] {
            crc.update(part);
        }
        crc.finalize().to_le_bytes()
    }
}
