//! `QEDR_RS_STATS`: the provider's own counts, held to the emulator's.
#![allow(unsafe_code)]

mod live;

use std::{env, fs, mem};

use qedr_tests::Outcome;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const EARLIER_LINE: &str = "{}\n";

/// Runs `program` in a directory that it then leaves. Gives the lines that were added to the file.
fn counted(emulated: Emulated, name: &str, program: fn()) -> (Outcome, Vec<Value>) {
    let body = Body::new(|(directory, name): (String, String)| {
        env::set_current_dir(directory).unwrap();
        // SAFETY: no other thread reads the environment. `run --stats` has set its own value.
        unsafe { env::set_var("QEDR_RS_STATS", name) };
        let _opened = Host::open(0);
        env::set_current_dir("/").unwrap();
        program();
    });
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("my counts.json");
    fs::write(&file, EARLIER_LINE).unwrap();
    let outcome = emulated.call(&body, (directory.path().display().to_string(), name.into()));
    let text = fs::read_to_string(file).unwrap();
    let lines = text.strip_prefix(EARLIER_LINE).expect("the file is appended to").lines();
    (outcome.passed(), lines.map(|line| serde_json::from_str(line).unwrap()).collect())
}

fn lines_of(emulated: Emulated, program: fn()) -> (Outcome, Vec<Value>) {
    counted(emulated, "my counts.json", program)
}

#[test]
fn the_counts_are_the_emulators_even_if_the_device_stays_open() {
    let (outcome, lines) = lines_of(ours(), || {
        for modern in [false, true] {
            let pair = Pair::with(Setup { modern, ..Setup::default() });
            Traffic::new(&pair, 26).run(2000);
            mem::forget(pair);
        }
    });
    let ([line], nic) = (&lines[..], &outcome.stats.counters) else { panic!("{lines:?}") };
    let count = |name| line[name].as_u64().unwrap();
    assert_eq!(["edpm", "ldpm", "sq_doorbells"].map(count), [nic.edpm, nic.ldpm, nic.sq_doorbells]);
    let plain = line["plain"].as_object().unwrap().values().map(|sends| sends.as_u64().unwrap());
    assert_eq!(nic.edpm + nic.ldpm + plain.sum::<u64>(), nic.send_wqes);
    assert!(nic.edpm > 0 && nic.ldpm > 0 && count("signals_added") > 0, "{line}");
}

#[test]
fn each_plain_send_has_its_reason() {
    let (_, mut lines) = lines_of(inert().flags(["--dpm-windows", "1"]), || {
        let [a, b] = Host::both();
        let post = |hosts: [&Host; 2], transport, requests: fn(&Pair) -> Vec<Vec<SendWr>>| {
            let pair = Pair::between(&hosts.map(Host::clone), Setup::of(transport));
            requests(&pair).iter().for_each(|list| pair.a.qp.post_send(list).unwrap());
        };
        let inline: fn(&Pair) -> Vec<Vec<SendWr>> = |pair| vec![vec![pair.write(0).inline()]];
        post([&a, &b], Transport::Rc, |pair| vec![vec![pair.write(0).inline().unsignalled()]; 3]);
        post([&a, &b], Transport::Rc, |pair| vec![pair.writes(0..5)]);
        post([&a, &b], Transport::Rc, |pair| {
            vec![vec![SendWr { sges: vec![pair.a.memory.sge(0, 8193)], ..pair.write(0) }]; 4]
        });
        post([&a, &a], Transport::Rc, inline);
        post([&a, &b], Transport::Xrc, inline);
    });
    for name in ["pid", "small_not_inline"] {
        lines[0].as_object_mut().unwrap().remove(name).unwrap();
    }
    let plain = json!({"busy": 2, "list": 4, "too_long": 4, "loopback": 1, "no_window": 0, "unsupported": 1});
    let expected =
        json!({"edpm": 1, "ldpm": 1, "sq_doorbells": 9, "signals_added": 0, "plain": plain});
    assert_eq!(lines, [expected]);
}

/// Posts six sends and writes that are small and not flagged inline, among others, in each way.
fn small_requests_among_others() {
    for modern in [false, true] {
        let pair = Pair::with(Setup { modern, ..Setup::default() });
        let plans = [
            Plan::new(Kind::Send, 8),
            Plan::new(Kind::SendWithImm, 1),
            Plan::new(Kind::SendWithInv, 64),
            Plan::new(Kind::Write, 256),
            Plan::new(Kind::WriteWithImm, 100),
            Plan { sges: 4, ..Plan::new(Kind::Send, 256) },
            Plan { sges: 4, ..Plan::new(Kind::Send, 257) },
            Plan::new(Kind::Write, 257),
            Plan::new(Kind::Send, 8).inline(),
            Plan::new(Kind::Read, 8),
            Plan::new(Kind::CompareSwap, 8),
            Plan::new(Kind::FetchAdd, 8),
        ];
        let mut traffic = Traffic::new(&pair, 28);
        plans.iter().for_each(|plan| _ = traffic.exchange(*plan));
        traffic.post(&plans);
        traffic.finish();
    }
}

#[test]
fn small_sends_that_are_not_inline_are_counted() {
    let (_, lines) = lines_of(ours(), small_requests_among_others);
    // Alone and together, in lists and in batches.
    assert_eq!(lines[0]["small_not_inline"], 4 * 6);
}

#[test]
fn small_sends_that_the_setting_makes_inline_are_not_counted() {
    let (_, lines) = lines_of(ours().env("QEDR_RS_INLINE", "on"), small_requests_among_others);
    assert_eq!(lines[0]["small_not_inline"], 0);
}

#[test]
fn a_forked_child_does_not_repeat_its_parents_counts() {
    let (_, lines) = lines_of(inert(), || {
        let pair = Pair::new();
        pair.a.qp.post_send(&[pair.write(0).inline()]).unwrap();
        for opens_a_device in [false, true] {
            // SAFETY: the child never returns to the test.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    mem::forget(opens_a_device.then(|| Host::open(0)));
                    libc::exit(0);
                }
                assert_eq!(libc::waitpid(child, &mut 0, 0), child);
            }
        }
    });
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["edpm"])), [0, 1]);
}

#[test]
fn a_process_that_may_no_longer_open_the_file_still_writes_its_line() {
    let (_, lines) = lines_of(inert(), || {
        let pair = Pair::new();
        pair.a.qp.post_send(&[pair.write(0).inline()]).unwrap();
        mem::forget(pair);
        // SAFETY: the child never returns to the test, and `fork` leaves it one thread.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                mem::forget(Host::open(0));
                // Dropping root has the same effect, but only root could test that.
                let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
                assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &none), 0);
                libc::exit(0);
            }
            assert_eq!(libc::waitpid(child, &mut 0, 0), child);
        }
    });
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["edpm"])), [0, 1]);
}

#[test]
fn a_file_that_cannot_be_written_is_named_once_and_stops_nothing() {
    let (outcome, lines) = counted(ours(), "missing/counts", || {
        Traffic::new(&Pair::new(), 27).run(10);
    });
    assert_eq!(
        (outcome.stderr.matches("missing/counts").count(), lines.len()),
        (1, 0),
        "{outcome}"
    );
}
