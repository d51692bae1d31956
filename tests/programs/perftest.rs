//! perftest's eight programs for reliable connections.

use qedr_tests::Emulated;

use crate::pair::{Pair, Server, on_both_providers};

const ITERATIONS: u64 = 200;
const VERBS: [&str; 4] = ["send", "write", "read", "atomic"];

on_both_providers!(latency, bandwidth, several_qps, post_lists, srq, events, xrc, rdma_cm);

/// With `-R` the client makes its second connection without waiting for the server to listen, and
/// crashes if it wins that race.
#[track_caller]
fn run_pair(emulated: &Emulated, line: &str) -> Pair {
    let mut retries = 0..5;
    loop {
        let server = Server::start(emulated, line);
        let client = server.start_client(emulated, &format!("{line} SERVER")).wait();
        if !client.stderr.contains("RDMA_CM_EVENT_REJECTED; error: 8") || retries.next().is_none() {
            return server.finish(client);
        }
    }
}

#[track_caller]
fn perftest(emulated: &Emulated, program: &str, options: &str) -> Pair {
    let size = if program.ends_with("_bw") && program != "atomic_bw" { "-s 5000" } else { "" };
    let port = if options.contains("-R") { "" } else { "-p PORT" };
    let line = format!("ib_{program} -F -n {ITERATIONS} {size} {port} {options}");
    let pair = run_pair(emulated, &line);
    let mut report = pair.client.stdout.lines().skip_while(|line| !line.contains("#iterations"));
    let iterations = report.nth(1).and_then(|row| row.split_whitespace().nth(1)?.parse().ok());
    assert!(iterations >= Some(ITERATIONS), "no result\n{}", pair.client);
    assert!(pair.sent().send_wqes >= ITERATIONS, "{}", pair.client);
    pair
}

fn latency(emulated: &Emulated) {
    for verb in VERBS {
        perftest(emulated, &format!("{verb}_lat"), "");
    }
    let inline = perftest(emulated, "write_lat", "-s 200 -I 200");
    assert!(inline.sent().edpm * 10 >= ITERATIONS * 9, "{}", inline.client);
}

fn bandwidth(emulated: &Emulated) {
    for verb in VERBS {
        perftest(emulated, &format!("{verb}_bw"), "");
    }
    perftest(emulated, "atomic_bw", "-A CMP_AND_SWAP");
    perftest(emulated, "send_bw", "--bidirectional");
}

fn several_qps(emulated: &Emulated) {
    for verb in VERBS {
        let pair = perftest(emulated, &format!("{verb}_bw"), "-q 4");
        assert_eq!(pair.sent().send_wqes, 4 * ITERATIONS, "{}", pair.client);
    }
}

fn post_lists(emulated: &Emulated) {
    for verb in VERBS {
        let receives = if verb == "send" { "--recv_post_list 8" } else { "" };
        let pair = perftest(emulated, &format!("{verb}_bw"), &format!("-l 8 {receives}"));
        assert!(pair.sent().sq_doorbells <= ITERATIONS / 8, "{}", pair.client);
    }
}

fn srq(emulated: &Emulated) {
    for (program, options) in [("send_lat", "--use-srq"), ("send_bw", "--use-srq -q 2")] {
        let pair = perftest(emulated, program, options);
        assert_eq!(pair.server.stats.counters.rq_doorbells, 0, "{}", pair.server);
    }
}

/// perftest offers no events with writes.
fn events(emulated: &Emulated) {
    for program in ["send_lat", "send_bw", "read_lat", "read_bw", "atomic_lat", "atomic_bw"] {
        perftest(emulated, program, "--events");
    }
}

fn xrc(emulated: &Emulated) {
    for program in ["send_bw", "write_bw"] {
        perftest(emulated, program, "-c XRC");
    }
}

fn rdma_cm(emulated: &Emulated) {
    for program in ["send_lat", "write_bw", "read_bw", "atomic_lat"] {
        perftest(emulated, program, "-R");
    }
}
