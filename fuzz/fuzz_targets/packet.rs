//! Arbitrary packets, against the emulator's parser and a QP with requests outstanding.
#![no_main]

#[allow(dead_code)]
#[path = "../../emu/nic/tests/violations/testbed.rs"]
mod testbed;

use qedr_emu_api::config::Device;
use qedr_hsi::*;
use qedr_nic::doorbell::{ROCE_RQ_OFFSET, SQ_OFFSET};
use qedr_nic::frame::Route;
use qedr_nic::packet::Packet;
use testbed::*;

/// A byte of the transport header that routers may change.
const OUTSIDE_THE_CRC: usize = 4;

/// Posts four receives, and a send, a read and a write of two packets each.
fn busy_qp() -> Testbed {
    let mut bed = Testbed::new(Kind::Rc, &Device::default());
    let (addr, length) = (WRITABLE.start.into(), 1030.into());
    let flags = RdmaRqSgeFlags::default().with_num_sges(1).with_l_key(WRITABLE_KEY);
    bed.put(RQ, &[RdmaRqSge { addr, length, flags }; 4]);
    bed.ring(ROCE_RQ_OFFSET, RQ_ICID, 4);
    for (nth, req_type) in
        (0..).zip([RdmaSqReqType::SEND, RdmaSqReqType::RDMA_RD, RdmaSqReqType::RDMA_WR])
    {
        let flags = RdmaSqWqeFlags::default().with_comp_flg(true);
        let prev_wqe_size = if nth == 0 { 0 } else { 3 };
        let header = RdmaSqCommonWqe {
            length,
            req_type,
            flags,
            wqe_size: 3,
            prev_wqe_size,
            ..Default::default()
        };
        bed.put(SQ + 48 * nth, &header);
        bed.put(SQ + 48 * nth + 32, &RdmaSqSge { addr, length, l_key: WRITABLE_KEY.into() });
    }
    bed.ring(SQ_OFFSET, SQ_ICID, 3);
    bed
}

/// What was parsed comes back from the wire the same, and not at all with one bit flipped.
fn check_round_trip(packet: &Packet, length: usize, bit: usize) {
    let route = Route { from: PEER, to: ADDRESS };
    let mut datagram = route.seal(packet);
    assert_eq!((route.open(&datagram), datagram.len()), (Some(*packet), length + 4));
    let byte = bit / 8 % datagram.len();
    datagram[byte] ^= 1 << (bit % 8);
    assert_eq!(route.open(&datagram).is_some(), byte == OUTSIDE_THE_CRC);
}

libfuzzer_sys::fuzz_target!(|events: Vec<(u16, bool, u8, &[u8])>| {
    let mut bed = busy_qp();
    for (bit, is_padded, milliseconds, bytes) in events {
        // A full packet is longer than the fuzzer likes to go.
        let bytes = [bytes, &[0x5a; 1024][..if is_padded { 1024 } else { 0 }]].concat();
        if let Some(packet) = Packet::parse(&bytes) {
            check_round_trip(&packet, bytes.len(), bit.into());
            bed.receive(packet);
        }
        bed.wait(milliseconds.into());
    }
    // Nothing from the wire is the provider's fault.
    assert_eq!(bed.machine.violations, []);
});
