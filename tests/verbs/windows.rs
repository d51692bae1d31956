//! Which DPM window each thread writes its bursts to.

use std::sync::Mutex;
use std::thread;

use qedr_emu_api::RecordKind;

use crate::support::*;

fn windows_used(emulated: Emulated, windows: &str, body: &Body<(), ()>) -> Vec<u32> {
    let outcome = emulated.flags(["--dpm-windows", windows]).recorded().call(body, ()).passed();
    let edpms = outcome.records.iter().filter(|record| record.kind == RecordKind::Edpm);
    edpms.map(|burst| burst.offset / 1024).collect()
}

fn send_inline(pair: &Pair) {
    Traffic::new(pair, 18).exchange(Plan::new(Kind::Send, 8).inline());
}

/// Sends, has `others` more threads do so while this one lives, and sends again.
fn send_around(pair: &Mutex<Pair>, others: usize) {
    send_inline(&pair.lock().unwrap());
    if others > 0 {
        thread::scope(|scope| scope.spawn(|| send_around(pair, others - 1)).join().unwrap());
    }
    send_inline(&pair.lock().unwrap());
}

#[test]
fn the_first_threads_keep_half_of_the_windows_and_the_rest_share() {
    let body = Body::new(|()| send_around(&Mutex::new(Pair::new()), 3));
    assert_eq!(windows_used(ours(), "4", &body), [0, 1, 3, 3, 3, 3, 1, 0]);
    assert_eq!(windows_used(ours(), "1", &body), [0; 8]);
    assert_eq!(windows_used(like_stock(), "4", &body), [0; 8]);
}

#[test]
fn a_thread_domain_keeps_a_window_of_its_own_while_one_is_left() {
    let body = Body::new(|()| {
        let [a, b] = Host::both();
        let send_in_new_domain = |_| {
            let pair = Pair::between(&[a.in_parent_domain(true), b.clone()], Setup::default());
            send_inline(&pair);
            pair
        };
        let [first, _second, _third] = [(); 3].map(send_in_new_domain);
        drop(first);
        send_in_new_domain(());
    });
    assert_eq!(windows_used(ours(), "3", &body), [1, 0, 2, 1]);
    assert_eq!(windows_used(like_stock(), "3", &body), [0; 4]);
}
