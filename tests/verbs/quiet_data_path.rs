//! Posting, polling, arming and taking an event allocate nothing, and make no system call but the
//! read of the event.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::thread;

use qedr_tests::ScriptedNic;
use serde::{Deserialize, Serialize};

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

/// What `work` reports, from a thread of its own.
fn report_of(work: impl FnOnce() + Send + 'static) -> u64 {
    let worker = thread::spawn(work);
    wait_until(|| RESULT.get().is_some() || worker.is_finished());
    *RESULT.get().unwrap()
}

fn watched(also: fn(&Host)) -> Body<Transport, u64> {
    Body::new(|transport| report_of(move || data_path(transport, also)))
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum CqKind {
    Plain,
    Extended,
    SingleThreaded,
    InThreadDomain,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Sleeper {
    kind: CqKind,
    has_grown: bool,
    had_added_signal: bool,
}

impl Sleeper {
    fn create_cq(self, host: &Host, channel: &Channel) -> Cq {
        let (context, channel) = (&host.context, Some(channel));
        let single_threaded = |attributes: &mut ibv_cq_init_attr_ex| {
            attributes.comp_mask |= IBV_CQ_INIT_ATTR_MASK_FLAGS;
            attributes.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
        };
        // SAFETY: no pointer is changed, and the threads that use the CQ take turns.
        unsafe {
            match self.kind {
                CqKind::Plain => context.create_cq_on(255, channel),
                CqKind::Extended => context.create_cq_ex(255, channel),
                CqKind::SingleThreaded => {
                    context.create_cq_ex_with(255, channel, None, single_threaded)
                }
                CqKind::InThreadDomain => {
                    let domain = host.in_parent_domain(true).pd;
                    context.create_cq_ex_with(255, channel, Some(&domain), |_| {})
                }
            }
        }
        .unwrap()
    }

    /// Arms, takes an event and polls, for several laps of the ring. Reports the allocations.
    fn run(self) {
        let pair = Pair::for_many();
        let cq = self.create_cq(&pair.a.host, &pair.a.channel);
        let qp = pair.connect_to_nowhere(&QpConfig::rc(&cq));
        let mut nic = ScriptedNic::new(&cq, std::slice::from_ref(&qp));
        let (send, mut out) = ([pair.inline_send(0)], [ibv_wc::default(); 8]);
        let mut list = SendList::new(&send);
        // A CQ with a channel gets no added signal until a QP's 64th send.
        for _ in 0..64 {
            qp.post_send_list(&mut list).unwrap();
            nic.finish_next(0, 1);
            // The first arming must not pay for the last poll having been another thread's.
            thread::scope(|scope| _ = scope.spawn(|| take(&cq, 1)));
        }
        if self.had_added_signal {
            qp.post_send(&[pair.inline_send(0).unsignalled()]).unwrap();
            nic.finish_next(0, 1);
            assert_eq!(nic.tally.cqes, 65, "no signal was added");
        }
        if self.has_grown {
            cq.resize(4096).unwrap();
        }
        // `ibv_get_cq_event` reads the event and then calls this. The emulator's stand-in for that
        // read makes system calls of its own, so the test leaves it out.
        // SAFETY: libibverbs keeps the provider's function of this type there.
        let after_read: unsafe extern "C" fn(*mut ibv_cq) =
            unsafe { std::mem::transmute(pair.a.host.context.ops()._compat_cq_event) };
        let acknowledge = library().unwrap().ibv_ack_cq_events;
        // SAFETY: the CQ is alive, and is never destroyed, so its count of events does not matter.
        let take_event = || unsafe { (after_read(cq.raw()), acknowledge(cq.raw(), 1)) };

        let before = allocations();
        forbid_system_calls();
        for round in 0..2000 {
            cq.arm(round % 3 == 1).unwrap();
            // Some events find nothing to poll, as one for an added signal does.
            if round % 5 == 0 {
                take_event();
                cq.arm(false).unwrap();
            }
            qp.post_send_list(&mut list).unwrap();
            nic.finish_next(0, 1);
            take_event();
            let polled = match cq.raw_ex() {
                Some(_) if round % 2 == 0 => cq.poll_each(8, |_| {}),
                _ => cq.poll_into(&mut out),
            };
            assert_eq!(polled.unwrap(), 1);
        }
        report_and_spin(allocations() - before)
    }
}

#[test]
fn the_data_path_allocates_nothing_and_makes_no_system_call() {
    let body = watched(|_| {});
    for transport in [Transport::Rc, Transport::Srq] {
        assert_eq!(inert().call(&body, transport).value(), 0);
    }
}

#[test]
fn armings_and_events_are_as_quiet_on_every_kind_of_cq() {
    use CqKind::*;
    let body = Body::new(|sleeper: Sleeper| report_of(move || sleeper.run()));
    let plain = Sleeper { kind: Plain, has_grown: false, had_added_signal: false };
    for emulated in [on(Provider::Stock), like_stock()] {
        assert_eq!(emulated.flags(["--inert"]).call(&body, plain).value(), 0);
    }
    for kind in [Plain, Extended, SingleThreaded, InThreadDomain] {
        for (has_grown, had_added_signal) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let sleeper = Sleeper { kind, has_grown, had_added_signal };
            assert_eq!(uncounted(inert()).call(&body, sleeper).value(), 0, "{sleeper:?}");
        }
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
