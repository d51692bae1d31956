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
