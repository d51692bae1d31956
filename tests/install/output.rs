//! The command with its output full, closed, or no longer read.

use std::io;

use crate::enable::give_scratch_system;
use crate::user::{User, run};

/// Arguments with which the command prints something, and succeeds.
const PRINTERS: [&str; 12] = [
    "--help",
    "--version",
    "run --help",
    "completions bash",
    "env --emulate",
    "doctor --emulate",
    "doctor --emulate --json",
    "stats --prometheus tmp",
    "stats tmp",
    "stats --json tmp",
    "enable",
    "disable",
];

fn user() -> User {
    let mut user = User::new();
    give_scratch_system(&mut user, &[("qedr.driver", "driver qedr\\n")]);
    user
}

#[test]
fn a_full_output_is_named_in_one_line() {
    let user = user();
    for arguments in PRINTERS.into_iter().chain(["doctor", "stats --watch --interval 0.01 tmp"]) {
        user.qedr_rs(&format!("{arguments} > /dev/full")).refused(1, "cannot write the output");
        user.qedr_rs(&format!("{arguments} > /dev/full 2>&1")).exited(1);
    }
}

#[test]
fn an_output_that_is_closed_or_not_read_is_no_failure() {
    let user = user();
    for arguments in PRINTERS {
        user.qedr_rs(&format!("{arguments} >&- 2>&-")).succeeded();
        let (_, unread) = io::pipe().unwrap();
        let mut command = user.command(user.bin.join("qedr-rs"));
        let ran = run(command.args(arguments.split(' ')).stdout(unread)).succeeded();
        assert_eq!(ran.stderr, "", "{arguments}");
    }
}

#[test]
fn a_self_test_ends_quietly_when_only_its_first_line_is_read() {
    let user = User::new();
    let ran = user.shell(r#"("$QEDR_RS" selftest --emulate 2>&1; echo $? >&2) | head -1"#);
    assert_eq!((ran.stdout.lines().count(), ran.stderr.as_str()), (1, "0\n"), "{ran:#?}");
    user.assert_no_temporary_file();
}

/// It also tells of its progress, on standard error.
#[test]
fn a_self_test_outlives_an_output_that_is_full_or_closed() {
    let user = User::new();
    for form in ["", "--json"] {
        let to = |output| user.qedr_rs(&format!("selftest --emulate --check ldpm {form} {output}"));
        let ran = to("> /dev/full").exited(1);
        assert!(ran.stderr.lines().last().unwrap().contains("cannot write the output"), "{ran:#?}");
        assert_ne!(to("2> /dev/full").succeeded().stdout, "");
        to(">&- 2>&-").succeeded();
    }
}

#[test]
fn a_run_ends_as_its_command_does_whatever_becomes_of_its_warnings() {
    let mut user = User::new();
    user.environment.push(("QEDR_RS_DOORBELL", "stock".into()));
    let to = |output| user.qedr_rs(&format!("run --emulate sh -c 'exit 7' {output}"));
    to("").refused(7, "QEDR_RS_DOORBELLS");
    to("> /dev/full 2>&1").exited(7);
    to(">&- 2>&-").exited(7);
}

#[test]
fn a_complaint_that_cannot_be_written_keeps_its_exit_code() {
    let user = User::new();
    let mistakes =
        [("", 2), ("--nonsense", 2), ("stats nowhere", 1), ("run --emulate nothing", 127)];
    for (arguments, code) in mistakes {
        user.qedr_rs(&format!("{arguments} 2> /dev/full")).exited(code);
    }
}

#[test]
fn a_capture_that_cannot_be_written_is_named() {
    let ran = User::new().qedr_rs("run --emulate --pcap /dev/full true");
    ran.refused(125, "cannot write /dev/full: No space left");
}
