//! Posting, polling and arming allocate nothing and make no system call.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::thread;

use crate::support::*;

/// From here on, any system call of this thread kills the process.
fn forbid_system_calls() {
    let (code, k) = ((libc::BPF_RET | libc::BPF_K) as u16, libc::SECCOMP_RET_KILL_PROCESS);
    let mut kill = libc::sock_filter { code, jt: 0, jf: 0, k };
    let program = libc::sock_fprog { len: 1, filter: &mut kill };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program),
            0
        );
    }
}

/// Runs every data-path verb, and `also`, for several laps of each ring. Reports the allocations.
fn data_path(transport: Transport, also: fn(&Host)) {
    let Pair { a, b, .. } = Pair::with(Setup { modern: true, ..Setup::of(transport) });
    let requests = [a.send(0).inline(), a.send(1), a.send(2).unsignalled(), a.send(3)];
    let receives = b.receives(0..2);
    let [mut sent, mut received] = [&a.send_cq, &b.recv_cq].map(CqRing::of);
    let mut lists = [&requests[..1], &requests[1..2], &requests[..]].map(SendList::new);
    let mut receives = RecvList::new(&receives);
    let send_cqes: Vec<_> = (0..1000)
        .flat_map(|lap| [1, 2, 6, 7].map(|n| lap * 7 + n))
        .map(|count| Cqe::sends(&a.qp, count))
        .collect();
    let receive_cqe =
        if b.srq.is_some() { Cqe::shared_receive(&b.qp, 0) } else { Cqe::receive(&b.qp, 8) };
    let mut out = [ibv_wc::default(); 8];

    let lap = |cqes: &[Cqe]| {
        for (list, cqe) in lists.iter_mut().zip(cqes) {
            a.qp.post_send_list(list).unwrap();
            sent.push(*cqe);
            assert_ne!(a.send_cq.poll_into(&mut out).unwrap(), 0);
        }
        a.qp.post_batch(&requests[..1]).unwrap();
        sent.push(cqes[3]);
        a.send_cq.arm(true).unwrap();
        assert_eq!(a.send_cq.poll_each(8, |_| {}).unwrap(), 1);

        match &b.srq {
            Some(srq) => srq.post_list(&mut receives).unwrap(),
            None => b.qp.post_recv_list(&mut receives).unwrap(),
        }
        (0..2).for_each(|_| received.push(receive_cqe));
        assert_eq!(b.recv_cq.poll_into(&mut out).unwrap(), 2);
        assert_eq!(b.recv_cq.poll_into(&mut out).unwrap(), 0);
    };

    let before = allocations();
    forbid_system_calls();
    send_cqes.chunks(4).for_each(lap);
    also(&a.host);
    report_and_spin(allocations() - before)
}

static RESULT: OnceLock<u64> = OnceLock::new();

/// The thread cannot even exit, so it waits for the process to end.
fn report_and_spin(allocations: u64) -> ! {
    RESULT.set(allocations).unwrap();
    loop {
        std::hint::spin_loop();
    }
}

fn watched(also: fn(&Host)) -> Body<Transport, u64> {
    Body::new(|transport| {
        thread::spawn(move || data_path(transport, also));
        wait_until(|| RESULT.get().is_some());
        *RESULT.get().unwrap()
    })
}

#[test]
fn the_data_path_allocates_nothing_and_makes_no_system_call() {
    let body = watched(|_| {});
    for transport in [Transport::Rc, Transport::Srq] {
        assert_eq!(inert().call(&body, transport).value(), 0);
    }
}

#[test]
fn an_allocation_in_the_provider_would_be_seen() {
    let body = watched(|host| {
        let mut without_cqs = ibv_qp_init_attr { qp_type: IBV_QPT_RC, ..Default::default() };
        // SAFETY: the PD is alive. The verb allocates, and then refuses before any system call.
        unsafe { (library().unwrap().ibv_create_qp)(host.pd.raw(), &mut without_cqs) };
    });
    assert_ne!(inert().call(&body, Transport::Rc).value(), 0);
}

#[test]
fn a_system_call_would_be_seen() {
    let body = watched(|_| thread::yield_now());
    assert_eq!(inert().call(&body, Transport::Rc).signal(), Some(libc::SIGSYS));
}
