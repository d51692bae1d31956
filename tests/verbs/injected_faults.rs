//! Requests complete once, in order and with the right data, whatever the NIC and the wire do.

use std::time::Duration;

use qedr_emu_api::Fault;

use crate::support::*;

/// Runs checked traffic under `flags`, and asserts that each of `faults` did strike.
fn survive(flags: &str, faults: &[Fault], requests: u64) {
    let body = Body::new(|()| {
        // 17 ms, so that a lost packet costs little.
        let link = Link { timeout: 12, min_rnr_timer: 1, ..Link::default() };
        let hosts = Host::both();
        let kinds = [
            (Transport::Rc, false),
            (Transport::Rc, true),
            (Transport::Srq, false),
            (Transport::Xrc, true),
        ];
        for (seed, (transport, modern)) in (0..).zip(kinds) {
            let pair = Pair::between(&hosts, Setup { transport, modern, link, ..Setup::default() });
            let mut traffic = Traffic::new(&pair, seed);
            while traffic.requests < requests / 4 {
                // Short rounds leave the queue idle, which DPM needs.
                let at_most = if traffic.rng.bool() { 1 } else { 32 };
                traffic.post_random(at_most);
                traffic.finish();
            }
            assert!(
                pair.a.send_cq.wait(1, A_MOMENT).is_err() && poll(&pair.b.recv_cq, 1).is_empty()
            );
        }
    });
    let limit = Duration::from_secs(120 + requests / 1000);
    let outcome = ours().flags(flags.split_whitespace()).limit(limit).call(&body, ()).passed();
    let counters = &outcome.stats.counters;
    println!("{counters:?}");
    assert!(faults.iter().all(|fault| counters.faults.contains_key(fault)), "{outcome}");
}

#[test]
fn dropped_doorbells_are_replayed() {
    survive("--drop-doorbells 0.02", &[Fault::DroppedDoorbell, Fault::DoorbellReplay], 1000);
}

#[test]
fn a_dropped_burst_is_replayed_with_no_later_post_to_help() {
    ours().flags(["--drop-doorbells", "1"]).test(|| {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 25);
        assert_eq!(traffic.exchange(Plan::new(Kind::Send, 8).inline()), Paths::EDPM);
        assert_eq!(traffic.exchange(Plan::new(Kind::Send, 8)), Paths::LDPM);
    });
}

#[test]
fn aborted_bursts_are_sent_from_the_ring() {
    survive("--abort-dpm 0.5", &[Fault::AbortedDpm], 2000);
}

#[test]
fn dpm_may_be_switched_off_mid_run() {
    survive("--dpm-off-after 20", &[Fault::DpmOff], 2000);
}

#[test]
fn lost_packets_are_sent_again() {
    survive("--lose-packets 0.01", &[Fault::LostPacket], 2000);
}

#[test]
fn reordered_packets_are_delivered_in_order() {
    survive("--reorder-packets 0.02", &[Fault::ReorderedPacket], 2000);
}

fn survive_mixed_faults(requests: u64) {
    let flags = "--seed 7 --drop-doorbells 0.001 --abort-dpm 0.1 --dpm-off-after 1000 \
                 --lose-packets 0.001 --reorder-packets 0.001 --coalesce-cqes";
    let faults = {
        use Fault::*;
        [DroppedDoorbell, DoorbellReplay, AbortedDpm, DpmOff, LostPacket, ReorderedPacket]
    };
    survive(flags, &faults, requests);
}

#[test]
fn mixed_faults() {
    survive_mixed_faults(20_000);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_requests_under_mixed_faults() {
    survive_mixed_faults(1_000_000);
}

#[test]
fn with_a_dead_peer_every_outstanding_request_completes_with_an_error() {
    on_both(&["--die-after", "10"], || {
        let link = Link { timeout: 14, retries: 3, ..Link::default() };
        let pair = Pair::with(Setup { link, ..Setup::default() });
        let a = &pair.a;
        a.post_recv(&a.receives(0..20)).unwrap();
        a.qp.post_send(&pair.writes(0..60)).unwrap();

        let sent = take(&a.send_cq, 60);
        let lived = sent.iter().take_while(|one| one.status == IBV_WC_SUCCESS).count();
        assert!(lived <= 10);
        assert_eq!(ids(&sent), Vec::from_iter(0..60));
        assert_eq!(sent[lived].status, IBV_WC_RETRY_EXC_ERR);
        let receives = take(&a.recv_cq, 20);
        assert_eq!(ids(&receives), Vec::from_iter(0..20));
        assert!(
            sent[lived + 1..].iter().chain(&receives).all(|one| one.status == IBV_WC_WR_FLUSH_ERR)
        );
    });
}
