//! The options of the NIC model reach the guest's NICs.

use std::process::Command;

use qedr_client::sys::IBV_ATOMIC_NONE;
use qedr_client::{Context, Link, Op, QpConfig, RecvWr, SendWr, connect_pair};
use qedr_emu_api::Fault;
use qedr_tests::compile::{compile, output_of};
use qedr_tests::{Body, Emulated, Provider};

use crate::guest::{self, Guest};

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn data_survives_injected_faults_and_is_captured() {
    let checker = compile("soft_roce.c", &["-libverbs"]);
    let chances =
        "--lose-packets 0.02 --reorder-packets 0.02 --drop-doorbells 0.05 --abort-dpm 0.3";
    let mut guest = Guest::new(Provider::Ours, &format!("--trace --dpm-off-after 40 {chances}"));
    let capture = guest.path("pcap");
    guest.command.arg("--pcap").arg(&capture);
    let script = r#""$0" qedr0 3 rxe0 1 && "$0" qedr0 3 qedr1 3"#;
    let outcome = guest.run(["sh", "-c", script, &checker.path]).passed();

    use Fault::*;
    let faults: Vec<_> = outcome.stats.counters.faults.keys().copied().collect();
    assert_eq!(
        faults,
        [DroppedDoorbell, DoorbellReplay, AbortedDpm, DpmOff, LostPacket, ReorderedPacket]
    );
    let traced = outcome.stderr.lines().filter(|line| line.contains(" edpm ")).count();
    assert_eq!(traced as u64, outcome.stats.counters.edpm, "{outcome}");

    let mut tshark = Command::new("tshark");
    tshark.args(["-Y", "infiniband.bth", "-T", "fields", "-e", "ip.src", "-r"]).arg(capture);
    let senders = output_of(&mut tshark);
    let from = |address| senders.lines().filter(|line| *line == address).count() as u64;
    assert_eq!(from("192.0.2.1") + from("192.0.2.2"), outcome.stats.counters.packets_sent);
    assert!(from("192.0.2.3") > 100);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn the_nics_can_be_iwarp_ones_that_fail() {
    if !guest::is_inside() {
        let device = "--iwarp --kernel no-atomics,no-dpm";
        let failures = "--fail-command 1 --fail-mmap 1 --die-after 1";
        let counters = Guest::new(Provider::Ours, &format!("{device} {failures}"))
            .repeat_test("")
            .stats
            .counters;
        let once =
            [Fault::DeadNic, Fault::FailedCommand, Fault::FailedMmap].map(|fault| (fault, 1));
        assert_eq!((counters.faults, counters.ldpm), (once.into(), 0));
        return;
    }
    for _ in ["a command", "an mmap"] {
        assert!(Context::open("qedr0").is_err());
    }
    let [(a, a_memory, a_cq), (b, b_memory, b_cq)] = ["qedr0", "qedr1"].map(|name| {
        let context = Context::open(name).unwrap();
        assert!(context.is_iwarp());
        assert_eq!(context.query_device().unwrap().atomic_cap, IBV_ATOMIC_NONE);
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(4).unwrap());
        (pd.create_qp(&QpConfig::rc(&cq)).unwrap(), pd.register(4096).unwrap(), cq)
    });
    connect_pair(&a, &b, &Link::default()).unwrap();
    a_memory.write(0, b"hello");
    let patience = std::time::Duration::from_secs(60);
    let succeeded = [1, 2].map(|id| {
        b.post_recv(&[RecvWr::new(id, [b_memory.sge(0, 64)])]).unwrap();
        a.post_send(&[SendWr::new(id, Op::Send, [a_memory.sge(0, 5)])]).unwrap();
        a_cq.wait(1, patience).unwrap()[0].status == qedr_client::sys::IBV_WC_SUCCESS
    });
    assert_eq!(succeeded, [true, false]);
    b_cq.wait(1, patience).unwrap();
    assert_eq!(b_memory.read(0, 5), b"hello");
}

#[test]
fn a_log_that_cannot_be_written_is_named() {
    let outcome = Emulated::ours().flags(["--record", "/dev/full"]).call(
        &Body::new(|()| Context::open("qedr0").unwrap().create_cq(1).unwrap().arm(false).unwrap()),
        (),
    );
    assert!(outcome.stderr.contains("--record /dev/full stops here: No space left"), "{outcome}");
}
