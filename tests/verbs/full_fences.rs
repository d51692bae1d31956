//! The fences that keep a thread's store ahead of its later load. A race would show a missing one
//! only by luck, so these tests look for the fences themselves.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::thread;

use qedr_tests::{ScriptedNic, provider_code, step_while};

use crate::support::*;

/// From here on, this thread kills the process if it has the kernel fence the other CPUs.
fn die_at_membarrier() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value, steps| step(BPF_JMP | BPF_JEQ, value, steps);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_membarrier as u32, 3),
        load(offset_of!(seccomp_data, args)),
        skip_unless(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = u64::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &program), 0);
    }
}

#[test]
fn a_control_verb_fences_every_cpu_only_if_another_thread_posts_with_plain_stores() {
    let body = Body::new(|(has_plain_stores, is_posted_elsewhere): (bool, bool)| {
        let hosts = Host::both().each_ref().map(|host| host.in_parent_domain(has_plain_stores));
        let pair = Pair::between(&hosts, Setup::modern());
        let (qp, send) = (&pair.a.qp, [pair.a.send(0)]);
        let post = || qp.post_send(&send).unwrap();
        match is_posted_elsewhere {
            true => thread::scope(|scope| _ = scope.spawn(post)),
            false => post(),
        }
        die_at_membarrier();
        qp.move_to(IBV_QPS_RESET).unwrap();
    });
    assert_eq!(inert().call(&body, (true, true)).signal(), Some(libc::SIGSYS));
    inert().call(&body, (true, false)).value();
    inert().call(&body, (false, true)).value();
}

/// How many full fences the provider runs. The compiler makes each an `mfence`, or a `lock or` of
/// a word on the stack.
fn full_fences_of(action: impl FnOnce()) -> usize {
    const FENCES: [&[u8]; 2] = [&[0x0f, 0xae, 0xf0], &[0xf0, 0x83, 0x4c, 0x24]];
    let (code, mut count) = (provider_code(), 0);
    let mut observer = |next: *const u8| {
        // SAFETY: code is read no further than it matches the start of an instruction.
        let matches = |(index, byte): (usize, &u8)| unsafe { *next.add(index) } == *byte;
        let is_fence = FENCES.iter().any(|fence| fence.iter().enumerate().all(matches));
        count += usize::from(is_fence && code.contains(&next.addr()));
        true
    };
    step_while(&mut observer, action);
    count
}

/// loom cannot show this one, as it takes a doorbell's own fences for full ones.
#[test]
fn the_first_poll_after_an_arming_fences_before_it_counts_the_older_requests() {
    inert().test(|| {
        let pair = Pair::for_many();
        let cq = pair.a.host.context.create_cq_on(255, Some(&pair.a.channel)).unwrap();
        let qp = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        let mut nic = ScriptedNic::new(&cq, std::slice::from_ref(&qp));
        let fences = [false, true].map(|arms| {
            qp.post_send(&[pair.inline_send(0)]).unwrap();
            if arms {
                cq.arm(false).unwrap();
            }
            nic.finish_next(0, 1);
            full_fences_of(|| assert_eq!(poll(&cq, 1).len(), 1))
        });
        assert_eq!(fences, [0, 1]);
    });
}
