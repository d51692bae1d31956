//! libfabric's verbs provider.

use std::path::Path;

use qedr_tests::Emulated;

use crate::compile::compile;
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

fn pingpong(emulated: &Emulated, endpoint: &str) {
    // rxm copies the first two sizes, cuts up the third, and has the peer read the last.
    for size in [64, 4096, 65536, 1 << 20] {
        let line = format!("fi_pingpong -p verbs -c -e {endpoint} -I 5 -S {size}");
        let server = Server::start(&verbs_only(emulated), &format!("{line} -B PORT"));
        let pair = server.serve(&verbs_only(emulated), &format!("{line} -P PORT SERVER"));
        assert_says(&pair.client, " =5 ");
        assert!(pair.sent().send_wqes >= 5, "{}", pair.client);
    }
}

fn connected_pingpong(emulated: &Emulated) {
    pingpong(emulated, "msg");
}

fn rxm_pingpong(emulated: &Emulated) {
    pingpong(emulated, "rdm");
}

fn one_sided_operations(emulated: &Emulated) {
    let client = compile("fabric.c", &["-lfabric"]);
    let directory = Path::new(&client.path).parent().expect("it is in a directory");
    let emulated = verbs_only(emulated).env("FI_MR_CACHE_MAX_COUNT", "0");
    let pair = Pair::run(&searching(emulated, directory), "fabric", "SERVER");
    // The injected write is the only one of the requests that can be inline.
    assert_eq!([pair.sent().edpm, pair.sent().send_wqes], [1, 8], "{}", pair.client);
}
