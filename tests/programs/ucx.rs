//! UCX's `rc_verbs` transport.

use qedr_tests::Emulated;

use crate::pair::{Pair, Server, assert_says, on_both_providers};

const ITERATIONS: u64 = 100;

on_both_providers!(with_four_sges, with_its_default_of_five_sges);

/// UCX's hook on `mmap` would go around the emulator's.
fn unhooked(emulated: &Emulated) -> Emulated {
    emulated.clone().env("UCX_MEM_MMAP_HOOK_MODE", "none")
}

fn perftest(test: &str) -> String {
    format!("ucx_perftest -p PORT -d qedr0:1 -x rc_verbs -w 10 -n {ITERATIONS} -t {test}")
}

fn with_four_sges(emulated: &Emulated) {
    let emulated = unhooked(emulated).env("UCX_RC_VERBS_TX_MIN_SGE", "4");
    for test in ["am_lat", "put_lat", "put_bw -D zcopy -s 5000", "get -D zcopy -s 5000"] {
        let pair = Pair::run(&emulated, &perftest(test), "SERVER");
        assert_says(&pair.client, "Final:");
        assert!(pair.sent().send_wqes >= ITERATIONS, "{}", pair.client);
    }
}

fn with_its_default_of_five_sges(emulated: &Emulated) {
    let (emulated, line) = (unhooked(emulated), perftest("am_lat"));
    let server = Server::start(&emulated, &line);
    let client = server.start_client(&emulated, &format!("{line} SERVER")).wait().ended_cleanly();
    assert_says(&client, "failed to create RC QP TX wr:256 sge:5");
}
