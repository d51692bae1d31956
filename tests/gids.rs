//! The emulator's GID table, as programs read it and use it.

use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use qedr_client::sys::*;
use qedr_client::{Context, Endpoint, Link, Op, Qp, QpConfig, RecvWr, SendWr, connect_pair};
use qedr_emu_api::sysfs;
use qedr_tests::Emulated;

const TYPES: [(ibv_gid_type, &str); 4] = [
    (IBV_GID_TYPE_ROCE_V2, "RoCE v2"),
    (IBV_GID_TYPE_ROCE_V2, "RoCE v2"),
    (IBV_GID_TYPE_ROCE_V1, "IB/RoCE v1"),
    (IBV_GID_TYPE_ROCE_V2, "RoCE v2"),
];

fn port() -> PathBuf {
    PathBuf::from(env::var_os(sysfs::VARIABLE).unwrap()).join("class/infiniband/qedr0/ports/1")
}

fn port_attribute(name: &str) -> Option<String> {
    Some(fs::read_to_string(port().join(name)).ok()?.trim().into())
}

#[test]
fn the_verbs_and_sysfs_show_one_table() {
    for flags in [&[][..], &["--kernel", "write-only"]] {
        Emulated::ours().flags(flags).test(|| {
            let context = Context::open_index(0).unwrap();
            let gids: Vec<_> = (0..128).map(|i| Ipv6Addr::from(context.gid(i).unwrap())).collect();
            for (index, gid) in (0..).zip(&gids) {
                let attribute = |name| port_attribute(&format!("{name}/{index}"));
                let kind = TYPES.get(usize::from(index));
                assert_eq!(attribute("gids").unwrap().parse().as_ref(), Ok(gid));
                assert_eq!(context.gid_type(index).ok(), kind.map(|kind| kind.0));
                assert_eq!(attribute("gid_attrs/types").as_deref(), kind.map(|kind| kind.1));
                assert_eq!(attribute("gid_attrs/ndevs").as_deref(), kind.map(|_| "lo"));
                if kind.is_none() {
                    let unread = fs::read(port().join(format!("gid_attrs/types/{index}")));
                    let errors = [unread.err(), context.gid_type(index).err()];
                    let codes = errors.map(|error| error?.raw_os_error());
                    assert_eq!(codes, [Some(libc::EINVAL), Some(libc::ENODATA)]);
                }
                assert_eq!(gid.is_unspecified(), kind.is_none());
            }
            assert!(gids[0].to_ipv4_mapped().unwrap().is_loopback());
            assert!(gids[1].is_unicast_link_local());
            assert_eq!(gids[2..4], [gids[0]; 2]);
            assert_eq!(port_attribute("state").unwrap(), "4: ACTIVE");
            assert_eq!(port_attribute("link_layer").unwrap(), "Ethernet");
        });
    }
}

fn new_qp(nic: usize) -> Qp {
    let context = Context::open_index(nic).unwrap();
    let config = QpConfig::rc(&context.create_cq(4).unwrap());
    context.alloc_pd().unwrap().create_qp(&config).unwrap()
}

#[test]
fn every_entry_carries_traffic() {
    Emulated::ours().nics(2).test(|| {
        for gid_index in 0..4 {
            let [(a, a_memory, _), (b, b_memory, b_cq)] = [0, 1].map(|nic| {
                let context = Context::open_index(nic).unwrap();
                let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(4).unwrap());
                (pd.create_qp(&QpConfig::rc(&cq)).unwrap(), pd.register(4096).unwrap(), cq)
            });
            connect_pair(&a, &b, &Link { gid_index, ..Link::default() }).unwrap();
            a_memory.write(0, b"hello");
            b.post_recv(&[RecvWr::new(1, [b_memory.sge(0, 64)])]).unwrap();
            a.post_send(&[SendWr::new(2, Op::Send, [a_memory.sge(0, 5)]).inline()]).unwrap();
            b_cq.wait(1, Duration::from_secs(60)).unwrap();
            assert_eq!(b_memory.read(0, 5), b"hello");
        }
    });
}

#[test]
fn a_path_needs_an_entry_of_its_destinations_family() {
    Emulated::ours().test(|| {
        let qp = new_qp(0);
        let ipv4 = Endpoint { gid: qp.context().gid(0).unwrap(), qp_num: qp.number() };
        for (gid_index, errno) in [(1, libc::EINVAL), (4, libc::ENODATA)] {
            let refusal = qp.connect(&ipv4, &Link { gid_index, ..Link::default() }).unwrap_err();
            assert_eq!(refusal.raw_os_error(), Some(errno));
        }
    });
}
