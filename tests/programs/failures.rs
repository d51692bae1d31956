//! Connections that go wrong end in an event or an error. `c/cm.c` has the refused one.

use qedr_tests::{Emulated, Outcome, Running, unique_address, unless_stock_crashes};

use crate::pair::{Server, assert_says, on_both_providers, wait_until};

on_both_providers!(no_listener, no_nic, server_killed, client_killed, writing_to_the_dead);

#[track_caller]
fn assert_fails_with(run: Running, text: &str) {
    let outcome: Outcome = run.wait().ended_cleanly();
    assert!(!outcome.status.success(), "{outcome}");
    assert_says(&outcome, text);
}

fn no_listener(emulated: &Emulated) {
    let server = Server::start(emulated, "rping -s -p 7000");
    let client = server.start_client(emulated, "rping -c -p 7001 -a SERVER");
    assert_fails_with(client, "RDMA_CM_EVENT_REJECTED, error 8");
}

fn no_nic(emulated: &Emulated) {
    let client = emulated.run(["rping", "-c", "-a", &unique_address().to_string()]);
    assert_eq!(client.status.code(), Some(255), "{client}");
    assert_says(&client, "RDMA_CM_EVENT_ADDR_ERROR");
}

fn kill_in_mid_transfer(victim: &mut Running) {
    wait_until(victim, |run| run.stdout().contains("rdma-ping-10:"));
    victim.signal(libc::SIGKILL);
}

fn server_killed(emulated: &Emulated) {
    let mut server = Server::start(emulated, "rping -s -v -S 4000 -C 1000000");
    let client = server.start_client(emulated, "rping -c -V -S 4000 -C 1000000 -a SERVER");
    kill_in_mid_transfer(&mut server.run);
    assert_says(&client.wait().ended_cleanly(), "client DISCONNECT EVENT");
}

fn client_killed(emulated: &Emulated) {
    let server = Server::start(emulated, "rping -s -S 4000 -C 1000000");
    let mut client = server.start_client(emulated, "rping -c -v -S 4000 -C 1000000 -a SERVER");
    kill_in_mid_transfer(&mut client);
    assert_says(&server.run.wait().ended_cleanly(), "server DISCONNECT EVENT");
}

/// perftest does not watch for events, so it learns from a completion: 12 is "retries exceeded".
fn writing_to_the_dead(emulated: &Emulated) {
    let line = "stdbuf -oL ib_write_bw -F -p PORT -s 4000 -n 10000000";
    let mut server = Server::start(emulated, line);
    let mut client = server.start_client(emulated, &format!("{line} SERVER"));
    wait_until(&mut client, |run| run.stdout().contains("#iterations"));
    server.run.signal(libc::SIGKILL);
    assert_fails_with(client, "Failed status 12");
}

#[test]
fn only_a_crash_on_stock_is_excused() {
    let passes = |emulated: Emulated, script| {
        let run = || drop(emulated.run(["sh", "-c", &format!("ibv_devinfo; {script}")]).passed());
        std::panic::catch_unwind(|| unless_stock_crashes(run)).is_ok()
    };
    assert!(passes(Emulated::stock(), "kill -SEGV $$ # on purpose"));
    assert!(!passes(Emulated::stock(), "exit 1"));
    assert!(!passes(Emulated::ours(), "kill -SEGV $$"));
}
