//! The programs of `rdmacm-utils`, and librdmacm itself.

use qedr_tests::compile::compile;
use qedr_tests::{Emulated, unique_address};

use crate::pair::{Pair, Server, assert_says, on_both_providers};

on_both_providers!(rping, ucmatose, rdma_client, rsockets, library);

fn rping(emulated: &Emulated) {
    for options in ["-S 64", "-S 60000", "-q"] {
        let line = format!("rping -V -C 20 {options}");
        let server = Server::start(emulated, &format!("{line} -s"));
        let pair = server.serve(emulated, &format!("{line} -c -v -a SERVER"));
        assert_says(&pair.client, "ping data: rdma-ping-19: ");
        // Each ping is a read, a write and two sends.
        assert_eq!(pair.server.stats.counters.send_wqes, 80, "{}", pair.server);
    }
}

fn ucmatose(emulated: &Emulated) {
    for (options, messages) in [("", 10), ("-c 8 -C 20 -S 3000 -m -t 32 -a 18", 160)] {
        for end in Pair::run(emulated, &format!("ucmatose {options}"), "-s SERVER").ends() {
            assert_says(end, "return status 0");
            assert_eq!(end.stats.counters.send_wqes, messages, "{end}");
        }
    }
}

fn rdma_client(emulated: &Emulated) {
    let pair = Server::start(emulated, "rdma_server").serve(emulated, "rdma_client -s SERVER");
    for end in pair.ends() {
        assert_says(end, ": end 0");
        assert_eq!(end.stats.counters.edpm, 1, "{end}");
    }
}

fn rsockets(emulated: &Emulated) {
    for line in [
        "rstream -T verify -S 50 -C 1 -I 100",
        "rstream -T verify -T blocking -S 100000 -C 4 -I 3",
        "rstream -T verify -T nonblock -S 3000 -C 20 -I 3",
        "riostream -T verify -S 3000 -C 20 -I 3",
    ] {
        for end in Pair::run(emulated, line, "-s SERVER").ends() {
            assert_says(end, "custom");
            assert!(!end.stdout.contains("verification failed"), "{end}");
        }
    }
}

fn library(emulated: &Emulated) {
    let client = compile("cm.c", &["-lrdmacm", "-libverbs"]);
    for scenario in ["connection", "refusal", "channels", "mistakes"] {
        let vacant = unique_address().to_string();
        let _ = emulated.clone().nics(2).run([&client.path, scenario, &vacant]).passed();
    }
}

#[test]
fn a_rejected_connection_can_be_drained() {
    let (client, vacant) = (compile("cm.c", &["-lrdmacm", "-libverbs"]), unique_address());
    let _ = Emulated::ours().nics(2).run([&client.path, "drain", &vacant.to_string()]).passed();
}

#[test]
fn a_client_that_misses_another_runs_server_is_told_of_addr() {
    let server = Server::start(&Emulated::ours(), "rping -s -C 1");
    for address in ["127.0.0.1", "::1", &unique_address().to_string()] {
        let client = Emulated::ours().run(["rping", "-c", "-C", "1", "-a", address]);
        let hints = client.stderr.lines().filter(|line| line.contains("--addr")).count();
        assert!(!client.status.success() && hints == 1, "{client}");
    }
    let pair = server.serve(&Emulated::ours(), "rping -c -C 1 -a SERVER");
    assert!(!pair.client.stderr.contains("--addr"), "{}", pair.client);
}
