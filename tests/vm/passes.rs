//! `enable` and its passes, as root on the real driver. The guest's changes end with it.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use qedr_client::{Link, Op, QpConfig, SendWr, connect_pair};
use qedr_tests::compile::output_of;
use qedr_tests::{Provider, release_directory};

use crate::guest::{self, Guest};
use crate::nic::{Nic, PATIENCE};
use crate::soft_roce::has_cm_listener;
use crate::user::{Ran, run, wait_until};

const PASS: &str = "/etc/qedr-rs/passes/1077-8070-reveeee-fw8.59.1.0";
const NOBODY: u32 = 65534;
/// Tells a test that it was started again only to send.
const SENDS: &str = "QEDR_TESTS_SENDS";

/// A program with no variable set, as a service would start it.
fn bare(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// With a umask that would hide what it writes from other users.
fn qedr_rs(arguments: &str) -> Ran {
    let script = format!("umask 077; exec \"$0\" {arguments}");
    let mut shell = bare("sh");
    run(shell.env("QEDR_RS_VM", "1").args(["-c", &script, &guest::argument()])).succeeded()
}

fn start(flags: &str) {
    let command = release_directory().join("qedr-rs");
    let _ = Guest::new(Provider::Ours, flags).repeat_test(command.to_str().unwrap());
}

fn send_with_one_signal() {
    let [near, far] = &Nic::both();
    let cq = near.pd.context().create_cq(16).unwrap();
    let sender = near.pd.create_qp(&QpConfig { send_depth: 16, ..QpConfig::rc(&cq) }).unwrap();
    let receiver = far.pd.create_qp(&QpConfig::rc(&far.cq)).unwrap();
    connect_pair(&sender, &receiver, &Link::default()).unwrap();
    let [source, target] = [near, far].map(|nic| nic.pd.register(8).unwrap());
    let write = || SendWr::new(0, Op::Write(target.remote(0)), [source.sge(0, 8)]);
    (0..8).for_each(|_| sender.post_send(&[write().unsignalled()]).unwrap());
    sender.post_send(&[write()]).unwrap();
    assert_eq!(cq.wait(1, PATIENCE).unwrap().len(), 1);
}

/// By our provider, in a new process. Only ours writes these counts.
fn signals_added(drivers: Option<&OsStr>) -> u64 {
    let (counts, test) = (tempfile::NamedTempFile::new().unwrap(), thread::current());
    let mut sender = bare(env::current_exe().unwrap());
    sender.args(["--exact", test.name().unwrap(), "--ignored"]).env(SENDS, "1");
    sender.envs(drivers.map(|list| ("RDMAV_DRIVERS", list)));
    output_of(sender.env("QEDR_RS_STATS", counts.path()));
    let counts: serde_json::Value = serde_json::from_slice(&fs::read(counts).unwrap()).unwrap();
    counts["signals_added"].as_u64().unwrap()
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn signals_are_added_only_with_a_pass_for_this_firmware() {
    if env::var_os(SENDS).is_some() {
        return send_with_one_signal();
    } else if !guest::is_inside() {
        return start("");
    }
    // The guest starts with the host's files.
    qedr_rs("disable");
    assert_eq!(signals_added(env::var_os("RDMAV_DRIVERS").as_deref()), 0);

    qedr_rs("enable").printed("between qedr0 and qedr1").printed("shortcuts are on");
    assert!(signals_added(None) > 0);
    let mut as_a_user = bare("ibv_devinfo");
    as_a_user.args(["-d", "qedr0"]).env("VERBS_LOG_LEVEL", "3").uid(NOBODY).gid(NOBODY);
    let ran = run(as_a_user.current_dir("/")).succeeded();
    assert!(ran.stderr.contains("shortcuts on"), "{ran:#?}");

    fs::rename(PASS, PASS.replace("8.59.1.0", "8.42.2.0")).unwrap();
    assert_eq!(signals_added(None), 0);
    qedr_rs("disable").printed("Removed the passes");
    assert!(!Path::new("/etc/qedr-rs").exists());
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn rping_works_after_enable_on_a_nic_whose_shortcuts_fail() {
    if !guest::is_inside() {
        return start("--quirk exact-cq-arming");
    }
    qedr_rs("enable --timeout 8").printed("FAILED: polled-armed-cq").printed("shortcuts are off");
    let rping = |options: &str| {
        let mut rping = bare("timeout");
        rping.args(["300", "rping", "-V", "-C", "100"]).args(options.split(' '));
        rping.env("VERBS_LOG_LEVEL", "3").stdout(Stdio::piped()).stderr(Stdio::piped());
        rping.spawn().unwrap()
    };
    let server = rping("-s -a 192.0.2.2");
    wait_until("rping listens", has_cm_listener);
    for end in [rping("-c -a 192.0.2.2 -I 192.0.2.1"), server] {
        let ran = Ran::from(end.wait_with_output().unwrap()).succeeded();
        assert!(ran.stderr.contains("shortcuts off"), "our provider did not serve it: {ran:#?}");
    }
}
