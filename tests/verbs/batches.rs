//! The transactions of `ibv_wr_*`. The differential test holds its bytes to `ibv_post_send`'s.

use libc::{EINVAL, ENOMEM};

use crate::support::*;

#[test]
fn an_aborted_batch_leaves_no_trace() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        let mut traffic = Traffic::new(&pair, 12);
        for length in [0, 1, 2, 64] {
            let paths = Paths::taken_by(|| {
                let mut batch = pair.a.qp.start_batch().unwrap();
                (0..length).for_each(|id| batch.push(&pair.write(id).inline()));
            });
            assert_eq!(paths, Paths::NONE);
            assert_eq!(traffic.exchange(Plan::new(Kind::Send, 20).inline()), Paths::EDPM);
            traffic.run(50);
        }
    });
}

#[test]
fn an_empty_batch_rings_nothing() {
    ours().test(|| {
        let Pair { a, .. } = Pair::with(Setup::modern());
        assert_eq!(Paths::taken_by(|| a.qp.post_batch(&[]).unwrap()), Paths::NONE);
    });
}

#[test]
fn one_bad_request_fails_its_whole_batch() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        let a = &pair.a;
        let mut traffic = Traffic::new(&pair, 13);
        let with_sges = |sges: &[Sge<'static>]| SendWr::new(0, Op::Send, sges);
        let bytes = Sge::unregistered(&[0; 257]);
        let small = Sge::unregistered(&[0; 128]);
        let add = Op::FetchAdd { target: pair.b.memory.remote(0), add: 1 };
        for (bad, expected) in [
            (vec![with_sges(&[bytes]).inline()], EINVAL),
            (vec![with_sges(&[small; 3]).inline()], EINVAL),
            (vec![with_sges(&[small; 5])], EINVAL),
            (vec![SendWr::new(0, add, [])], EINVAL),
            (pair.writes(0..63), ENOMEM),
        ] {
            let list = [vec![pair.write(1)], bad, vec![pair.write(2)]].concat();
            let paths = Paths::taken_by(|| assert_eq!(code(a.qp.post_batch(&list)), expected));
            assert_eq!(paths, Paths::NONE);
            traffic.run(50);
        }
    });
}

#[test]
fn data_with_no_request_fails_the_batch() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        let mut batch = pair.a.qp.start_batch().unwrap();
        batch.set_sges(&[pair.a.memory.sge(0, 8)]);
        assert_eq!(code(batch.complete()), EINVAL);
        Traffic::new(&pair, 14).run(50);
    });
}

#[test]
fn an_inline_list_may_have_more_pieces_than_there_are_sges() {
    ours().test(|| {
        let Pair { a, b, .. } = Pair::with(Setup::modern());
        let data: Vec<u8> = (0..=255).collect();
        let pieces: Vec<_> = data.chunks(7).map(Sge::unregistered).collect();
        a.qp.post_batch(&[SendWr::new(1, Op::Write(b.memory.remote(0)), pieces).inline()]).unwrap();
        take(&a.send_cq, 1);
        assert_eq!(b.memory.read(0, 256), data);
    });
}

#[test]
fn the_remote_srq_may_be_set_after_the_data() {
    ours().test(|| {
        let hosts = Host::both();
        // Takes SRQ number 0, which would hide a number that was never set.
        let _first = hosts[1].end(&Setup::of(Transport::Xrc), true);
        let pair = Pair::between(&hosts, Setup { modern: true, ..Setup::of(Transport::Xrc) });
        let Pair { a, b, .. } = &pair;
        assert_ne!(pair.remote_srq(), 0);
        b.post_recv(&b.receives([1])).unwrap();
        let mut batch = a.qp.start_batch().unwrap();
        batch.begin(2, Op::Send, 0);
        batch.set_sges(&[a.memory.sge(0, 8)]);
        batch.set_remote_srq(pair.remote_srq());
        batch.complete().unwrap();
        assert_eq!(statuses(&take(&b.recv_cq, 1)), [(1, IBV_WC_SUCCESS)]);
    });
}

#[test]
fn batches_and_lists_share_a_queue() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        pair.a.qp.post_batch(&pair.writes(0..2)).unwrap();
        pair.a.qp.post_send(&pair.writes(2..4)).unwrap();
        pair.a.qp.post_batch(&pair.writes([4])).unwrap();
        assert_eq!(ids(&take(&pair.a.send_cq, 5)), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn only_a_qp_that_asked_has_the_interface() {
    inert().test(|| assert_eq!(Pair::new().a.qp.raw_ex(), None));
}
