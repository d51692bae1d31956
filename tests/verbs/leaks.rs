//! Nothing is left behind by a destroyed object or a failed create.

use std::{fs, io};

use qedr_emu_api::{Fault, Objects};

use crate::support::*;

/// glibc counts the blocks in a thread's cache as still in use.
pub fn measurable(emulated: Emulated) -> Emulated {
    emulated.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
}

#[derive(Debug, PartialEq, Eq)]
struct Usage {
    heap_bytes: usize,
    /// Apart from the main heap. Adjacent mappings merge, so their number would hide a leak.
    mapped_bytes: u64,
    descriptors: usize,
    kernel_objects: Objects,
}

impl Usage {
    #[allow(unsafe_code)]
    fn now() -> Self {
        let size = |line: &str| {
            let mut bounds =
                line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            bounds.next().unwrap().abs_diff(bounds.next().unwrap())
        };
        // SAFETY: it only reads the allocator's counts.
        let heap = unsafe { libc::mallinfo2() };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        Self {
            heap_bytes: heap.uordblks + heap.hblkhd,
            mapped_bytes: maps.lines().filter(|line| !line.ends_with("[heap]")).map(size).sum(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            kernel_objects: qedr_emu_api::objects().unwrap(),
        }
    }
}

/// Asserts that `cycles` runs of `action` use nothing up, once a few have sized every table.
#[track_caller]
pub fn assert_no_leak(cycles: usize, mut action: impl FnMut()) {
    (0..3).for_each(|_| action());
    let before = Usage::now();
    (0..cycles).for_each(|_| action());
    assert_eq!(Usage::now(), before);
}

/// Creates one object of every kind, calls `when_all_exist`, and destroys them.
#[allow(unsafe_code)]
fn every_object(context: &Context, when_all_exist: impl FnOnce()) -> io::Result<()> {
    let pd = context.alloc_pd()?;
    let _memory = pd.register(4096)?;
    let cq = context.create_cq_on(16, Some(&context.create_channel()?))?;
    let rc = QpConfig { send_depth: 4, recv_depth: 4, ..QpConfig::rc(&cq) };
    let _plain = pd.create_qp(&rc)?;
    let _shared = pd.create_qp(&QpConfig { srq: Some(pd.create_srq(4, 1)?), ..rc.clone() })?;
    let xrcd = context.open_xrcd(None)?;
    let _xrc_srq = xrcd.create_srq(&pd, &cq, 4, 1)?;
    let _sender = pd.create_qp(&QpConfig { kind: IBV_QPT_XRC_SEND, ..rc.clone() })?;
    let receiver = xrcd.create_qp()?;
    let _opened = xrcd.open_qp(receiver.number())?;
    // SAFETY: only this thread uses the domain.
    let parent = unsafe { pd.parent_domain(Some(&context.alloc_thread_domain()?)) }?;
    let send_cq = context.create_cq_ex(16, None)?;
    let _modern = parent.create_qp(&QpConfig { send_ops: ALL_SEND_OPS, send_cq, ..rc })?;
    when_all_exist();
    Ok(())
}

#[test]
fn ten_thousand_cycles_of_every_object_leak_nothing() {
    measurable(ours()).test(|| {
        let context = Context::open_index(0).unwrap();
        assert_no_leak(10_000, || every_object(&context, || {}).unwrap());
    });
}

#[test]
fn contexts_that_have_sent_by_dpm_leak_nothing() {
    measurable(ours()).test(|| {
        // They keep the emulator's threads and sockets alive.
        let _hosts = Host::both();
        assert_no_leak(100, || {
            let pair = Pair::new();
            assert_eq!(
                Traffic::new(&pair, 19).exchange(Plan::new(Kind::Send, 8).inline()),
                Paths::EDPM
            );
        });
    });
}

#[test]
fn a_leak_would_be_seen() {
    let body = Body::new(|()| {
        let context = Context::open_index(0).unwrap();
        let before = Usage::now();
        std::mem::forget(context.create_cq_on(1, Some(&context.create_channel().unwrap())));
        let after = Usage::now();
        assert!(after.heap_bytes > before.heap_bytes && after.mapped_bytes > before.mapped_bytes);
        assert!(after.descriptors > before.descriptors);
        assert_eq!(after.kernel_objects.cqs, 1);
    });
    measurable(ours()).call(&body, ()).value();
}

/// Makes each command or mmap of a program fail in turn. Gives how many there were.
fn fail_each_in_turn(fail: fn(u64) -> io::Result<()>, fault: Fault) -> u64 {
    let _kept_open = Host::open(0);
    let injected = || counters().faults.get(&fault).copied().unwrap_or(0);
    for nth in 1.. {
        let mut reached = false;
        assert_no_leak(2, || {
            let before = injected();
            fail(nth).unwrap();
            let result = Context::open_index(0)
                .and_then(|context| every_object(&context, || fail(0).unwrap()));
            fail(0).unwrap();
            reached = injected() > before;
            assert!(reached || result.is_ok(), "{result:?}");
            if let Err(error) = result {
                assert_eq!(error.raw_os_error(), Some(libc::ENOMEM), "number {nth}");
            }
        });
        if !reached {
            return nth - 1;
        }
    }
    unreachable!()
}

#[test]
fn a_failed_command_leaks_nothing() {
    for flags in [&[][..], &["--kernel", "write-only"]] {
        measurable(ours()).flags(flags).test(|| {
            assert!(fail_each_in_turn(qedr_emu_api::fail_command, Fault::FailedCommand) >= 15);
        });
    }
}

#[test]
fn a_failed_mmap_leaks_nothing() {
    measurable(ours()).test(|| {
        // The doorbells, and the records of two CQs, four SQs and two RQs.
        assert_eq!(fail_each_in_turn(qedr_emu_api::fail_mmap, Fault::FailedMmap), 9);
    });
}

/// The verbs that are left when every object has been created and destroyed.
fn every_other_verb(context: &Context) -> io::Result<()> {
    let (pd, cq, link) = (context.alloc_pd()?, context.create_cq(100)?, Link::default());
    context.query_device_ex().and(context.query_port())?;
    // Enough that the CQ's table grows, and its backlog when the last is reset.
    let qps = (0..5).map(|_| pd.create_qp(&QpConfig::rc(&cq))).collect::<io::Result<Vec<_>>>()?;
    qps[0].connect(&qps[1].endpoint(&link)?, &link)?;
    let mut ring = CqRing::of(&cq);
    qps[0].post_send(&vec![SendWr::new(7, Op::Send, []); 40])?;
    (1..=40).for_each(|count| ring.push(Cqe::sends(&qps[0], count)));
    qps[4].to_init(&link)?;
    let outcome = qps[4].move_to(IBV_QPS_RESET).and_then(|()| cq.resize(100));
    assert_eq!(ids(&poll_all(&cq, 16)), [7; 40], "a failure lost or repeated completions");
    outcome.and(qps[0].query(u32::MAX)).map(drop)
}

#[test]
fn a_failed_allocation_gives_enomem_and_leaks_nothing() {
    measurable(inert()).test(|| {
        let _kept_open = Host::open(0);
        let program = || {
            let context = Context::open("qedr0")?;
            every_object(&context, || {}).and_then(|()| every_other_verb(&context))
        };
        let allocations_of = |action: &dyn Fn()| {
            let before = allocations();
            action();
            allocations() - before
        };
        // Listing the devices comes first, and is libibverbs' own work.
        let listing = allocations_of(&|| _ = device_names().unwrap());
        let mut refusals = 0;
        for nth in listing + 1..=allocations_of(&|| program().unwrap()) {
            assert_no_leak(1, || {
                fail_allocation(nth);
                let result = program();
                fail_allocation(0);
                if let Err(error) = result {
                    assert_eq!(error.raw_os_error(), Some(libc::ENOMEM), "number {nth}: {error}");
                    refusals += 1;
                }
            });
        }
        assert!(refusals > 200, "{refusals}");
    });
}

#[test]
fn a_qp_that_finds_no_memory_as_it_leaves_reset_stays_there_and_can_try_again() {
    inert().test(|| {
        let mut refusals = 0;
        for nth in 1..30 {
            let pair = Pair::new();
            let Pair { a, link, .. } = &pair;
            let other = a.host.pd.create_qp(&QpConfig::rc(&a.send_cq)).unwrap();
            other.connect(&other.endpoint(link).unwrap(), link).unwrap();
            a.qp.move_to(IBV_QPS_RESET).unwrap();
            // Leaving RESET has to set this CQE aside, which takes memory.
            other.post_send(&[a.send(7)]).unwrap();
            CqRing::of(&a.send_cq).push(Cqe::sends(&other, 1));
            fail_allocation(nth);
            let outcome = a.qp.to_init(link);
            fail_allocation(0);
            if outcome.is_err() {
                assert_eq!((code(outcome), a.qp.state().unwrap()), (libc::ENOMEM, IBV_QPS_RESET));
                a.qp.to_init(link).unwrap();
                refusals += 1;
            }
            a.post_recv(&a.receives([1])).unwrap();
            assert_eq!(ids(&poll_all(&a.send_cq, 4)), [7]);
        }
        assert!(refusals > 0);
    });
}

#[test]
fn an_object_that_could_not_be_destroyed_still_works() {
    ours().test(|| {
        let pair = Pair::with(Setup::of(Transport::Srq));
        let (library, Pair { a, b, .. }) = (library().unwrap(), &pair);
        // SAFETY: each call fails, so nothing is destroyed.
        #[allow(unsafe_code)]
        unsafe {
            assert_eq!((library.ibv_destroy_cq)(a.send_cq.raw()), libc::EBUSY);
            assert_eq!((library.ibv_destroy_srq)(b.srq.as_ref().unwrap().raw()), libc::EBUSY);
            assert_eq!((library.ibv_dealloc_pd)(a.host.pd.raw()), libc::EBUSY);
            qedr_emu_api::fail_command(1).unwrap();
            assert_eq!((library.ibv_destroy_qp)(a.qp.raw()), libc::ENOMEM);
            qedr_emu_api::fail_command(1).unwrap();
            assert_eq!((library.ibv_dereg_mr)(a.memory.raw()), libc::ENOMEM);
        }
        qedr_emu_api::fail_command(1).unwrap();
        assert_eq!(code(a.qp.move_to(IBV_QPS_RESET)), libc::ENOMEM);
        Traffic::new(&pair, 20).run(200);
    });
}
