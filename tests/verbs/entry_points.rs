//! Every op that we register is reached through libibverbs, whose private table of ops differs from
//! release to release. An op in the wrong slot, or in none, fails here.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use qedr_tests::workspace_root;

use crate::address_handles::with_handle;
use crate::leaks::{assert_no_leak, measurable};
use crate::support::*;

/// The ops that a check goes through, and the check.
type Check = (&'static str, fn());

const CHECKS: [Check; 9] = [
    ("query_device query_port free_context", || {
        let context = Context::open_index(0).unwrap();
        assert_eq!(context.query_device_ex().unwrap().orig_attr.max_srq_sge, 4);
        assert_eq!(context.query_port().unwrap().max_msg_sz, i32::MAX as u32);
    }),
    (
        "alloc_pd dealloc_pd reg_mr dereg_mr create_cq destroy_cq create_qp modify_qp query_qp \
         destroy_qp post_send post_recv poll_cq",
        || {
            let pair = Pair::new();
            Traffic::new(&pair, 22).run(20);
            assert_eq!(pair.a.qp.query(u32::MAX).unwrap().0.cap.max_inline_data, 256);
        },
    ),
    ("alloc_td dealloc_td alloc_parent_domain create_cq_ex create_qp_ex", || {
        let hosts = Host::both().map(|host| host.in_parent_domain(true));
        Traffic::new(&Pair::between(&hosts, Setup::modern()), 23).run(40);
    }),
    ("create_srq modify_srq query_srq post_srq_recv destroy_srq", || {
        let pair = Pair::with(Setup::of(Transport::Srq));
        Traffic::new(&pair, 24).run(20);
        let srq = pair.b.srq.as_ref().unwrap();
        srq.modify(ibv_srq_attr { srq_limit: 5, ..Default::default() }, IBV_SRQ_LIMIT).unwrap();
        assert_eq!(srq.query().unwrap().srq_limit, 5);
    }),
    ("open_xrcd close_xrcd create_srq_ex get_srq_num open_qp", || {
        Traffic::new(&Pair::with(Setup::of(Transport::Xrc)), 25).run(20);
        let xrcd = Host::open(0).context.open_xrcd(None).unwrap();
        let created = xrcd.create_qp().unwrap();
        assert_eq!(xrcd.open_qp(created.number()).unwrap().number(), created.number());
    }),
    ("resize_cq", || {
        let cq = Host::open(0).context.create_cq(1).unwrap();
        cq.resize(127).unwrap();
        assert_eq!(cq.depth(), 127);
    }),
    ("req_notify_cq cq_event", || {
        let pair = Pair::new();
        pair.a.send_cq.arm(false).unwrap();
        pair.a.qp.post_send(&pair.writes(0..2)).unwrap();
        assert!(pair.a.channel.event(PATIENCE).unwrap().is_some());
        // Only a CQ that has heard of its event defers its doorbells again.
        let before = counters().cq_doorbells;
        take(&pair.a.send_cq, 2);
        assert_eq!(counters().cq_doorbells, before);
    }),
    ("async_event", || {
        let Pair { a, b, .. } = Pair::with(Setup::of(Transport::Srq));
        let srq = b.srq.as_ref().unwrap();
        b.post_recv(&b.receives(0..2)).unwrap();
        srq.modify(ibv_srq_attr { srq_limit: 2, ..Default::default() }, IBV_SRQ_LIMIT).unwrap();
        a.qp.post_send(&[a.send(0)]).unwrap();
        take(&a.send_cq, 1);
        assert!(b.host.context.async_event(PATIENCE).unwrap().is_some());
        assert_eq!(srq.query().unwrap().srq_limit, 0);
    }),
    ("create_ah destroy_ah", || with_handle(&Host::open(0).pd, |_| {}, || {}).unwrap()),
];

/// Gives the libibverbs that ran. The ops that destroy are seen by what they leave.
fn every_check() -> Body<(), PathBuf> {
    Body::new(|()| {
        let _kept_open = Host::both();
        CHECKS.iter().for_each(|(_, check)| assert_no_leak(2, check));
        library().unwrap().path().unwrap()
    })
}

#[test]
fn each_op_has_a_check() {
    let source = fs::read_to_string(workspace_root().join("src/loader/ops.rs")).unwrap();
    let rows = source.split_once("pub fn ops()").unwrap().1.lines();
    let names = rows.filter_map(|row| row.trim().strip_prefix('(')?.split("::").nth(1));
    let registered: BTreeSet<_> = names.filter_map(|name| name.split([' ', '(']).next()).collect();
    assert_eq!(registered, CHECKS.iter().flat_map(|(ops, _)| ops.split_whitespace()).collect());
}

#[test]
fn this_release() {
    let body = every_check();
    measurable(ours()).call(&body, ()).value();
}

#[test]
#[ignore = "needs the prefixes that `cargo xtask test --rdma-core 56,65` installs"]
fn other_releases() {
    let body = every_check();
    let prefixes = fs::read_dir(workspace_root().join("target/rdma-core")).unwrap();
    let prefixes: Vec<_> = prefixes.map(|entry| entry.unwrap().path()).collect();
    assert!(!prefixes.is_empty(), "target/rdma-core is empty");
    for prefix in prefixes.iter().map(|prefix| prefix.canonicalize().unwrap()) {
        let emulated = measurable(ours()).env("LD_LIBRARY_PATH", prefix.join("lib"));
        let loaded = emulated.call(&body, ()).value();
        assert!(loaded.starts_with(&prefix), "{loaded:?} is not in {prefix:?}");
    }
}

#[test]
fn no_op_gives_libibverbs_an_uninitialised_value() {
    let body = Body::new(|()| CHECKS.iter().for_each(|(_, check)| check()));
    ours().under(["valgrind", "--quiet", "--error-exitcode=9"]).call(&body, ()).value();
}
