use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use crate::user::{Ran, User};

/// The report's entries for an opcode: plain doorbell, LDPM and EDPM.
fn row<'a>(ran: &'a Ran, opcode: &str) -> Vec<&'a str> {
    let line = ran.stdout.lines().find_map(|line| line.strip_prefix(&format!("{opcode} ")));
    line.expect(opcode).split("  ").map(str::trim).filter(|entry| !entry.is_empty()).collect()
}

/// Starts the listening host, and returns where it listens.
fn listen(user: &User) -> (Child, String) {
    let mut command = user.command("timeout");
    command.arg("120").arg(user.bin.join("qedr-rs"));
    command.args(["selftest", "--emulate", "--listen", "127.0.0.1:0"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.split_whitespace().last().unwrap().into())
}

#[test]
fn two_ports_pass_on_every_path() {
    let user = User::new();
    let ran = user.qedr_rs("selftest --emulate").succeeded();
    for opcode in ["SEND", "SEND_WITH_IMM", "SEND_WITH_INV", "RDMA_WRITE", "RDMA_WRITE_WITH_IMM"] {
        assert_eq!(row(&ran, opcode), ["30 ok", "10 ok", "20 ok"], "{opcode}");
    }
    assert_eq!(row(&ran, "RDMA_READ"), ["10 ok", "10 ok", "-"]);
    assert_eq!(row(&ran, "ATOMIC_CMP_AND_SWP"), ["8 ok", "8 ok", "-"]);
    assert_eq!(row(&ran, "ATOMIC_FETCH_AND_ADD"), ["8 ok", "8 ok", "-"]);
    let times = row(&ran, "64 bytes, inline");
    assert!(times.len() == 2 && !times.contains(&"-"), "{ran:#?}");
    assert!(ran.stderr.contains("every opcode by EDPM"), "{ran:#?}");
    ran.printed("two ports, emulated").printed("times are the emulator's").printed("libqedr-rdmav");
    user.assert_no_temporary_file();
}

#[test]
fn it_says_what_it_could_not_try() {
    let ran = User::new().qedr_rs("selftest --emulate --device qedr1 --kernel no-atomics");
    assert_eq!(row(&ran, "SEND"), ["30 ok", "10 ok", "not tried"]);
    assert_eq!(row(&ran, "ATOMIC_CMP_AND_SWP"), ["not tried", "not tried", "-"]);
    ran.succeeded().printed("Could not try EDPM: it does not work in loopback");
}

#[test]
fn two_hosts_pass() {
    let user = User::new();
    let (listener, address) = listen(&user);
    let first = user.qedr_rs(&format!("selftest --emulate --connect {address}"));
    for ran in [first, listener.wait_with_output().unwrap().into()] {
        assert_eq!(row(&ran, "RDMA_WRITE"), ["30 ok", "10 ok", "20 ok"]);
        ran.succeeded().printed("two hosts");
    }
}

#[test]
fn a_stray_client_is_named() {
    let user = User::new();
    let (listener, address) = listen(&user);
    let mut stray = TcpStream::connect(address).unwrap();
    stray.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    Ran::from(listener.wait_with_output().unwrap()).refused(1, "the other end is not this qedr-rs");
}

#[test]
fn failures_fail_it() {
    let user = User::new();
    let ran = user.qedr_rs("selftest --emulate --lose-packets 1").exited(1);
    assert!(ran.stderr.contains("cannot exchange a plain SEND"), "{ran:#?}");

    let ran = user.qedr_rs("selftest --emulate --fail-mmap 20").exited(1);
    ran.printed("FAILED: ").printed("cannot create a").printed("Result: FAILED");

    user.qedr_rs("selftest --emulate --device mlx5_0").refused(1, "devices: qedr0, qedr1");
    user.qedr_rs("selftest --emulate --gid-index 9").refused(1, "no GID at index 9");
}
