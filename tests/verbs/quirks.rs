//! With default settings, programs work on a NIC on which a shortcut is false. Each of these hangs
//! or fails under one of the quirks if it gets the shortcuts.

use std::thread;

use qedr_tests::QUIRKS;

use crate::support::*;

#[track_caller]
fn under_every_quirk(body: impl FnOnce()) {
    let body = Body::new(|()| body());
    for quirk in QUIRKS {
        for provider in Provider::BOTH {
            let flags = ["--quirk", quirk, "--dpm-windows", "8"];
            on(provider).flags(flags).call(&body, ()).value();
        }
    }
}

#[track_caller]
fn assert_complete(cq: &Cq, ids: impl IntoIterator<Item = u64>) {
    let expected = Vec::from_iter(ids.into_iter().map(|id| (id, IBV_WC_SUCCESS)));
    assert_eq!(statuses(&take(cq, expected.len())), expected);
}

#[test]
fn a_qp_is_handed_to_a_second_thread() {
    under_every_quirk(|| {
        let pair = Pair::new();
        let write = |id| {
            pair.a.qp.post_send(&pair.inline_writes([id])).unwrap();
            assert_complete(&pair.a.send_cq, [id]);
        };
        write(0);
        thread::scope(|scope| scope.spawn(|| write(1)).join().unwrap());
    });
}

#[test]
fn a_list_of_16_receives_takes_16_sends() {
    under_every_quirk(|| {
        let Pair { a, b, .. } = &Pair::new();
        b.post_recv(&b.receives(0..16)).unwrap();
        a.qp.post_send(&a.sends(0..16)).unwrap();
        assert_complete(&b.recv_cq, 0..16);
        assert_complete(&a.send_cq, 0..16);
    });
}

#[test]
fn one_send_in_256_is_signalled_on_a_cq_of_16() {
    under_every_quirk(|| {
        let pair = Pair::with(Setup { depth: 256, ..Setup::default() });
        let cq = pair.a.host.context.create_cq(16).unwrap();
        let config = QpConfig { send_depth: 256, inline: 64, ..QpConfig::rc(&cq) };
        let connection = pair.add_connection(&config);
        for id in 0..1024 {
            let (write, is_signalled) = (pair.write(id).inline(), id % 256 == 255);
            let write = if is_signalled { write } else { write.unsignalled() };
            connection.near.post_send(&[write]).unwrap();
            assert_complete(&cq, is_signalled.then_some(id));
        }
    });
}
