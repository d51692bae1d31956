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
