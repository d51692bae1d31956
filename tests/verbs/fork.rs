//! What a fork leaves to the parent and to the child. `tests/vm/edges.rs` has the daemons.
#![allow(unsafe_code)]

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::*;

/// Runs `verbs` in a forked child, which must end in the ordinary way.
fn in_child(verbs: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child has a copy of this thread's memory, and never returns to the test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(verbs)).is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}

/// Whether the mapping that holds `address` is shared with children.
fn is_shared(address: u64) -> bool {
    let holds = |line: &&str| {
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        (bounds.next().unwrap()..bounds.next().unwrap()).contains(&address)
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().find(holds).unwrap().split(' ').nth(1).unwrap().ends_with('s')
}

/// Such a kernel would move the parent's private pages away from the NIC at its next store.
#[test]
fn rings_are_shared_pages_on_a_kernel_that_does_not_copy_pinned_ones() {
    ours().under(["setarch", "--uname-2.6"]).test(|| {
        let pair = Pair::with(Setup::of(Transport::Srq));
        let mut traffic = Traffic::new(&pair, 4);
        traffic.run(100);

        let (qp, srq) = (qp_info(&pair.a.qp), pair.b.srq.as_ref().unwrap().raw());
        // SAFETY: the SRQ and its context are alive.
        let srq = unsafe { qedr_emu_api::srq((*(*srq).context).cmd_fd, (*srq).handle) }.unwrap();
        let cq = CqRing::of(&pair.a.send_cq).info;
        let rings = [qp.sq.unwrap().ring, qp.rq.unwrap().ring, cq.ring, srq.ring];
        assert!(rings.iter().all(|ring| is_shared(ring.address)) && is_shared(srq.producers));
        assert!(!is_shared(rings.as_ptr() as u64));
        in_child(|| {});
        traffic.run(100);
    });
}

#[test]
fn a_child_may_call_control_verbs_and_poll_on_what_it_inherited() {
    on_both(&[], || {
        let pair = Pair::with(Setup::of(Transport::Srq));
        Traffic::new(&pair, 5).run(100);
        in_child(|| {
            let Pair { a, b, .. } = &pair;
            let srq = b.srq.as_ref().unwrap();
            drop(a.host.pd.create_qp(&QpConfig::rc(&a.send_cq)).unwrap());
            a.send_cq.arm(false).unwrap();
            assert_eq!(a.send_cq.poll(1).unwrap(), []);
            assert_eq!(a.qp.state().unwrap(), IBV_QPS_RTS);
            srq.modify(ibv_srq_attr::default(), IBV_SRQ_LIMIT).and_then(|()| srq.query()).unwrap();
            b.qp.move_to(IBV_QPS_ERR).and_then(|()| b.qp.move_to(IBV_QPS_RESET)).unwrap();
            destroy_all(&pair);
        });
    });
}

/// Checks the answers that the client's own destructors would ignore.
fn destroy_all(Pair { a, b, .. }: &Pair) {
    let library = library().unwrap();
    for end in [a, b] {
        // SAFETY: the objects are alive, and the child ends without using them again.
        unsafe {
            assert_eq!((library.ibv_destroy_cq)(end.send_cq.raw()), libc::EBUSY);
            assert_eq!((library.ibv_dealloc_pd)(end.host.pd.raw()), libc::EBUSY);
            let answers = [
                (library.ibv_destroy_qp)(end.qp.raw()),
                end.srq.as_ref().map_or(0, |srq| (library.ibv_destroy_srq)(srq.raw())),
                (library.ibv_destroy_cq)(end.send_cq.raw()),
                (library.ibv_destroy_cq)(end.recv_cq.raw()),
                (library.ibv_dereg_mr)(end.memory.raw()),
                (library.ibv_dealloc_pd)(end.host.pd.raw()),
                (library.ibv_close_device)(end.host.context.raw()),
            ];
            assert_eq!(answers, [0; 7]);
        }
    }
}

#[test]
fn a_child_destroys_its_objects_though_its_parents_other_threads_were_using_them() {
    on_both(&[], || {
        let pair = Pair::new();
        let is_done = std::sync::atomic::AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut traffic = Traffic::new(&pair, 6);
                while !is_done.load(std::sync::atomic::Ordering::Relaxed) {
                    traffic.run(10);
                }
            });
            let forks = catch_unwind(AssertUnwindSafe(|| {
                (0..20).for_each(|_| in_child(|| destroy_all(&pair)));
            }));
            is_done.store(true, std::sync::atomic::Ordering::Relaxed);
            forks.unwrap();
        });
    });
}
