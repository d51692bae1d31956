//! Debian's UCX: its `rc_verbs` transport, and its UCP layer where that cannot use the NIC.

use qedr_tests::Emulated;

use crate::pair::{Pair, Server, assert_says, on_both_providers};

const ITERATIONS: u64 = 100;

on_both_providers!(with_nothing_set, with_five_sges);

fn perftest(test: &str) -> String {
    format!("ucx_perftest -p PORT -d qedr0:1 -x rc_verbs -w 10 -n {ITERATIONS} -t {test}")
}

fn with_nothing_set(emulated: &Emulated) {
    for test in ["am_lat", "put_lat", "put_bw -D zcopy -s 5000", "get -D zcopy -s 5000"] {
        let pair = Pair::run(emulated, &perftest(test), "SERVER");
        assert_says(&pair.client, "Final:");
        assert!(pair.sent().send_wqes >= ITERATIONS, "{}", pair.client);
    }
}

/// UCX signals one send in many, so the provider must find out by itself that the queue is idle.
#[test]
fn active_messages_go_by_edpm() {
    let line = "ucx_perftest -p PORT -d qedr0:1 -x rc_verbs -t am_lat -s 24 -w 10 -n 1500";
    Pair::run(&Emulated::ours(), line, "SERVER").assert_edpm_share("am_lat", 3000, 90);
}

/// UCX's default, which is refused rather than cut down.
fn with_five_sges(emulated: &Emulated) {
    let emulated = emulated.clone().env("UCX_RC_VERBS_TX_MIN_SGE", "5");
    let line = perftest("am_lat");
    let server = Server::start(&emulated, &line);
    let client = server.start_client(&emulated, &format!("{line} SERVER")).wait().ended_cleanly();
    assert_says(&client, "failed to create RC QP TX wr:256 sge:5");
}

#[test]
fn ucp_still_runs_by_shared_memory_or_tcp() {
    let emulated = Emulated::ours().env("UCX_NET_DEVICES", "qedr0:1,lo");
    for start in ["", "env UCX_TLS=^ud,ud_verbs:aux,rc_verbs:aux,posix,sysv,cma"] {
        let line = format!("{start} ucx_perftest -p PORT -t tag_lat -w 10 -n {ITERATIONS}");
        assert_says(&Pair::run(&emulated, &line, "SERVER").client, "Final:");
    }
}
