//! The programs of `ibverbs-utils`.

use qedr_tests::{Emulated, Provider, unless_stock_crashes};

use crate::pair::{Pair, Server, assert_says, on_both_providers};

const EXCHANGES: u64 = 1000;
const SIZES: [u64; 6] = [1, 64, 256, 257, 4096, 65536];

on_both_providers!(devinfo, polling, events, srq, xrc);

/// Checks the data, and that nine sends in ten took the fastest path open to their size.
#[track_caller]
pub fn rc_pingpong(emulated: &Emulated, size: u64, options: &str) -> Pair {
    let count = if size > 4096 { EXCHANGES / 20 } else { EXCHANGES };
    let line = format!("ibv_rc_pingpong -g 0 -p PORT -c -s {size} -n {count} {options}");
    let pair = Pair::run(emulated, &line, "SERVER");
    for end in pair.ends() {
        assert_says(end, &format!("{} bytes in", 2 * size * count));
        assert!(!end.stdout.contains("invalid data"), "{end}");
        let sent = &end.stats.counters;
        let fastest = match size {
            // With -N it calls ibv_wr_set_sge, which is never inline.
            ..=256 if !options.contains("-N") => sent.edpm,
            ..=8192 => sent.ldpm,
            _ => sent.sq_doorbells,
        };
        assert_eq!(sent.send_wqes, count, "{end}");
        assert!(fastest * 10 >= count * 9, "{end}");
    }
    pair
}

fn polling(emulated: &Emulated) {
    for size in SIZES {
        rc_pingpong(emulated, size, "");
    }
}

fn events(emulated: &Emulated) {
    for size in SIZES {
        rc_pingpong(emulated, size, "-e");
    }
}

#[test]
fn the_providers_talk_to_each_other() {
    for [server, client] in [Provider::BOTH, [Provider::Stock, Provider::Ours]] {
        let line = "ibv_rc_pingpong -g 0 -p PORT -c -s 200 -n 100";
        unless_stock_crashes(|| {
            let server = Server::start(&Emulated::new(server), line);
            let pair = server.serve(&Emulated::new(client), &format!("{line} SERVER"));
            assert_says(&pair.client, "100 iters in");
        });
    }
}

#[test]
fn only_ours_has_the_new_posting_interface() {
    rc_pingpong(&Emulated::ours(), 64, "-N");
    rc_pingpong(&Emulated::ours(), 4096, "-N -e");

    unless_stock_crashes(|| {
        let stock = Emulated::stock().run(["ibv_rc_pingpong", "-g", "0", "-N"]).ended_cleanly();
        assert!(!stock.status.success(), "{stock}");
    });
}

fn devinfo(emulated: &Emulated) {
    let outcome = emulated.run(["ibv_devinfo", "-v"]).passed();
    let text = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in ["hca_id: qedr0", "fw_ver: 8.59.1.0", "max_sge: 4", "PORT_ACTIVE", ", RoCE v2"] {
        assert!(text.contains(fact), "no {fact:?}\n{outcome}");
    }
}

fn srq(emulated: &Emulated) {
    for options in ["-s 64", "-s 4096 -e"] {
        let line = format!("ibv_srq_pingpong -g 0 -p PORT -c {options}");
        for end in Pair::run(emulated, &line, "SERVER").ends() {
            assert_says(end, "1000 iters in");
            assert!(!end.stdout.contains("invalid data"), "{end}");
        }
    }
}

fn xrc(emulated: &Emulated) {
    for options in ["-s 64", "-s 4096 -e"] {
        let line = format!("ibv_xsrq_pingpong -g 0 -p PORT -n 100 {options}");
        for end in Pair::run(emulated, &line, "SERVER").ends() {
            assert_says(end, "success");
            assert_eq!(end.stats.counters.send_wqes, 100, "{end}");
        }
    }
}
