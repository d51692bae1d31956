//! The limits that are reported are the ones that hold, and what the kernel lacks is refused.
#![allow(unsafe_code)]

use std::io;

use libc::{EINVAL, ENOMEM, EOPNOTSUPP};

use crate::leaks::assert_no_leak;
use crate::support::*;

#[test]
fn creation_reports_the_true_limits() {
    inert().test(|| {
        let Host { context, pd } = Host::open(0);
        assert_eq!(context.query_device().unwrap().max_srq_sge, 4);
        assert_eq!(context.query_device_ex().unwrap().orig_attr.max_srq_sge, 4);
        let cq = context.create_cq(1).unwrap();
        let least = QpConfig {
            send_depth: 0,
            recv_depth: 0,
            send_sges: 1,
            recv_sges: 1,
            inline: 0,
            ..QpConfig::rc(&cq)
        };
        let qp = pd.create_qp(&least).unwrap();
        // Ceph queries with every bit set.
        let (now, initial) = qp.query(u32::MAX).unwrap();
        for cap in [qp.granted(), now.cap, initial.cap] {
            assert_eq!([cap.max_send_wr, cap.max_recv_wr], [1, 1]);
            assert_eq!([cap.max_send_sge, cap.max_recv_sge, cap.max_inline_data], [4, 4, 256]);
        }
    });
}

#[test]
fn a_queue_holds_exactly_its_depth() {
    inert().test(|| {
        let hosts = Host::both();
        for depth in [1, 2, 14, 15, 64, 1000, 32767] {
            let Pair { a, .. } = Pair::between(&hosts, Setup { depth, ..Setup::default() });
            let largest = SendWr::new(0, Op::Send, [a.memory.sge(0, 256)]).inline();
            let widest = RecvWr::new(0, [a.memory.sge(0, 8); 4]);
            let depth = depth as usize;
            assert_eq!(a.qp.post_send(&vec![largest; depth + 1]), refused(ENOMEM, depth));
            assert_eq!(a.post_recv(&vec![widest; depth + 1]), refused(ENOMEM, depth));

            CqRing::of(&a.send_cq).push(Cqe::sends(&a.qp, 1));
            CqRing::of(&a.recv_cq).push(Cqe::receive(&a.qp, 8));
            assert_eq!([&a.send_cq, &a.recv_cq].map(|cq| poll(cq, 2).len()), [1, 1]);
            assert_eq!(a.qp.post_send(&a.sends(0..2)), refused(ENOMEM, 1));
            assert_eq!(a.post_recv(&a.receives(0..2)), refused(ENOMEM, 1));
        }
    });
}

#[test]
fn every_reported_limit_can_be_used_on_each_transport() {
    let transports = [Transport::Rc, Transport::Srq, Transport::Xrc];
    for (flags, transports) in [(&[][..], &transports[..]), (&["--iwarp"], &transports[..2])] {
        inert().flags(flags).test(|| {
            let hosts = Host::both();
            let (device, port) = (hosts[0].context.query_device(), hosts[0].context.query_port());
            let (device, longest) = (device.unwrap(), port.unwrap().max_msg_sz);
            assert_eq!(device.max_srq_wr, device.max_qp_wr);
            assert_eq!([device.max_srq_sge, device.max_sge_rd], [device.max_sge; 2]);
            for &transport in transports {
                let depth = device.max_qp_wr as u32;
                let pair = Pair::between(&hosts, Setup { depth, ..Setup::of(transport) });
                let Pair { a, b, .. } = &pair;
                // SAFETY: the request is not inline, and the NIC is inert.
                let all = unsafe {
                    Sge::from_raw(ibv_sge { length: longest, ..a.send(0).sges[0].raw() })
                };
                let inline = a.memory.sge(0, a.qp.granted().max_inline_data as usize);
                let widest = device.max_sge as usize;
                let with = |sges| SendWr { sges, ..pair.write(0) };
                let mut sends = vec![with(vec![inline]).inline(); depth as usize - 2];
                sends.extend([with(vec![all]), with(vec![a.memory.sge(0, 8); widest])]);
                assert_eq!(a.qp.post_send(&sends), Ok(()), "{transport:?}");
                let receive = RecvWr::new(0, vec![b.memory.sge(0, 8); widest]);
                assert_eq!(b.post_recv(&vec![receive; depth as usize]), Ok(()), "{transport:?}");
            }
            assert!(
                hosts[0].context.create_cq(device.max_cqe as u32).unwrap().depth()
                    >= device.max_cqe as u32
            );
        });
    }
}

#[test]
fn a_query_gives_the_sq_sig_all_that_was_asked_for() {
    inert().test(|| {
        for signal_all in [false, true] {
            let pair = Pair::with(Setup { signal_all, ..Setup::default() });
            assert_eq!(pair.a.qp.query(u32::MAX).unwrap().1.sq_sig_all, i32::from(signal_all));
        }
    });
}

#[test]
fn counts_and_lengths_past_their_limits_are_refused() {
    inert().test(|| {
        let Pair { a, .. } = Pair::new();
        let (sends, receives) = ([a.send(1)], a.receives([1]));
        for count in [-1, i32::MIN, 5, i32::MAX] {
            let (mut send, mut receive) = (SendList::new(&sends), RecvList::new(&receives));
            // SAFETY: each list has a request, and the provider must not read SGEs that it refuses.
            unsafe { ((*send.raw()).num_sge, (*receive.raw()).num_sge) = (count, count) };
            assert_eq!(a.qp.post_send_list(&mut send), refused(EINVAL, 0));
            assert_eq!(a.qp.post_recv_list(&mut receive), refused(EINVAL, 0));
        }
        // SAFETY: the requests are not inline, and the NIC is inert.
        let sge = |length| unsafe { Sge::from_raw(ibv_sge { length, ..a.memory.sge(0, 0).raw() }) };
        let post =
            |lengths: [u32; 2]| a.qp.post_send(&[SendWr::new(1, Op::Send, lengths.map(sge))]);
        assert_eq!(post([u32::MAX, 2]), refused(EINVAL, 0));
        assert_eq!(post([1 << 31, 1]), refused(EINVAL, 0));
        assert_eq!(post([1 << 30, (1 << 30) - 1]), Ok(()));
        assert_eq!(recovery_record(&a.qp), 1);
    });
}

#[test]
fn sizes_past_the_devices_are_refused_quietly() {
    let body = Body::new(|()| {
        let Host { context, pd } = Host::open(0);
        let rc = QpConfig::rc(&context.create_cq(1).unwrap());
        assert_no_leak(3, || {
            for config in [
                QpConfig { inline: 257, ..rc.clone() },
                QpConfig { send_sges: 5, ..rc.clone() },
                QpConfig { recv_sges: 5, ..rc.clone() },
                QpConfig { send_depth: 32768, ..rc.clone() },
                QpConfig { recv_depth: 32768, ..rc.clone() },
                QpConfig { send_depth: u32::MAX, recv_depth: u32::MAX, ..rc.clone() },
            ] {
                assert_eq!(code(pd.create_qp(&config)), EINVAL);
            }
            for depth in [0, 8_388_481, u32::MAX] {
                assert_eq!(code(context.create_cq(depth)), EINVAL);
                assert_eq!(code(context.create_cq_ex(depth, None)), EINVAL);
            }
            for (depth, sges) in [(0, 1), (32768, 1), (1, 5)] {
                assert_eq!(code(pd.create_srq(depth, sges)), EINVAL);
            }
        });
    });
    assert_eq!(crate::leaks::measurable(ours()).call(&body, ()).passed().stderr, "");
}

#[test]
fn a_cq_that_its_queues_could_overflow_is_resized_only_within_its_ring() {
    ours().test(|| {
        let pair = Pair::with(Setup { depth: 256, cq_depth: 10, ..Setup::default() });
        let (cq, depth) = (&pair.a.send_cq, pair.a.send_cq.depth());
        assert_eq!(depth, 127);
        assert_eq!(code(cq.resize(128)), EOPNOTSUPP);
        assert_eq!(code(cq.resize(0)), EINVAL);
        pair.a.qp.post_send(&pair.writes(0..5)).unwrap();
        for asked in [5, depth] {
            cq.resize(asked).unwrap();
            assert!(cq.depth() >= asked);
        }
        pair.a.qp.post_send(&pair.writes(5..depth.into())).unwrap();
        wait_until(|| counters().cqes == u64::from(depth));
        assert_eq!(ids(&take(cq, depth as usize)), Vec::from_iter(0..depth.into()));
    });
}

fn null_code<T>(result: *mut T) -> i32 {
    let error = io::Error::last_os_error();
    assert!(result.is_null());
    code::<()>(Err(error))
}

fn assert_qp_features_are_unsupported(Host { context, pd }: &Host) {
    let rc = QpConfig::rc(&context.create_cq(1).unwrap());
    for kind in [IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RAW_PACKET] {
        assert_eq!(code(pd.create_qp(&QpConfig { kind, ..rc.clone() })), EOPNOTSUPP);
    }
    for send_ops in [IBV_QP_EX_WITH_BIND_MW.into(), IBV_QP_EX_WITH_TSO.into(), 1 << 40] {
        assert_eq!(code(pd.create_qp(&QpConfig { send_ops, ..rc.clone() })), EOPNOTSUPP);
    }
    let changes: [fn(&mut ibv_qp_init_attr_ex); 3] = [
        |qp| qp.comp_mask |= 1 << 30,
        |qp| qp.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER,
        |qp| {
            qp.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
            qp.create_flags = IBV_QP_CREATE_SCATTER_FCS;
        },
    ];
    for change in changes {
        // SAFETY: no pointer is changed.
        assert_eq!(code(unsafe { pd.create_qp_with(&rc, change) }), EOPNOTSUPP);
    }
}

fn assert_cq_features_are_unsupported(context: &Context) {
    let changes: [fn(&mut ibv_cq_init_attr_ex); 6] = [
        |cq| cq.wc_flags |= u64::from(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP),
        |cq| cq.wc_flags |= u64::from(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK),
        |cq| cq.wc_flags |= 1 << 40,
        |cq| cq.comp_mask |= 1 << 30,
        |cq| {
            (cq.comp_mask, cq.flags) =
                (IBV_CQ_INIT_ATTR_MASK_FLAGS, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)
        },
        |cq| (cq.comp_mask, cq.flags) = (IBV_CQ_INIT_ATTR_MASK_FLAGS, 1 << 30),
    ];
    for change in changes {
        // SAFETY: no pointer is changed.
        assert_eq!(code(unsafe { context.create_cq_ex_with(1, None, None, change) }), EOPNOTSUPP);
    }
}

fn assert_other_objects_are_unsupported(Host { context, pd }: &Host) {
    let (library, pd) = (library().unwrap(), pd.raw());
    let mut tag_matching = ibv_srq_init_attr_ex {
        attr: ibv_srq_attr { max_wr: 1, max_sge: 1, srq_limit: 0 },
        comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
        srq_type: IBV_SRQT_TM,
        pd,
        ..Default::default()
    };
    let mut odd_srq = ibv_srq_init_attr_ex {
        comp_mask: IBV_SRQ_INIT_ATTR_PD | 1 << 30,
        srq_type: IBV_SRQT_BASIC,
        ..tag_matching
    };
    let mut odd_parent =
        ibv_parent_domain_init_attr { pd, comp_mask: 1 << 30, ..Default::default() };
    let mut odd_threads = ibv_td_init_attr { comp_mask: 1 << 30 };
    // SAFETY: the context and the PD are alive, and the attributes are whole.
    let codes = unsafe {
        let (extended, raw) = (&*context.extended(), context.raw());
        [
            null_code(context.ops().alloc_mw.unwrap()(pd, IBV_MW_TYPE_2)),
            null_code((library.ibv_reg_dmabuf_mr)(pd, 0, 4096, 0, -1, 0)),
            null_code(extended.create_srq_ex.unwrap()(raw, &mut tag_matching)),
            null_code(extended.create_srq_ex.unwrap()(raw, &mut odd_srq)),
            null_code(extended.alloc_parent_domain.unwrap()(raw, &mut odd_parent)),
            null_code(extended.alloc_td.unwrap()(raw, &mut odd_threads)),
        ]
    };
    assert_eq!(codes, [EOPNOTSUPP; 6]);
}

#[test]
fn what_the_kernel_cannot_do_is_unsupported_quietly_and_without_leaks() {
    let body = Body::new(|()| {
        let host = Host::open(0);
        assert_no_leak(3, || {
            assert_qp_features_are_unsupported(&host);
            assert_cq_features_are_unsupported(&host.context);
            assert_other_objects_are_unsupported(&host);
        });
    });
    assert_eq!(crate::leaks::measurable(ours()).call(&body, ()).passed().stderr, "");
}
