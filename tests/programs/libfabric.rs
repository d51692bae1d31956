//! libfabric's verbs provider.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use qedr_tests::compile::compile;
use qedr_tests::{Emulated, Running};

use crate::pair::{Pair, Server, assert_says, on_both_providers, searching};

on_both_providers!(fi_info, connected_pingpong, rxm_pingpong, one_sided_operations);

/// Keeps libfabric's other providers away from the host's real interfaces.
fn verbs_only(emulated: &Emulated) -> Emulated {
    emulated.clone().env("FI_PROVIDER", "verbs,ofi_rxm")
}

fn fi_info(emulated: &Emulated) {
    let outcome = verbs_only(emulated).run(["fi_info", "-p", "verbs", "-t", "FI_EP_MSG"]).passed();
    assert_says(&outcome, "domain: qedr0\n");
    assert_says(&outcome, "FI_PROTO_RDMA_CM_IB_RC");
}

/// rxm copies the first two sizes, cuts up the third, and has the peer read the last.
const SIZES: [u32; 4] = [64, 4096, 65536, 1 << 20];

fn connected_pingpong(emulated: &Emulated) {
    for size in SIZES {
        let pair = connected(emulated, &format!("-c -I 5 -S {size}"));
        assert_says(&pair.client, " =5 ");
        assert!(pair.sent().send_wqes >= 5, "{}", pair.client);
    }
}

fn connected(emulated: &Emulated, options: &str) -> Pair {
    let line = format!("fi_pingpong -p verbs -e msg {options}");
    let server = Server::start(&verbs_only(emulated), &format!("{line} -B PORT"));
    server.serve(&verbs_only(emulated), &format!("{line} -P PORT SERVER"))
}

/// After the results the ends exchange a farewell. When rxm sees its peer leave, it destroys the QP
/// with whatever it has not polled, so the slower end may then fail or wait for ever.
fn rxm_pingpong(emulated: &Emulated) {
    for size in SIZES {
        let line = format!("stdbuf -oL fi_pingpong -p verbs -e rdm -c -I 5 -S {size}");
        let server = Server::start(&verbs_only(emulated), &format!("{line} -B PORT"));
        let client = server.start_client(&verbs_only(emulated), &format!("{line} -P PORT SERVER"));
        let mut ends = [server.run, client];
        wait_for_first_success(&mut ends);
        let ends = ends.map(|mut end| {
            end.signal(libc::SIGTERM);
            end.wait().ended_cleanly()
        });
        assert!(ends.iter().any(|end| end.status.success()), "{}{}", ends[0], ends[1]);
        for end in ends {
            assert_says(&end, " =5 ");
            assert!(end.stats.counters.send_wqes >= 5, "{end}");
        }
    }
}

/// Or until all have failed, which their time limits bound.
fn wait_for_first_success(runs: &mut [Running]) {
    while !runs.iter_mut().any(Running::has_succeeded) && !runs.iter_mut().all(Running::has_ended) {
        sleep(Duration::from_millis(5));
    }
}

/// It injects these messages, which asks for no completion.
#[test]
fn injected_messages_go_by_edpm() {
    connected(&Emulated::ours(), "-S 24 -I 300").assert_edpm_share("fi_pingpong", 600, 90);
}

fn one_sided_operations(emulated: &Emulated) {
    let client = compile("fabric.c", &["-lfabric"]);
    let directory = Path::new(&client.path).parent().expect("it is in a directory");
    let emulated = verbs_only(emulated).env("FI_MR_CACHE_MAX_COUNT", "0");
    let pair = Pair::run(&searching(emulated, directory), "fabric", "SERVER");
    // The injected write is the only one of the requests that can be inline.
    assert_eq!([pair.sent().edpm, pair.sent().send_wqes], [1, 8], "{}", pair.client);
}
