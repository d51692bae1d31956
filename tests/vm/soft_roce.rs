//! Each provider against Soft-RoCE, a peer that shares no code with this project.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use qedr_emu_api::RecordKind;
use qedr_hsi::DbRoceDpmData;
use qedr_tests::Provider;
use qedr_tests::compile::{compile, output_of};
use zerocopy::FromBytes;

use crate::guest::{self, Guest, Outcome, on_both_providers};

const EXCHANGES: usize = 20;

/// A device, with its RoCE v2 GID for its IPv4 address.
#[derive(Clone, Copy, PartialEq)]
struct End {
    device: &'static str,
    gid: u8,
    address: &'static str,
}

const QEDR: End = End { device: "qedr0", gid: 3, address: "192.0.2.1" };
const RXE: End = End { device: "rxe0", gid: 1, address: "192.0.2.3" };

/// Each with the words of its success. perftest would ask for Soft-RoCE's 128 reads in flight.
const OVER_TCP: [(&str, &str); 6] = [
    ("ibv_rc_pingpong -d DEVICE -g GID -n COUNT -c -e -s 10", "COUNT iters in"),
    ("ibv_rc_pingpong -d DEVICE -g GID -n COUNT -c -e -s 4096", "COUNT iters in"),
    ("ibv_srq_pingpong -d DEVICE -g GID -n COUNT -c -e -q 4", "COUNT iters in"),
    ("ib_write_bw -d DEVICE -x GID -n COUNT -F", " COUNT "),
    ("ib_read_bw -d DEVICE -x GID -n COUNT -F -o 16", " COUNT "),
    ("ib_atomic_bw -d DEVICE -x GID -n COUNT -F -o 16", " COUNT "),
];

on_both_providers!(programs_run_both_ways);

fn programs_run_both_ways(provider: Provider) {
    if guest::is_inside() {
        return run_programs(&guest::argument());
    }
    let checker = compile("soft_roce.c", &["-libverbs"]);
    let outcome = Guest::new(provider, "").repeat_test(&checker.path);

    let small_pingpongs = bursts_of(&outcome, "-s 10");
    assert_eq!(small_pingpongs.len(), 2, "{outcome}");
    for opcodes in small_pingpongs {
        assert!(opcodes.len() * 2 >= EXCHANGES, "{} bursts\n{outcome}", opcodes.len());
    }
    // Send, write, each of those with an immediate, and send with invalidate, in three sizes.
    let checks = bursts_of(&outcome, "rxe0");
    assert_eq!(checks.len(), 2, "{outcome}");
    for opcodes in checks {
        assert_eq!(opcodes.len(), 15, "{opcodes:x?}");
        assert_eq!(BTreeSet::from_iter(opcodes), [0x04, 0x05, 0x0a, 0x0b, 0x17].into());
    }
}

/// The opcodes that went by EDPM, for each process on qedr0 whose command line has `words`.
fn bursts_of(outcome: &Outcome, words: &str) -> Vec<Vec<u8>> {
    let started =
        outcome.stdout.lines().filter_map(|line| line.split_once("started ")?.1.split_once(": "));
    let chosen = started.filter(|(_, line)| line.contains(QEDR.device) && line.contains(words));
    let opcodes = |pid: &str| {
        let bursts = outcome.records.iter().filter(|record| record.kind == RecordKind::Edpm);
        let own = bursts.filter(|record| record.pid.to_string() == pid);
        own.map(|burst| DbRoceDpmData::read_from_prefix(&burst.bytes).unwrap().0.params.opcode().0)
            .collect()
    };
    chosen.map(|(pid, _)| opcodes(pid)).collect()
}

fn run_programs(checker: &str) {
    // IPv4 and link-local RoCE v2 with Soft-RoCE, and RoCE v1, which it lacks, between the NICs.
    for ends in ["qedr0 3 rxe0 1", "qedr0 1 rxe0 0", "qedr0 0 qedr1 0"] {
        finish(start(checker, ends));
    }
    for (server, client) in [(RXE, QEDR), (QEDR, RXE)] {
        for (line, success) in OVER_TCP {
            let (program, options) = line.split_once(' ').unwrap();
            let options = |end: End| {
                let options =
                    options.replace("DEVICE", end.device).replace("GID", &end.gid.to_string());
                options.replace("COUNT", &EXCHANGES.to_string())
            };
            let listener = listening(start(program, &options(server)), has_tcp_listener);
            let connector = start(program, &format!("{} {}", options(client), server.address));
            for output in [finish(connector), finish(listener)] {
                assert!(
                    output.contains(&success.replace("COUNT", &EXCHANGES.to_string())),
                    "{output}"
                );
                assert!(!output.contains("invalid data"), "{output}");
            }
        }
        let options = format!("-a {} -C {EXCHANGES} -V", server.address);
        let listener = listening(start("rping", &format!("-s {options}")), has_cm_listener);
        let pings = finish(start("rping", &format!("-c -v -I {} {options}", client.address)));
        assert_eq!(pings.matches("ping data").count(), EXCHANGES, "{pings}");
        finish(listener);
    }
}

fn start(program: &str, options: &str) -> Child {
    let child = Command::new(program).args(options.split(' ')).stdout(Stdio::piped()).spawn();
    child.inspect(|child| println!("started {}: {program} {options}", child.id())).expect(program)
}

fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{}\n{text}", output.status);
    text
}

fn listening(mut server: Child, is_listening: fn() -> bool) -> Child {
    while !is_listening() {
        assert_eq!(server.try_wait().unwrap(), None, "the server ended");
        thread::sleep(Duration::from_millis(100));
    }
    server
}

fn has_tcp_listener() -> bool {
    const LISTEN: &str = " 0A ";
    ["/proc/net/tcp", "/proc/net/tcp6"]
        .iter()
        .any(|table| fs::read_to_string(table).unwrap().contains(LISTEN))
}

pub fn has_cm_listener() -> bool {
    let rdma = qedr_module::program("rdma", "iproute2").unwrap();
    output_of(Command::new(rdma).args(["resource", "show", "cm_id"])).contains("LISTEN")
}
