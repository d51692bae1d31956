//! A list's first request goes by a burst wherever it does on stock.

use crate::support::*;

/// Lists as programs post them, each with only its last request signalled.
fn lists(pair: &Pair) -> Vec<Vec<SendWr<'_>>> {
    let remote = pair.b.memory.remote(8192);
    let of = |op, length| SendWr::new(0, op, [pair.a.memory.sge(0, length)]).unsignalled();
    let mut heads = vec![of(Op::Read(remote), 64), of(Op::FetchAdd { target: remote, add: 1 }, 8)];
    for op in [Op::Send, Op::SendWithImm(1), Op::Write(remote), Op::WriteWithImm(remote, 1)] {
        heads.extend([of(op, 8).inline(), of(op, 128).inline(), of(op, 8), of(op, 4096)]);
    }
    heads.push(SendWr { sges: vec![pair.a.memory.sge(0, 8); 4], ..of(Op::Write(remote), 0) });
    // Too long for any burst.
    heads.push(of(Op::Write(remote), 16384));
    let mut lists = Vec::new();
    for head in heads {
        for length in [2, 16] {
            let mut list = vec![head.clone(); length - 1];
            list.push(pair.inline_send(1));
            lists.push(list);
        }
    }
    lists
}

/// The EDPM bursts, LDPM bursts and plain doorbells of each list, on an idle queue.
fn doorbells(as_batch: bool) -> Vec<[u64; 3]> {
    let pair = Pair::for_many();
    let cq = pair.a.host.context.create_cq(64).unwrap();
    let send_ops = if as_batch { ALL_SEND_OPS } else { 0 };
    let Connection { near, far } = pair.add_connection(&QpConfig { send_ops, ..QpConfig::rc(&cq) });
    let post = |list: &Vec<SendWr>| {
        let receives = list.iter().filter(|request| request.op.consumes_receive()).count();
        pair.expect(&far, receives);
        let Paths { edpm, ldpm, plain } = Paths::taken_by(|| match as_batch {
            true => near.post_batch(list).unwrap(),
            false => near.post_send(list).unwrap(),
        });
        assert_eq!(statuses(&take(&cq, 1)), [(1, IBV_WC_SUCCESS)]);
        take(&pair.b.recv_cq, receives);
        [edpm, ldpm, plain]
    };
    lists(&pair).iter().map(post).collect()
}

#[test]
fn a_lists_first_request_bursts_wherever_stocks_does() {
    let body = Body::new(doorbells);
    let stock = on(Provider::Stock).call(&body, false).value();
    assert!(stock.contains(&[1, 0, 1]) && stock.contains(&[0, 1, 1]), "{stock:?}");
    for (emulated, as_batch) in
        [ours(), uncounted(ours())].iter().flat_map(|it| [(it, false), (it, true)])
    {
        for (index, (ours, stock)) in
            emulated.call(&body, as_batch).value().iter().zip(&stock).enumerate()
        {
            let is_as_good = ours[0] >= stock[0]
                && ours[0] + ours[1] >= stock[0] + stock[1]
                && ours[2] <= stock[2];
            assert!(
                is_as_good,
                "list {index}, as a batch {as_batch}: {ours:?}, and stock {stock:?}"
            );
        }
    }
}

#[test]
fn a_first_request_bursts_once_though_the_next_is_refused() {
    ours().test(|| {
        let pair = Pair::new();
        let too_long = SendWr { sges: vec![pair.a.memory.sge(0, 4096)], ..pair.write(2) }.inline();
        let post = || {
            assert_eq!(
                pair.a.qp.post_send(&[pair.write(1).inline(), too_long]),
                refused(libc::EINVAL, 1)
            )
        };
        assert_eq!(Paths::taken_by(post), Paths::EDPM);
        assert_eq!(ids(&take(&pair.a.send_cq, 1)), [1]);
    });
}

#[test]
fn nothing_of_a_batch_that_fails_or_is_aborted_bursts() {
    ours().test(|| {
        let pair = Pair::with(Setup { depth: 4, ..Setup::modern() });
        let fail_and_abort = || {
            assert_eq!(code(pair.a.qp.post_batch(&pair.writes(0..5))), libc::ENOMEM);
            let mut batch = pair.a.qp.start_batch().unwrap();
            pair.writes(0..3).iter().for_each(|write| batch.push(write));
        };
        assert_eq!(Paths::taken_by(fail_and_abort), Paths::NONE);
    });
}
