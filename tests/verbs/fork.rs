//! Rings stay with the parent across a fork, where the NIC's pinned pages are.
#![allow(unsafe_code)]

use crate::support::*;

/// Whether a forked child has each address mapped.
fn mapped_in_child(addresses: &[u64]) -> Vec<bool> {
    let check = |&address: &u64| {
        let mut status = 0;
        // SAFETY: the child makes two system calls, which touch no memory.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(libc::msync((address & !4095) as *mut _, 1, libc::MS_ASYNC));
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status) == 0
    };
    addresses.iter().map(check).collect()
}

#[test]
fn a_child_inherits_no_ring_and_the_parent_carries_on() {
    on_both(&[], || {
        // SAFETY: no memory has been registered yet.
        assert_eq!(unsafe { (library().unwrap().ibv_fork_init)() }, 0);
        let pair = Pair::with(Setup::of(Transport::Srq));
        let mut traffic = Traffic::new(&pair, 4);
        traffic.run(100);

        let (qp, srq) = (qp_info(&pair.a.qp), pair.b.srq.as_ref().unwrap().raw());
        // SAFETY: the SRQ and its context are alive.
        let srq = unsafe { qedr_emu_api::srq((*(*srq).context).cmd_fd, (*srq).handle) }.unwrap();
        let cq = CqRing::of(&pair.a.send_cq).info;
        let mut addresses = vec![srq.producers];
        for ring in [qp.sq.unwrap().ring, qp.rq.unwrap().ring, cq.ring, srq.ring] {
            addresses.extend([ring.address, ring.address + ring.bytes - 1]);
        }
        assert_eq!(mapped_in_child(&addresses), [false; 9]);
        assert_eq!(mapped_in_child(&[addresses.as_ptr() as u64]), [true]);
        traffic.run(100);
    });
}

/// Runs `verbs` in a forked child, which must end in the ordinary way.
fn in_child(verbs: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child has a copy of this thread's memory, and never returns to the test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(verbs));
            libc::_exit(outcome.is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}

#[test]
fn control_verbs_return_in_a_child_and_the_parent_carries_on() {
    ours().test(|| {
        let pair = Pair::with(Setup::of(Transport::Srq));
        let (Pair { a, b, .. }, library) = (&pair, library().unwrap());
        let (mut traffic, srq) = (Traffic::new(&pair, 5), b.srq.as_ref().unwrap());
        traffic.run(100);
        traffic.post_random(20);
        in_child(|| {
            let refused = [
                code(a.host.pd.create_qp(&QpConfig::rc(&a.send_cq))),
                code(a.qp.move_to(IBV_QPS_ERR)),
                code(b.qp.move_to(IBV_QPS_RESET)),
                code(a.send_cq.resize(10)),
                code(a.send_cq.arm(false)),
                code(a.qp.state()),
                code(srq.modify(ibv_srq_attr::default(), IBV_SRQ_LIMIT)),
            ];
            assert_eq!(refused, [libc::EACCES; 7]);
            // SAFETY: the objects are alive, and the child uses none of them again.
            let kept = unsafe {
                [
                    (library.ibv_destroy_qp)(a.qp.raw()),
                    (library.ibv_destroy_srq)(srq.raw()),
                    (library.ibv_destroy_cq)(a.send_cq.raw()),
                    (library.ibv_dereg_mr)(a.memory.raw()),
                    (library.ibv_dealloc_pd)(a.host.pd.raw()),
                ]
            };
            assert_eq!(kept, [libc::EACCES; 5]);
            let _ = (srq.query(), a.host.context.create_cq(1));
            // SAFETY: the context is open, and this is the child's last use of it.
            assert_eq!(unsafe { (library.ibv_close_device)(a.host.context.raw()) }, 0);
        });
        traffic.finish();
        traffic.run(100);
    });
}
