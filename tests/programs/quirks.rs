//! With default settings, programs that sleep on a CQ work on a NIC on which a shortcut is false.

use qedr_tests::{Emulated, QUIRKS};

use crate::pair::{Pair, Server, assert_says, on_both_providers};

on_both_providers!(rping, ping_pong_with_events);

fn rping(emulated: &Emulated) {
    for quirk in QUIRKS {
        let emulated = emulated.clone().flags(["--quirk", quirk]);
        let server = Server::start(&emulated, "rping -V -C 100 -s");
        let pair = server.serve(&emulated, "rping -V -C 100 -c -v -a SERVER");
        assert_says(&pair.client, "ping data: rdma-ping-99: ");
    }
}

fn ping_pong_with_events(emulated: &Emulated) {
    // It posts its receives before RTR, where one doorbell announces them all on stock too.
    for quirk in QUIRKS.into_iter().filter(|quirk| *quirk != "rq-doorbell-per-receive") {
        let emulated = emulated.clone().flags(["--quirk", quirk]);
        let line = "ibv_rc_pingpong -g 0 -p PORT -c -s 64 -e";
        for end in Pair::run(&emulated, line, "SERVER").ends() {
            assert_says(end, "1000 iters in");
        }
    }
}
