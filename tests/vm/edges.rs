//! Programs at the edges of what stock supports: under limits, as daemons, and asking questions.
//! Each case runs on both providers, on the emulator and in the guest.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::{fs, iter, process};

use qedr_client::sys::*;
use qedr_client::*;
use qedr_tests::{Emulated, Provider, wait_until};

use crate::guest::{self, Guest, on_both_providers};
use crate::nic::{KINDS, Nic, PATIENCE, assert_all_work};

const KERNELS: [&str; 2] = ["", "--kernel keeps-qp-numbers"];
/// The emulator disregards the default limit of exactly 8 MiB.
const NEARLY_8_MIB: u64 = (8 << 20) - 4096;
const EVERY_ATTRIBUTE: u32 = 2 * IBV_QP_DEST_QPN - 1;

/// Defines a test on the emulator for each case, and `CASES` for the guest.
macro_rules! cases {
    ($($case:ident),*) => {
        const CASES: &[fn()] = &[$($case),*];

        mod emulated {$(
            #[test]
            fn $case() {
                super::on_the_emulator(super::$case);
            }
        )*}
    };
}

cases!(
    a_qp_is_reused_above_1100_free_numbers,
    a_qp_is_reused_when_regions_have_used_up_memlock,
    pingpong_runs_with_64_kib_of_memlock,
    cqs_leave_nearly_all_of_memlock_to_regions,
    a_seccomp_filter_may_refuse_madvise,
    a_daemon_uses_and_frees_what_it_made_before_it_detached,
    a_query_gives_the_peer_that_was_set,
    a_drained_qp_is_not_draining,
    an_srqs_limit_is_0_after_its_event
);

fn on_the_emulator(case: fn()) {
    for (provider, kernel) in Provider::BOTH.into_iter().flat_map(|it| KERNELS.map(|k| (it, k))) {
        Emulated::new(provider).nics(2).flags(kernel.split_whitespace()).test(case);
    }
}

on_both_providers!(the_real_driver);

fn the_real_driver(provider: Provider) {
    if guest::is_inside() {
        let cgroup: fn() = a_cgroup_that_forbids_a_spare_leaves_the_qp_unchanged;
        return CASES.iter().copied().chain([cgroup]).for_each(in_child);
    }
    // Only we ask which kind of kernel it is.
    for kernel in &KERNELS[..if provider == Provider::Ours { 2 } else { 1 }] {
        let _ = Guest::new(provider, kernel).repeat_test("");
    }
}

/// A limit cannot be lifted again, so each case has a process of its own.
fn in_child(case: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child has the only thread that was at work, and does not return.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(catch_unwind(AssertUnwindSafe(case)).is_err().into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

/// Holds our answer to what is right. Stock's is only reported.
#[track_caller]
fn assert_right<T: PartialEq + std::fmt::Debug>(nic: &Nic, answer: T, right: T) {
    if is_ours(nic) {
        assert_eq!(answer, right);
    } else if answer != right {
        println!("stock gives {answer:?} for {right:?}");
    }
}

fn is_ours(nic: &Nic) -> bool {
    nic.pd.context().provider().unwrap().ends_with("libqedr_rs.so")
}

/// Holds this thread, and any program that it starts, to a memlock limit, even if it is root's.
fn limit_memlock(bytes: u64) -> io::Result<()> {
    const CAP_IPC_LOCK: u32 = 14;
    let (mut version_3, mut sets) = ([0x2008_0522_u32, 0], [0_u32; 6]);
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: each call gets the structs that it takes.
    let has_failed = unsafe {
        // This fails for all but root, who alone would get the capability back from `exec`.
        libc::prctl(libc::PR_CAPBSET_DROP, libc::c_ulong::from(CAP_IPC_LOCK));
        libc::syscall(libc::SYS_capget, &raw mut version_3, &raw mut sets);
        sets[..3].iter_mut().for_each(|set| *set &= !(1 << CAP_IPC_LOCK));
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) != 0
            || libc::syscall(libc::SYS_capset, &raw mut version_3, &raw const sets) != 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Registers memory until not one more page fits.
fn use_up_memlock(pd: &Pd) -> Vec<(usize, Region)> {
    let as_many_as_fit = |bytes| iter::from_fn(move || Some((bytes, pd.register(bytes).ok()?)));
    [1 << 20, 1 << 16, 1 << 12].into_iter().flat_map(as_many_as_fit).collect()
}

/// Leaves a QP that has carried a message in RESET.
fn use_and_reset(nics: &[Nic; 2], qp: &Qp) {
    assert_all_work(nics, &[qp]);
    qp.move_to(IBV_QPS_ERR).and_then(|()| qp.move_to(IBV_QPS_RESET)).unwrap();
}

/// QPs that give their numbers back when they are dropped, on stock too.
fn another_jobs_qps(nic: &Nic, count: usize) -> Vec<Qp> {
    let qps = nic.qps(IBV_QPT_XRC_RECV, count);
    qps.iter().for_each(|qp| qp.to_init(&Link::default()).unwrap());
    qps
}

fn a_qp_is_reused_above_1100_free_numbers() {
    limit_memlock(NEARLY_8_MIB).unwrap();
    let nics = Nic::both();
    let (gone, qp) = (another_jobs_qps(&nics[0], 1100), nics[0].qp(IBV_QPT_RC));
    drop(gone);
    use_and_reset(&nics, &qp);
    assert_all_work(&nics, &[&qp]);
}

fn a_qp_is_reused_when_regions_have_used_up_memlock() {
    limit_memlock(NEARLY_8_MIB).unwrap();
    let nics = Nic::both();
    for kind in KINDS {
        let (gone, qp) = (another_jobs_qps(&nics[0], 3), nics[0].qp(kind));
        drop(gone);
        use_and_reset(&nics, &qp);
        let regions = use_up_memlock(&nics[0].pd);
        qp.to_init(&Link::default()).unwrap();
        drop(regions);
        assert_all_work(&nics, &[&qp]);
    }
}

fn pingpong_runs_with_64_kib_of_memlock() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let pingpong = |device: &str| {
        let mut command = Command::new("ibv_rc_pingpong");
        command.args(["-d", device, "-g", "0", "-n", "10", "-p", &port.to_string()]);
        // SAFETY: the function only makes system calls.
        unsafe { command.pre_exec(|| limit_memlock(64 << 10)) };
        command
    };
    let mut server = pingpong("qedr0").stdout(Stdio::null()).spawn().unwrap();
    // The client fails at once until the server listens.
    wait_until(|| {
        let client = pingpong("qedr1").arg("127.0.0.1").output().unwrap();
        let is_early = String::from_utf8_lossy(&client.stderr).contains("Couldn't connect");
        assert!(client.status.success() || is_early, "{client:?}");
        !is_early || server.try_wait().unwrap().is_some()
    });
    assert!(server.wait().unwrap().success());
}

fn cqs_leave_nearly_all_of_memlock_to_regions() {
    const LIMIT: usize = 4 << 20;
    limit_memlock(LIMIT as u64).unwrap();
    let context = Context::open("qedr0").unwrap();
    let pd = context.alloc_pd().unwrap();
    let room_beside = |cqs: usize| {
        let _cqs = Vec::from_iter((0..cqs).map(|_| context.create_cq(1023).unwrap()));
        use_up_memlock(&pd).iter().map(|(bytes, _)| bytes).sum::<usize>()
    };
    let [first, many, again] = [1, 64, 1].map(room_beside);
    let on_stock = LIMIT - 64 * 1024 * 32;
    assert!((on_stock - LIMIT / 32..=on_stock).contains(&many), "{many}");
    assert_eq!(first, again, "destroyed CQs give their share back");
}

fn a_seccomp_filter_may_refuse_madvise() {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_madvise as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter comes with its length, and `madvise` of no bytes changes nothing.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter), 0);
        assert_eq!(libc::madvise(std::ptr::null_mut(), 0, libc::MADV_NORMAL), -1);
    }
    let nics = Nic::both();
    assert_all_work(&nics, &[&nics[0].qp(IBV_QPT_RC), &nics[0].qp(IBV_QPT_XRC_RECV)]);
}

fn a_daemon_uses_and_frees_what_it_made_before_it_detached() {
    let (mut report, mut reporter) = io::pipe().unwrap();
    in_child(|| {
        let (context, verbs) = (Context::open("qedr0").unwrap(), library().unwrap());
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(16).unwrap());
        let (region, srq) = (pd.register(4096).unwrap(), pd.create_srq(4, 1).unwrap());
        let qp = pd.create_qp(&QpConfig::rc(&cq)).unwrap();
        // SAFETY: only this thread is at work.
        assert_eq!(unsafe { libc::daemon(0, 1) }, 0);

        assert_eq!(cq.poll(1).unwrap(), []);
        qp.to_init(&Link::default()).unwrap();
        send_to_itself(&pd);
        // SAFETY: the objects are alive, and the process ends without using them again.
        unsafe {
            let answers = [
                (verbs.ibv_destroy_qp)(qp.raw()),
                (verbs.ibv_destroy_srq)(srq.raw()),
                (verbs.ibv_dereg_mr)(region.raw()),
                (verbs.ibv_destroy_cq)(cq.raw()),
                (verbs.ibv_dealloc_pd)(pd.raw()),
                (verbs.ibv_close_device)(context.raw()),
            ];
            write!(reporter, "{answers:?}").unwrap();
            libc::_exit(0);
        }
    });
    drop(reporter);
    let mut answers = String::new();
    report.read_to_string(&mut answers).unwrap();
    assert_eq!(answers, "[0, 0, 0, 0, 0, 0]");
}

/// With a new CQ, region and QP.
fn send_to_itself(pd: &Pd) {
    let (cq, memory) = (pd.context().create_cq(16).unwrap(), pd.register(4096).unwrap());
    let (qp, link) = (pd.create_qp(&QpConfig::rc(&cq)).unwrap(), Link::default());
    qp.connect(&qp.endpoint(&link).unwrap(), &link).unwrap();
    memory.write(0, b"awake");
    qp.post_send(&[SendWr::new(0, Op::Write(memory.remote(8)), [memory.sge(0, 5)])]).unwrap();
    assert_eq!(cq.wait(1, PATIENCE).unwrap()[0].status, IBV_WC_SUCCESS);
    assert_eq!(memory.read(8, 5), b"awake");
}

fn a_query_gives_the_peer_that_was_set() {
    let [near, far] = &Nic::both();
    let access = IBV_ACCESS_REMOTE_WRITE;
    // These are link-local and IPv4, each as RoCE v1 and v2.
    for (kind, gid_index) in KINDS.into_iter().flat_map(|kind| (0..4).map(move |at| (kind, at))) {
        wait_until(|| [near, far].iter().all(|nic| nic.pd.context().gid_type(gid_index).is_ok()));
        let (qp, link) = (near.qp(kind), Link { gid_index, access, ..Link::default() });
        let peer = Endpoint { gid: far.pd.context().gid(gid_index).unwrap(), qp_num: 0xff_1234 };
        qp.connect(&peer, &link).unwrap();
        let answer = qp.query(EVERY_ATTRIBUTE).ok().map(|(now, _)| {
            // SAFETY: a GID is plain bytes.
            let gid = unsafe { now.ah_attr.grh.dgid.raw };
            let peer = Endpoint { gid, qp_num: now.dest_qp_num };
            (peer, now.ah_attr.grh.sgid_index, now.path_mtu, now.qp_access_flags)
        });
        assert_right(near, answer, Some((peer, gid_index, link.mtu, access)));
    }
}

fn assert_event(nic: &Nic, kind: ibv_event_type) {
    assert_eq!(nic.pd.context().async_event(PATIENCE).unwrap().map(|it| it.kind), Some(kind));
}

fn a_drained_qp_is_not_draining() {
    let [near, far] = &Nic::both();
    let (qp, peer) = (near.qp(IBV_QPT_RC), far.qp(IBV_QPT_RC));
    connect_pair(&qp, &peer, &Link::default()).unwrap();
    let state =
        || qp.query(EVERY_ATTRIBUTE).map(|(now, _)| (now.qp_state, now.sq_draining)).unwrap();
    qp.move_to(IBV_QPS_SQD).unwrap();
    assert_right(near, state(), (IBV_QPS_SQD, 0));
    qp.move_to(IBV_QPS_RTS).unwrap();

    // The send cannot finish until the peer has a receive, and no CQE will tell us that it has.
    qp.post_send(&[SendWr::new(0, Op::Send, []).unsignalled()]).unwrap();
    let drain = ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
    qp.modify(drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY).unwrap();
    assert_eq!(state(), (IBV_QPS_SQD, 1));
    peer.post_recv(&[RecvWr::new(0, [])]).unwrap();
    assert_event(near, IBV_EVENT_SQ_DRAINED);
    assert_right(near, state(), (IBV_QPS_SQD, 0));
}

fn an_srqs_limit_is_0_after_its_event() {
    let [near, far] = &Nic::both();
    let srq = near.pd.create_srq(8, 1).unwrap();
    let qp = near.pd.create_qp(&QpConfig { srq: Some(srq.clone()), ..QpConfig::rc(&near.cq) });
    let (qp, peer) = (qp.unwrap(), far.qp(IBV_QPT_RC));
    connect_pair(&qp, &peer, &Link::default()).unwrap();
    let set =
        |srq_limit| srq.modify(ibv_srq_attr { srq_limit, ..Default::default() }, IBV_SRQ_LIMIT);
    srq.post(&[RecvWr::new(0, [])]).unwrap();
    for _ in 0..2 {
        srq.post(&[RecvWr::new(0, [])]).unwrap();
        set(2).unwrap();
        set(8).unwrap_err();
        assert_eq!(srq.query().unwrap().srq_limit, 2);
        peer.post_send(&[SendWr::new(0, Op::Send, [])]).unwrap();
        assert_event(near, IBV_EVENT_SRQ_LIMIT_REACHED);
        assert_right(near, srq.query().unwrap().srq_limit, 0);
    }
}

/// The emulator has no cgroups. `numbers.rs` makes each of its commands fail in turn instead.
fn a_cgroup_that_forbids_a_spare_leaves_the_qp_unchanged() {
    let root = tempfile::tempdir().unwrap().keep();
    let mounted = Command::new("mount").args(["-t", "cgroup2", "none"]).arg(&root).status();
    assert!(mounted.unwrap().success());
    let set = |file: &str, text: &str| fs::write(root.join(file), text).unwrap();
    set("cgroup.subtree_control", "+rdma");
    fs::create_dir(root.join("job")).unwrap();
    set("job/cgroup.procs", &process::id().to_string());

    let nics = Nic::both();
    let (gone, qp) = (another_jobs_qps(&nics[0], 3), nics[0].qp(IBV_QPT_RC));
    drop(gone);
    use_and_reset(&nics, &qp);
    let current = fs::read_to_string(root.join("job/rdma.current")).unwrap();
    let of_qedr0 = current.lines().find(|line| line.starts_with("qedr0 ")).unwrap();
    let objects: u32 = of_qedr0.trim().rsplit('=').next().unwrap().parse().unwrap();
    let refusals = (objects..objects + 2000).take_while(|most| {
        set("job/rdma.max", &format!("qedr0 hca_object={most}"));
        let refusal = qp.to_init(&Link::default()).err();
        set("job/rdma.max", "qedr0 hca_object=max");
        refusal.is_some_and(|error| {
            assert_eq!(error.raw_os_error(), Some(libc::EAGAIN));
            assert_eq!(qp.state().unwrap(), IBV_QPS_RESET);
            true
        })
    });
    assert_eq!(refusals.count() > 0, is_ours(&nics[0]));
    assert_eq!(qp.state().unwrap(), IBV_QPS_INIT);
    let others = if is_ours(&nics[0]) { nics[0].qps(IBV_QPT_RC, 4) } else { vec![] };
    assert_all_work(&nics, &Vec::from_iter(others.iter().chain([&qp])));
}
