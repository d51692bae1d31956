//! Two addresses of one port are loopback. Only the guest's ports can be given a second one.

use std::net::Ipv4Addr;
use std::process::Command;

use qedr_client::sys::*;
use qedr_client::{Link, Op, RecvWr, SendWr, Sge};
use qedr_tests::{Provider, wait_until};

use crate::guest::{self, Guest};
use crate::nic::{Nic, PATIENCE};

/// One inline send, between the RoCE v2 GIDs of two addresses.
fn send(ends: [(&Nic, [u8; 4]); 2]) {
    let [(sender, from), (receiver, to)] = ends.map(|(nic, address)| {
        let (context, gid) = (nic.pd.context(), Ipv4Addr::from(address).to_ipv6_mapped().octets());
        let is_it = |index: &u8| {
            context.gid(*index).unwrap() == gid
                && context.gid_type(*index).unwrap() == IBV_GID_TYPE_ROCE_V2
        };
        wait_until(|| (0..8).any(|index| is_it(&index)));
        (nic.qp(IBV_QPT_RC), Link { gid_index: (0..8).find(is_it).unwrap(), ..Link::default() })
    });
    sender.connect(&receiver.endpoint(&to).unwrap(), &from).unwrap();
    receiver.connect(&sender.endpoint(&from).unwrap(), &to).unwrap();
    let memory = ends[1].0.pd.register(4096).unwrap();
    receiver.post_recv(&[RecvWr::new(0, [memory.sge(0, 5)])]).unwrap();
    sender.post_send(&[SendWr::new(0, Op::Send, [Sge::unregistered(b"hello")]).inline()]).unwrap();
    for (nic, _) in ends {
        assert_eq!(nic.cq.wait(1, PATIENCE).unwrap()[0].status, IBV_WC_SUCCESS);
    }
    assert_eq!(memory.read(0, 5), b"hello");
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn edpm_is_not_used_between_two_addresses_of_one_port() {
    if !guest::is_inside() {
        let counters = Guest::new(Provider::Ours, "").repeat_test("").stats.counters;
        return assert_eq!((counters.edpm, counters.sq_doorbells), (1, 2));
    }
    let added = Command::new("ip").args(["addr", "add", "192.0.2.11/24", "dev", "eth0"]).status();
    assert!(added.unwrap().success());
    let [near, far] = &Nic::both();
    let (first, second) = ((near, [192, 0, 2, 1]), (near, [192, 0, 2, 11]));
    [[first, second], [second, first], [first, (far, [192, 0, 2, 2])]].into_iter().for_each(send);
}
