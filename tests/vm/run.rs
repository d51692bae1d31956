//! What `run --vm` promises of the command, whatever that does with the NICs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use qedr_tests::{Provider, release_directory, workspace_root};

use crate::guest::{CACHE, Guest, with_kernel};
use crate::user::User;

const CANNOT_RUN: i32 = 125;

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn the_command_has_the_hosts_files_and_streams_and_changes_nothing() {
    let directory = tempfile::Builder::new().prefix("a b,c'").tempdir_in("/tmp").unwrap();
    let numbers: String = (0..100_000).map(|number| format!("{number}\n")).collect();
    fs::write(directory.path().join("numbers"), &numbers).unwrap();
    let mut guest = Guest::new(Provider::Ours, "");
    guest.command.current_dir(&directory).env("WORDS", "two  words");
    guest.command.stdin(File::open(directory.path().join("numbers")).unwrap());
    let script = r#"
        tee copy && cmp copy numbers && rm numbers || exit 1
        PATH=$PATH:/usr/sbin:/sbin
        echo "$WORDS|$1|$UCX_RC_VERBS_TX_MIN_SGE" > /dev/stderr
        ip -4 -brief address | awk '{ print $3 }' >&2
        ip route show default >&2
        ls /sys/class/infiniband >&2
        sleep 1000 &
        exit 42"#;
    let outcome = guest.run(["sh", "-c", script, "sh", "$it's \"one\""]);

    assert_eq!(outcome.status.code(), Some(42), "{}", outcome.stderr);
    assert!(outcome.stdout == numbers, "{} bytes came back", outcome.stdout.len());
    let addresses = "127.0.0.1/8\n192.0.2.1/24\n192.0.2.2/24\n192.0.2.3/24";
    let expected = format!("two  words|$it's \"one\"|4\n{addresses}\nqedr0\nqedr1\nrxe0\n");
    assert!(outcome.stderr.ends_with(&expected), "{}", outcome.stderr);
    assert_eq!(outcome.stats, Default::default(), "it opened no NIC");
    let left: Vec<_> =
        fs::read_dir(&directory).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(left, ["numbers"]);
}

/// Also that output comes while the command runs, and that the first use builds the module.
#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn an_ordinary_user_can_run_it_and_ctrl_c_leaves_nothing() {
    let user = with_kernel(User::new());
    let example =
        "rping -s -a 192.0.2.3 -C 9 -V & sleep 3; rping -c -I 192.0.2.1 -a 192.0.2.3 -C 9 -V";
    let mut command = user.command(user.bin.join("qedr-rs"));
    command.args(["run", "--vm", "--", "sh", "-c", &format!("{example}; echo $?; sleep 600")]);
    command.env("PATH", "/usr/bin:/bin").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut run = command.process_group(0).spawn().unwrap();
    let mut first_line = String::new();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut first_line).unwrap();
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.id())).unwrap();
    let _ = Command::new("sh").args(["-c", &format!("kill -INT -{}", run.id())]).status();
    let output = run.wait_with_output().unwrap();

    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(first_line, "0\n", "{stderr}");
    assert!(stderr.starts_with("qedr-rs: building the guest's module"), "{stderr}");
    assert_eq!(output.status.signal(), Some(libc::SIGINT), "{stderr}");
    assert!(!children.is_empty());
    assert!(children.split_whitespace().all(|pid| !Path::new("/proc").join(pid).exists()));
    user.assert_no_temporary_file();
    assert_eq!(fs::read_dir(user.path(CACHE).join("qedr-rs/modules")).unwrap().count(), 1);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_kernel_warning_or_crash_fails_the_run_and_is_shown() {
    for (script, report) in [
        ("echo '<4>WARNING: CPU: 0 PID: 1 at a_test' > /dev/kmsg", "at a_test"),
        ("echo c > /proc/sysrq-trigger", "sysrq_handle_crash"),
    ] {
        let outcome = Guest::new(Provider::Ours, "").run(["sh", "-c", script]);
        assert_eq!(outcome.status.code(), Some(CANNOT_RUN), "{outcome}");
        assert!(outcome.stderr.contains("the guest's kernel reported a fault"), "{outcome}");
        assert!(outcome.stderr.contains(report), "{outcome}");
    }
}

#[test]
fn what_is_missing_or_cannot_apply_gets_one_line() {
    for (options, code, words) in [
        ("--vm", CANNOT_RUN, "install the package qemu-system-x86"),
        ("--vm --inert", CANNOT_RUN, "--inert needs --emulate"),
        ("--vm --kernel no-dpm,write-only", CANNOT_RUN, "--kernel write-only needs --emulate"),
        ("--vm --nics 3", 2, "--nics"),
        ("--vm --emulate", 2, "cannot be used with"),
        ("--trace", 2, "--vm"),
    ] {
        let mut command = Command::new(release_directory().join("qedr-rs"));
        command.arg("run").args(options.split(' ')).arg("true").env("PATH", "/nowhere");
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), stderr.lines().count()), (Some(code), 1), "{stderr}");
        assert!(stderr.contains(words), "{stderr}");
    }
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_current_ucx_uses_the_nic_with_nothing_set() {
    let script = r#"
        test="$0 -t tag_lat -s 8 -w 2 -n 50"
        $test &
        until grep -qs ':3419 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 1; done
        $test 127.0.0.1
        wait $!"#;
    let perftest = workspace_root().join("target/mpi/mpich/bin/ucx_perftest");
    let command = ["sh", "-ec", script, perftest.to_str().unwrap()];
    let outcome = Guest::new(Provider::Ours, "").run(command).passed();
    assert!(outcome.stats.counters.send_wqes >= 100, "{outcome}");
}
