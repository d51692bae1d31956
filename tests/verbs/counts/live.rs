//! `QEDR_RS_STATS_DIR`: what a process's file holds while it runs, and that it harms nobody.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, io, mem, thread};

use qedr_tests::Outcome;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const VARIABLE: &str = "QEDR_RS_STATS_DIR";

/// Runs `program` with the variable naming `my counts`, inside a new directory that it returns.
fn watched_in(emulated: Emulated, program: fn()) -> (Outcome, TempDir) {
    let body = Body::new(|()| program());
    let directory = TempDir::new().unwrap();
    fs::create_dir(directory.path().join("my counts")).unwrap();
    let emulated = emulated.env(VARIABLE, directory.path().join("my counts"));
    let emulated = emulated.env("COMMAND", qedr_tests::release_directory().join("qedr-rs"));
    (emulated.call(&body, ()).passed(), directory)
}

fn watched(emulated: Emulated, program: fn()) {
    let _ = watched_in(emulated, program);
}

fn directory() -> PathBuf {
    env::var_os(VARIABLE).unwrap().into()
}

/// What `qedr-rs stats` shows now.
fn processes() -> Vec<Value> {
    let mut stats = Command::new(env::var_os("COMMAND").unwrap());
    let output = stats.env_remove("LD_PRELOAD").args(["stats", "--json"]).arg(directory()).output();
    let json: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    json["processes"].as_array().unwrap().clone()
}

fn process_with(pid: u32) -> Value {
    processes().into_iter().find(|process| process["pid"] == pid).expect("it has a file")
}

fn this_process() -> Value {
    process_with(process::id())
}

fn own_file() -> PathBuf {
    directory().join(this_process()["file"].as_str().unwrap())
}

/// Each device's name, QPs, CQs and EDPM count.
fn devices() -> Value {
    let process = this_process();
    let devices = process["devices"].as_array().unwrap().iter();
    devices.map(|of| json!([of["name"], of["qps"], of["cqs"], of["edpm"]])).collect()
}

fn send_by_edpm(pair: &Pair) {
    pair.a.qp.post_send(&[pair.write(0).inline()]).unwrap();
}

fn many_qps(host: &Host, count: usize) -> Vec<Qp> {
    let cq = host.context.create_cq(16).unwrap();
    let config = QpConfig { send_depth: 1, recv_depth: 1, ..QpConfig::rc(&cq) };
    (0..count).map(|_| host.pd.create_qp(&config).unwrap()).collect()
}

fn limit_files_to(bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call only reads the struct.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
}

#[test]
fn the_file_follows_thousands_of_queues_and_keeps_the_counts_of_destroyed_ones() {
    watched(inert(), || {
        let hosts = Host::both();
        assert_eq!(devices(), json!([["qedr0", 0, 0, 0], ["qedr1", 0, 0, 0]]));
        let program = env::current_exe().unwrap();
        assert_eq!(this_process()["program"], program.file_name().unwrap().to_str().unwrap());

        let mut lengths = Vec::new();
        for round in 1..=2 {
            let qps = many_qps(&hosts[1], 2000);
            let pair = Pair::between(&hosts, Setup::default());
            send_by_edpm(&pair);
            assert_eq!(devices(), json!([["qedr0", 1, 2, round], ["qedr1", 2001, 3, 0]]));
            drop((qps, pair));
            assert_eq!(devices(), json!([["qedr0", 0, 0, round], ["qedr1", 0, 0, 0]]));
            let file = own_file().metadata().unwrap();
            assert!(file.blocks() * 512 >= file.len(), "a store to a hole may raise SIGBUS");
            assert_eq!(file.mode() & 0o022, 0, "whoever may shorten it can raise SIGBUS");
            lengths.push(file.len());
        }
        assert_eq!(lengths, [256 << 10; 2]);
    });
}

#[test]
fn errors_are_counted_by_status() {
    watched(ours(), || {
        let hosts = Host::both();
        for failure in Failure::ALL {
            let pair = failure.pair(&hosts);
            pair.a.qp.post_send(&[failure.request(&pair, 1), pair.write(2)]).unwrap();
            take(&pair.a.send_cq, 2);
            take(&pair.b.recv_cq, failure.statuses().1.iter().count());
        }
        let pair = Pair::between(&hosts, Setup::modern());
        Traffic::new(&pair, 28).run(10);
        pair.a.post_recv(&pair.a.receives(0..3)).unwrap();
        pair.a.qp.move_to(IBV_QPS_ERR).unwrap();
        take(&pair.a.recv_cq, 3);

        let mut errors = this_process()["errors"].as_object().unwrap().clone();
        errors.retain(|_, count| *count != 0);
        let expected = json!({
            "loc_len_err": 1, "loc_prot_err": 2, "rem_access_err": 2, "rem_inv_req_err": 2,
            "rem_op_err": 1, "retry_exc_err": 1, "rnr_retry_exc_err": 1, "wr_flush_err": 8 + 3,
        });
        assert_eq!(Value::from(errors), expected);
    });
}

#[test]
fn threads_lose_no_count() {
    watched(ours(), || {
        let hosts = Host::both();
        thread::scope(|scope| {
            for seed in 0..4 {
                let hosts = &hosts;
                scope.spawn(move || {
                    Traffic::new(&Pair::between(hosts, Setup::default()), seed).run(300);
                });
            }
        });
        let (ours, nic) = (this_process(), counters());
        assert_eq!(
            ["edpm", "ldpm", "sq_doorbells"].map(|name| ours[name].as_u64().unwrap()),
            [nic.edpm, nic.ldpm, nic.sq_doorbells]
        );
    });
}

/// Runs `child` in a forked process, and gives its id.
fn fork(child: impl FnOnce()) -> u32 {
    // SAFETY: the child never returns to the test.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            child();
            libc::_exit(0);
        }
        pid as u32
    }
}

#[test]
fn a_forked_child_has_its_own_file_and_does_not_keep_its_parent_live() {
    watched(inert(), || {
        let pair = Pair::new();
        send_by_edpm(&pair);
        let (mut hold, release) = io::pipe().unwrap();
        let (mut ready, tell_ready) = io::pipe().unwrap();
        let child = fork(|| {
            for _ in 0..2 {
                let pair = Pair::new();
                send_by_edpm(&pair);
                mem::forget(pair);
            }
            // As a daemon starts: the grandchild lives on, until the pipe closes.
            fork(|| {
                // SAFETY: the process ends before their owners would close them.
                let _ = [release.as_raw_fd(), tell_ready.as_raw_fd()]
                    .map(|it| unsafe { libc::close(it) });
                let _ = hold.read(&mut [0]);
            });
        });
        drop(tell_ready);
        assert_eq!(ready.read(&mut [0]).unwrap(), 0);
        // SAFETY: the status has room.
        assert_eq!(unsafe { libc::waitpid(child as i32, &mut 0, 0) }, child as i32);
        let state = |of: Value| json!([of["live"], of["edpm"], of["devices"][0]["qps"]]);
        assert_eq!(state(this_process()), json!([true, 1, 1]));
        assert_eq!(state(process_with(child)), json!([false, 2, 0]));
        assert_eq!(processes().len(), 2);
    });
}

#[test]
fn a_child_forked_while_another_thread_reads_the_variables_does_not_wait_for_it() {
    watched(inert(), || {
        let pipe = directory().with_file_name("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        // SAFETY: no other thread reads the environment yet.
        unsafe { env::set_var("QEDR_RS_STATS", &pipe) };
        // It stops where the provider first opens the pipe, until that has a reader.
        let first = thread::spawn(|| drop(Pair::new()));
        thread::sleep(Duration::from_millis(200));
        let child = fork(|| {
            // SAFETY: the child has one thread.
            unsafe { (env::remove_var("QEDR_RS_STATS"), libc::alarm(60)) };
            send_by_edpm(&Pair::new());
        });
        mem::forget(File::open(pipe).unwrap());
        let mut status = 0;
        // SAFETY: the status has room.
        assert_eq!(unsafe { libc::waitpid(child as i32, &mut status, 0) }, child as i32);
        assert_eq!((status, &process_with(child)["edpm"]), (0, &json!(1)));
        first.join().unwrap();
    });
}

#[test]
fn an_exporter_can_read_the_file_whatever_the_umask() {
    watched(inert(), || {
        // SAFETY: it takes any mask.
        unsafe { libc::umask(0o077) };
        let _opened = Host::open(0);
        assert_eq!(own_file().metadata().unwrap().mode() & 0o777, 0o644);
    });
}

#[test]
fn a_daemon_that_opened_the_device_before_it_detached_counts_in_a_file_of_its_own() {
    watched(inert(), || {
        let hosts = Host::both();
        let inherited = Pair::between(&hosts, Setup::default());
        let daemon = fork(|| {
            env::set_current_dir("/").unwrap();
            // SAFETY: the child has one thread.
            unsafe { env::remove_var(VARIABLE) };
            send_by_edpm(&inherited);
            send_by_edpm(&Pair::between(&hosts, Setup::default()));
        });
        let mut status = -1;
        // SAFETY: the status has room.
        unsafe { libc::waitpid(daemon as i32, &mut status, 0) };
        let edpm = [this_process(), process_with(daemon)].map(|it| it["edpm"].clone());
        assert_eq!((status, edpm), (0, [json!(0), json!(1)]));
    });
}

#[test]
fn a_setuid_program_ignores_the_variable() {
    let (outcome, directory) = watched_in(inert(), || {
        // A real setuid program would not load the emulator, so this sets the kernel's mark of one.
        // SAFETY: the auxiliary vector follows the environment, which nothing has moved.
        unsafe {
            unsafe extern "C" {
                static environ: *mut usize;
            }
            let end = (0..).find(|&at| *environ.add(at) == 0).unwrap();
            let vector = environ.add(end + 1).cast::<[libc::c_ulong; 2]>();
            let at = (0..).find(|&at| (*vector.add(at))[0] == libc::AT_SECURE).unwrap();
            (*vector.add(at))[1] = 1;
        }
        send_by_edpm(&Pair::new());
    });
    assert_eq!(fs::read_dir(directory.path().join("my counts")).unwrap().count(), 0, "{outcome}");
}

#[test]
fn a_bad_directory_is_named_once_and_stops_nothing() {
    let body = Body::new(|()| Traffic::new(&Pair::new(), 29).run(10));
    for path in ["/no/such directory", "/dev/null", "/proc"] {
        let outcome = ours().env(VARIABLE, path).call(&body, ()).passed();
        assert_eq!(
            outcome.stderr.matches(&format!("{VARIABLE} is {path:?}")).count(),
            1,
            "{outcome}"
        );
    }
}

#[test]
fn with_no_room_for_a_file_there_is_none() {
    let (outcome, directory) = watched_in(inert(), || {
        // In a child, since the emulator needs room for files of its own when it starts.
        let _opened = Host::both();
        let child = fork(|| {
            limit_files_to(1024);
            mem::forget(Host::open(0));
        });
        let mut status = -1;
        // SAFETY: the status has room.
        unsafe { libc::waitpid(child as i32, &mut status, 0) };
        assert_eq!(status, 0);
    });
    assert_eq!(outcome.stderr.matches("no room for counts").count(), 1, "{outcome}");
    assert_eq!(fs::read_dir(directory.path().join("my counts")).unwrap().count(), 1);
}

#[test]
fn a_file_that_cannot_grow_says_that_it_is_incomplete() {
    let (outcome, _) = watched_in(inert(), || {
        let hosts = Host::both();
        let early = Pair::between(&hosts, Setup::default());
        assert_eq!(this_process()["incomplete"], false);
        limit_files_to(64 << 10);
        let _qps = many_qps(&hosts[0], 1100);
        send_by_edpm(&Pair::between(&hosts, Setup::default()));
        send_by_edpm(&early);
        let shown = this_process();
        assert_eq!(json!([shown["incomplete"], shown["edpm"]]), json!([true, 1]));
    });
    assert_eq!(outcome.stderr.matches("leave out some queues").count(), 1, "{outcome}");
}

#[test]
fn nothing_that_takes_the_files_place_is_written_to() {
    watched(inert(), || {
        let host = Host::open(0);
        let (path, precious) = (own_file(), directory().with_file_name("precious"));
        fs::write(&precious, "precious").unwrap();
        let mut descriptors = (3..1024).map(|n| (n, fs::read_link(format!("/proc/self/fd/{n}"))));
        let is_ours = |target: &Path| target == path.canonicalize().unwrap();
        let (number, _) = descriptors.find(|(_, to)| to.as_deref().is_ok_and(is_ours)).unwrap();

        fs::remove_file(&path).unwrap();
        symlink(&precious, &path).unwrap();
        let _first = many_qps(&host, 100);
        let other = File::options().read(true).write(true).open(&precious).unwrap();
        // SAFETY: only the provider uses that descriptor, and this is what it has to survive.
        assert_eq!(unsafe { libc::dup2(other.as_raw_fd(), number) }, number);
        let _second = many_qps(&host, 100);
        assert_eq!(fs::read_to_string(precious).unwrap(), "precious");
    });
}
