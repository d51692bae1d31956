//! Thread domains, parent domains and single-threaded CQs.
#![allow(unsafe_code)]

use std::thread;

use crate::support::*;

#[test]
fn queues_in_a_parent_domain_carry_traffic() {
    ours().test(|| {
        for transport in [Transport::Rc, Transport::Srq, Transport::Xrc] {
            for (has_thread_domain, modern) in [(false, false), (true, false), (true, true)] {
                let hosts = Host::both().map(|host| host.in_parent_domain(has_thread_domain));
                let pair = Pair::between(&hosts, Setup { modern, ..Setup::of(transport) });
                let mut traffic = Traffic::new(&pair, 15);
                assert_eq!(traffic.exchange(Plan::new(Kind::Write, 8)), Paths::LDPM);
                traffic.run(200);
            }
        }
    });
}

#[test]
fn lock_free_cqs_work_with_both_interfaces() {
    ours().test(|| {
        let [a, b] = Host::both();
        let a = a.in_parent_domain(true);
        // SAFETY: only this thread uses the CQ.
        let in_domain = unsafe { a.context.create_cq_ex_with(64, None, Some(&a.pd), |_| {}) };
        for cq in [a.single_threaded_cq(64), in_domain.unwrap()] {
            let mut pair = Pair::in_reset(&[a.clone(), b.clone()], Setup::default());
            pair.a.qp = a.pd.create_qp(&QpConfig::rc(&cq)).unwrap();
            pair.a.send_cq = cq;
            pair.connect();
            Traffic::new(&pair, 16).run(300);
            pair.a.qp.post_send(&[pair.write(1)]).unwrap();
            assert_eq!(ids(&pair.a.send_cq.wait(1, PATIENCE).unwrap()), [1]);
        }
    });
}

#[test]
fn thread_domains_work_side_by_side_with_fewer_windows_than_domains() {
    ours().flags(["--dpm-windows", "2"]).test(|| {
        let hosts = Host::both();
        thread::scope(|scope| {
            for seed in 0..4 {
                let hosts = hosts.each_ref().map(|host| host.in_parent_domain(true));
                scope.spawn(move || {
                    Traffic::new(&Pair::between(&hosts, Setup::modern()), seed).run(500)
                });
            }
        });
    });
}

#[test]
fn a_domain_in_use_is_not_freed() {
    inert().test(|| {
        let host = Host::open(0);
        let threads = host.context.alloc_thread_domain().unwrap();
        let dealloc_pd = library().unwrap().ibv_dealloc_pd;
        let cq = host.context.create_cq(1).unwrap();
        // SAFETY: one thread is used, and each call is refused, so nothing is freed twice.
        unsafe {
            let parent = host.pd.parent_domain(Some(&threads)).unwrap();
            assert_eq!((*host.context.extended()).dealloc_td.unwrap()(threads.raw()), libc::EBUSY);
            assert_eq!(dealloc_pd(host.pd.raw()), libc::EBUSY);
            let _qp = parent.create_qp(&QpConfig::rc(&cq)).unwrap();
            assert_eq!(dealloc_pd(parent.raw()), libc::EBUSY);
        }
    });
}
