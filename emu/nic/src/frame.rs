//! RoCE around a transport packet: the Ethernet, IP and UDP headers, and the invariant CRC.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use qedr_emu_api::config::{ROCE_PORT, mac};

use crate::packet::Packet;

pub type Mac = [u8; 6];

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ROCE_V1: u16 = 0x8915;
const VLAN_TAGS: [u16; 2] = [0x8100, 0x88a8];
const UDP: u8 = 17;
/// The next header of RoCE v1's GRH, which otherwise is an IPv6 header.
const INFINIBAND: u8 = 0x1b;
const SOURCE_PORT: u16 = 0xc000;
const ETHERNET_BYTES: usize = 14;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const UDP_BYTES: usize = 8;
const BTH_BYTES: usize = 12;
const ICRC_BYTES: usize = 4;

/// The headers that a QP puts on its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub from_mac: Mac,
    pub to_mac: Mac,
    /// GIDs. Those that hold IPv4 addresses make RoCE v2 use IPv4.
    pub from: Ipv6Addr,
    pub to: Ipv6Addr,
    pub is_v1: bool,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

/// A RoCE frame from any sender.
#[derive(Clone, Debug)]
pub struct Frame<'a> {
    bytes: &'a [u8],
    ether_type: u16,
    /// The IP header or the GRH.
    network: Range<usize>,
    /// From the BTH to the padding.
    transport: Range<usize>,
}

/// The ends of a UDP datagram between emulated NICs. A socket hides the headers that the CRC
/// covers, so both ends take them to be what this NIC would send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
}

impl Envelope {
    pub fn seal(&self, packet: &Packet) -> Vec<u8> {
        let mut transport = Vec::with_capacity(packet.payload.len() + 64);
        packet.emit(&mut transport);
        self.enclose(&transport)
    }

    fn enclose(&self, transport: &[u8]) -> Vec<u8> {
        let length = (transport.len() + ICRC_BYTES + if self.is_v1 { 0 } else { UDP_BYTES }) as u16;
        let mut frame = [self.to_mac, self.from_mac].concat();
        match (self.from.to_ipv4_mapped(), self.to.to_ipv4_mapped()) {
            (Some(from), Some(to)) if !self.is_v1 => {
                const DO_NOT_FRAGMENT: u8 = 0x40;
                frame.extend(IPV4.to_be_bytes());
                frame.extend([0x45, self.traffic_class]);
                frame.extend((IPV4_BYTES as u16 + length).to_be_bytes());
                frame.extend([0, 0, DO_NOT_FRAGMENT, 0, self.hop_limit, UDP, 0, 0]);
                frame.extend([from.octets(), to.octets()].as_flattened());
            }
            _ => {
                let (ether_type, next) =
                    if self.is_v1 { (ROCE_V1, INFINIBAND) } else { (IPV6, UDP) };
                let class = u32::from(self.traffic_class) << 20;
                frame.extend(ether_type.to_be_bytes());
                frame.extend((6 << 28 | class | self.flow_label & 0xf_ffff).to_be_bytes());
                frame.extend(length.to_be_bytes());
                frame.extend([next, self.hop_limit]);
                frame.extend([self.from.octets(), self.to.octets()].as_flattened());
            }
        }
        if !self.is_v1 {
            frame.extend([SOURCE_PORT, ROCE_PORT, length, 0].map(u16::to_be_bytes).as_flattened());
        }
        frame.extend(transport);
        finish(&mut frame);
        frame
    }
}

/// Adds what the hardware adds to a frame whose lengths allow for it: the invariant CRC, and an
/// IPv4 header's checksum.
pub fn finish(bytes: &mut Vec<u8>) {
    bytes.extend([0; ICRC_BYTES]);
    let Some(frame) = Frame::parse(bytes) else { return };
    let (icrc, Frame { ether_type, network, transport, .. }) = (frame.icrc(), frame);
    bytes[transport.end..][..ICRC_BYTES].copy_from_slice(&icrc);
    if ether_type == IPV4 {
        let header = &mut bytes[network];
        header[10..12].fill(0);
        let words = header.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
        let checksum = (0xffff - words.sum::<u32>() % 0xffff) as u16;
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

impl<'a> Frame<'a> {
    /// Gives `None` for an Ethernet frame that is not RoCE.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let word = |at| field(bytes, at).map(u16::from_be_bytes);
        let mut start = ETHERNET_BYTES;
        while VLAN_TAGS.contains(&word(start - 2)?) {
            start += 4;
        }
        let ether_type = word(start - 2)?;
        let header: [u8; IPV4_BYTES] = field(bytes, start)?;
        let (header_bytes, protocol, length) = match (ether_type, header[0] >> 4) {
            // A fragment is not RoCE.
            (IPV4, 4) if word(start + 6)? & 0x3fff == 0 => {
                (4 * usize::from(header[0] & 0xf), header[9], word(start + 2)?.into())
            }
            (IPV6 | ROCE_V1, 6) => {
                (IPV6_BYTES, header[6], IPV6_BYTES + usize::from(word(start + 4)?))
            }
            _ => return None,
        };
        let network = start..start + header_bytes;
        let first = match ether_type {
            ROCE_V1 if protocol == INFINIBAND => network.end,
            IPV4 | IPV6 if protocol == UDP && word(network.end + 2)? == ROCE_PORT => {
                network.end + UDP_BYTES
            }
            _ => return None,
        };
        // Ethernet may have padded the frame.
        let end = start + length;
        let fits = header_bytes >= IPV4_BYTES
            && (first + BTH_BYTES + ICRC_BYTES..=bytes.len()).contains(&end);
        fits.then(|| Self { bytes, ether_type, network, transport: first..end - ICRC_BYTES })
    }

    pub fn source_mac(&self) -> Mac {
        std::array::from_fn(|index| self.bytes[6 + index])
    }

    /// A GID that holds an IPv4 address is given as that.
    pub fn source(&self) -> IpAddr {
        let header = self.network_header();
        match self.ether_type {
            IPV4 => IpAddr::from(std::array::from_fn::<u8, 4, _>(|index| header[12 + index])),
            _ => IpAddr::from(std::array::from_fn::<u8, 16, _>(|index| header[8 + index])),
        }
        .to_canonical()
    }

    /// The IP header or the GRH.
    pub fn network_header(&self) -> &'a [u8] {
        &self.bytes[self.network.clone()]
    }

    /// From the BTH to the padding, if the frame is intact.
    pub fn transport(&self) -> Option<&'a [u8]> {
        let is_intact = field(self.bytes, self.transport.end) == Some(self.icrc());
        is_intact.then(|| &self.bytes[self.transport.clone()])
    }

    /// Fields that routers may change count as all ones.
    fn icrc(&self) -> [u8; ICRC_BYTES] {
        const CONGESTION_IN_BTH: usize = 4;
        let body = self.transport.start + BTH_BYTES;
        let mut headers = self.bytes[self.network.start..body].to_vec();
        let bth = headers.len() - BTH_BYTES;
        let variant: &[usize] =
            if self.ether_type == IPV4 { &[1, 8, 10, 11] } else { &[1, 2, 3, 7] };
        variant.iter().for_each(|index| headers[*index] = 0xff);
        if self.ether_type != IPV4 {
            headers[0] |= 0x0f;
        }
        if self.ether_type != ROCE_V1 {
            headers[bth - 2..bth].fill(0xff);
        }
        headers[bth + CONGESTION_IN_BTH] = 0xff;
        let mut crc = crc32fast::Hasher::new();
        for part in [&[0xff; 8], &headers[..], &self.bytes[body..self.transport.end]] {
            crc.update(part);
        }
        crc.finalize().to_le_bytes()
    }
}

impl Route {
    const HEADER_BYTES: usize = ETHERNET_BYTES + IPV4_BYTES + UDP_BYTES;

    /// The UDP payload that carries `packet`.
    pub fn seal(self, packet: &Packet) -> Vec<u8> {
        self.envelope().seal(packet).split_off(Self::HEADER_BYTES)
    }

    /// The packet in a UDP payload, if it is intact.
    pub fn open(self, datagram: &[u8]) -> Option<Packet<'_>> {
        let (transport, icrc) = datagram.split_last_chunk::<ICRC_BYTES>()?;
        Packet::parse(transport).filter(|_| self.envelope().enclose(transport).ends_with(icrc))
    }

    /// The Ethernet frame that would carry a UDP payload between real NICs.
    pub fn ethernet_frame(self, datagram: &[u8]) -> Vec<u8> {
        self.envelope().enclose(&datagram[..datagram.len().saturating_sub(ICRC_BYTES)])
    }

    pub fn envelope(self) -> Envelope {
        Envelope {
            from_mac: mac(self.from),
            to_mac: mac(self.to),
            from: self.from.to_ipv6_mapped(),
            to: self.to.to_ipv6_mapped(),
            is_v1: false,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
        }
    }
}
