//! Older kernels, and iWARP devices.

use libc::{EINVAL, EOPNOTSUPP};

use crate::support::*;

#[test]
fn older_kernels_work_with_the_paths_they_have() {
    let with_dpm = [Paths::EDPM, Paths::LDPM, Paths::PLAIN];
    for (limit, paths) in [
        ("write-only", with_dpm),
        ("no-recovery", with_dpm),
        ("no-dpm-sizes", with_dpm),
        ("no-dpm", [Paths::PLAIN; 3]),
    ] {
        on_both(&["--kernel", limit], || {
            let pair = Pair::new();
            let mut traffic = Traffic::new(&pair, 10);
            let plans = [
                Plan::new(Kind::Send, 256).inline(),
                Plan::new(Kind::Send, 8192),
                Plan::new(Kind::Send, 8193),
            ];
            assert_eq!(plans.map(|plan| traffic.exchange(plan)), paths);
            assert_eq!(qp_info(&pair.a.qp).sq.unwrap().record.is_none(), limit == "no-recovery");
            traffic.run(200);
        });
    }
}

#[test]
fn atomics_are_refused_where_the_bus_has_none() {
    ours().flags(["--kernel", "no-atomics"]).test(|| {
        let pair = Pair::new();
        assert_eq!(pair.a.host.context.query_device().unwrap().atomic_cap, IBV_ATOMIC_NONE);
        let add = Op::FetchAdd { target: pair.b.memory.remote(0), add: 1 };
        let list = [pair.write(1), SendWr { op: add, ..pair.write(2) }];
        assert_eq!(pair.a.qp.post_send(&list), refused(EINVAL, 1));
        assert_eq!(ids(&take(&pair.a.send_cq, 1)), [1]);
    });
}

#[test]
fn iwarp_has_no_edpm_no_immediates_and_128_inline_bytes() {
    ours().flags(["--iwarp"]).test(|| {
        let pair = Pair::new();
        let a = &pair.a;
        let mut traffic = Traffic::new(&pair, 11);
        assert_eq!(a.qp.granted().max_inline_data, 128);
        assert_eq!(traffic.exchange(Plan::new(Kind::Send, 128).inline()), Paths::PLAIN);
        assert_eq!(traffic.exchange(Plan::new(Kind::Send, 129)), Paths::LDPM);
        let long = SendWr::new(1, Op::Send, [a.memory.sge(0, 129)]).inline();
        assert_eq!(a.qp.post_send(&[long]), refused(EINVAL, 0));
        let immediate = SendWr { op: Op::SendWithImm(1), ..a.send(1) };
        assert_eq!(a.qp.post_send(&[immediate]), refused(EINVAL, 0));
        let config = QpConfig { inline: 129, ..QpConfig::rc(&a.send_cq) };
        assert_eq!(code(a.host.pd.create_qp(&config)), EINVAL);
    });
}

#[test]
fn iwarp_has_no_xrc() {
    on_both(&["--iwarp"], || assert_eq!(code(Host::open(0).context.open_xrcd(None)), EOPNOTSUPP));
}

#[test]
fn iwarp_posts_in_any_state_because_the_kernel_connects_it() {
    on_both(&["--iwarp", "--inert"], || {
        let Pair { a, .. } = Pair::in_reset(&Host::both(), Setup::default());
        a.post_recv(&a.receives([1])).unwrap();
        a.qp.post_send(&[a.send(2).inline()]).unwrap();
        assert_eq!(recovery_record(&a.qp), 1);
    });
}

#[test]
fn a_reset_on_iwarp_stops_the_nic_from_using_the_qps_buffers() {
    let body = Body::new(|is_connected: bool| {
        let pair = Pair::in_reset(&Host::both(), Setup::default());
        let Pair { b, link, .. } = &pair;
        b.qp.to_init(link).and_then(|()| b.qp.move_to(IBV_QPS_RESET)).unwrap();
        b.post_recv(&b.receives(0..2)).unwrap();
        if is_connected {
            pair.connect();
        }
        b.qp.move_to(IBV_QPS_RESET).unwrap();
        let flushed = if b.host.is_stock() { vec![] } else { take(&b.recv_cq, 2) };
        (b.qp.state().unwrap(), statuses(&flushed))
    });
    for is_connected in [false, true] {
        let flushed = vec![(0, IBV_WC_WR_FLUSH_ERR), (1, IBV_WC_WR_FLUSH_ERR)];
        let on_iwarp = |provider| on(provider).flags(["--iwarp"]).call(&body, is_connected).value();
        assert_eq!(on_iwarp(Provider::Ours), (IBV_QPS_RESET, flushed));
        on_iwarp(Provider::Stock);
    }
}

#[test]
fn a_qp_keeps_its_number_through_reset_on_a_kernel_without_xrc() {
    ours().flags(["--kernel", "no-xrc"]).test(|| {
        let hosts = Host::both();
        assert_eq!(code(hosts[0].context.open_xrcd(None)), EOPNOTSUPP);
        let [lower, pair] = [(); 2].map(|()| Pair::between(&hosts, Setup::default()));
        drop(lower);
        [&pair.a, &pair.b].iter().for_each(|end| end.qp.move_to(IBV_QPS_RESET).unwrap());
        pair.connect();
        let new = [(); 2].map(|()| Pair::between(&hosts, Setup::default()));
        assert!(new.iter().all(|new| new.a.qp.number() != pair.a.qp.number()));
        Traffic::new(&pair, 12).run(10);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_zero_based_region_is_addressed_by_offset_or_refused() {
    ours().test(|| {
        let pair = Pair::new();
        let (Pair { a, b, .. }, access) = (&pair, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);
        let region = b.host.pd.register_with(8192, access, None).unwrap();
        a.memory.write(0, b"by index");
        let at = Remote { addr: 4100, ..region.remote(0) };
        a.qp.post_send(&[SendWr { op: Op::Write(at), ..a.send(1) }]).unwrap();
        assert_eq!(statuses(&take(&a.send_cq, 1)), [(1, IBV_WC_SUCCESS)]);
        assert_eq!(region.read(4100, 8), b"by index");

        let start = region.remote(8).addr;
        let register = library().unwrap().ibv_reg_mr_iova2;
        // SAFETY: the PD and the memory are live.
        assert!(unsafe { register(b.host.pd.raw(), start as *mut _, 8, start, access) }.is_null());
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(EOPNOTSUPP));
    });
}
