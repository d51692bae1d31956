//! Each opcode on each doorbell path that it can take. `Traffic` checks the data and completions.

use qedr_emu_api::RecordKind;
use qedr_hsi::DbRoceDpmData;
use zerocopy::FromBytes;

use crate::support::*;

/// `kind` with each length in each number of SGEs that can hold it, and each flag in turn.
fn shapes(kind: Kind, lengths: &[usize]) -> Vec<Plan> {
    let mut flags = [0, IBV_SEND_SOLICITED, IBV_SEND_FENCE].into_iter().cycle();
    let mut plans = Vec::new();
    for &length in lengths {
        for sges in if kind.is_atomic() { 1..=1 } else { usize::from(length > 0)..=4 } {
            plans.push(Plan { sges, ..Plan::new(kind, length).with(flags.next().unwrap()) });
        }
    }
    plans
}

fn small() -> impl Iterator<Item = Plan> {
    Kind::ALL.into_iter().flat_map(|kind| shapes(kind, &[0, 1, 7, 8, 9, 16, 17, 64, 255, 256]))
}

fn inline() -> impl Iterator<Item = Plan> {
    small().filter(|plan| plan.kind.can_be_inline()).map(Plan::inline)
}

fn gathered() -> impl Iterator<Item = Plan> {
    small().chain(Kind::ALL.into_iter().flat_map(|kind| shapes(kind, &[257, 1024, 1025, 8192])))
}

fn assert_each_takes(paths: Paths, pair: &Pair, plans: impl IntoIterator<Item = Plan>) {
    let mut traffic = Traffic::new(pair, 1);
    for plan in plans {
        assert_eq!(traffic.exchange(plan), paths, "{plan:?}");
    }
}

#[test]
fn inline_requests_on_an_idle_queue_leave_by_edpm() {
    on_both(&[], || assert_each_takes(Paths::EDPM, &Pair::new(), inline()));
}

#[test]
fn other_requests_on_an_idle_queue_leave_by_ldpm() {
    on_both(&[], || assert_each_takes(Paths::LDPM, &Pair::new(), gathered()));
}

#[test]
fn requests_past_the_ldpm_limit_ring_the_plain_doorbell() {
    let kinds = Kind::ALL.into_iter().filter(|kind| !kind.is_atomic());
    let plans: Vec<_> = kinds.flat_map(|kind| shapes(kind, &[8193, 16000])).collect();
    on_both(&[], || assert_each_takes(Paths::PLAIN, &Pair::new(), plans.clone()));
}

#[test]
fn requests_on_a_busy_queue_ring_the_plain_doorbell() {
    on_both(&[], || {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 2);
        for plan in inline().chain(gathered()) {
            // A list gets no added signal, so nothing can show that it has finished.
            traffic.post(&[Plan { flags: 0, ..plan }; 2]);
            assert_eq!(traffic.exchange(plan), Paths::PLAIN, "{plan:?}");
        }
    });
}

#[test]
fn loopback_never_uses_edpm() {
    on_both(&[], || {
        let host = Host::open(0);
        let pair = Pair::between(&[host.clone(), host], Setup::default());
        assert_each_takes(Paths::PLAIN, &pair, inline());
        assert_each_takes(Paths::LDPM, &pair, small());
    });
}

#[test]
fn the_modern_interfaces_take_the_same_paths() {
    ours().test(|| {
        let pair = Pair::with(Setup::modern());
        assert_each_takes(Paths::EDPM, &pair, inline());
        assert_each_takes(Paths::LDPM, &pair, gathered());
    });
}

#[test]
fn xrc_sends_inline_requests_from_the_ring() {
    for modern in [false, true] {
        ours().test(|| {
            let pair = Pair::with(Setup { modern, ..Setup::of(Transport::Xrc) });
            assert_each_takes(Paths::PLAIN, &pair, inline());
            assert_each_takes(Paths::LDPM, &pair, gathered());
        });
    }
}

#[test]
fn an_edpm_asks_for_an_ack_as_its_firmware_expects() {
    let body = Body::new(|()| {
        let pair = Pair::new();
        let mut traffic = Traffic::new(&pair, 3);
        // No signal is added while the CQ is armed, and no send's completion is solicited.
        pair.a.send_cq.arm(true).unwrap();
        for kind in Kind::ALL.into_iter().filter(|kind| kind.can_be_inline()) {
            let signalled = Plan::new(kind, 33).inline();
            assert_eq!(traffic.exchange(signalled), Paths::EDPM);
            let unsignalled = Plan { flags: IBV_SEND_INLINE, ..signalled };
            assert_eq!(Paths::taken_by(|| traffic.post(&[unsignalled])), Paths::EDPM);
            traffic.exchange(signalled);
        }
    });
    for provider in Provider::BOTH {
        for (flags, always) in [(&[][..], true), (&["--kernel", "no-edpm-mode"], false)] {
            let records = on(provider).flags(flags).recorded().call(&body, ()).passed().records;
            let seen: Vec<_> = (records.iter().filter(|record| record.kind == RecordKind::Edpm))
                .map(|burst| DbRoceDpmData::read_from_prefix(&burst.bytes).unwrap().0.params)
                .map(|params| (params.completion_flg(), params.ack_request()))
                .collect();
            assert_eq!(seen, [(true, true), (false, always)].repeat(5), "{provider:?} {flags:?}");
        }
    }
}

#[test]
fn inline_data_needs_no_key_and_is_copied_by_the_post() {
    on_both(&[], || {
        let Pair { a, b, .. } = Pair::new();
        // With no receive posted yet, the NIC has to send both again later, from the ring.
        for id in 0..2 {
            let mut data = vec![id as u8 + 1; 100];
            a.qp.post_send(&[SendWr::new(id, Op::Send, [Sge::unregistered(&data)]).inline()])
                .unwrap();
            data.fill(0);
        }
        let receives = [0, 1].map(|id| RecvWr::new(id, [b.memory.sge(id as usize * 100, 100)]));
        b.post_recv(&receives).unwrap();
        assert_eq!(statuses(&take(&b.recv_cq, 2)), [(0, IBV_WC_SUCCESS), (1, IBV_WC_SUCCESS)]);
        assert_eq!(b.memory.read(0, 200), [[1; 100], [2; 100]].concat());
    });
}

#[test]
#[allow(unsafe_code)]
fn inline_data_is_read_to_its_last_byte_and_no_further() {
    ours().test(|| {
        let Pair { a, b, .. } = Pair::new();
        let fenced = a.host.pd.register(3 * 4096).unwrap();
        let data: Vec<u8> = (0..4096).map(|n| (n % 251) as u8).collect();
        fenced.write(4096, &data);
        for guard in [0, 2 * 4096] {
            let page = fenced.remote(guard).addr as *mut libc::c_void;
            // SAFETY: the page is the region's, and nothing may touch it from here on.
            assert_eq!(unsafe { libc::mprotect(page, 4096, libc::PROT_NONE) }, 0);
        }
        for length in 0..=256 {
            for start in [0, 4096 - length] {
                let write = Op::Write(b.memory.remote(0));
                let request = SendWr::new(0, write, [fenced.sge(4096 + start, length)]).inline();
                // The first leaves by EDPM and the second from the ring.
                a.qp.post_send(&[request.clone().unsignalled()]).unwrap();
                a.qp.post_send(&[request]).unwrap();
                take(&a.send_cq, 1);
                assert_eq!(b.memory.read(0, length), data[start..][..length]);
            }
        }
    });
}

#[test]
fn sq_sig_all_signals_every_request() {
    on_both(&[], || {
        let pair = Pair::with(Setup { signal_all: true, ..Setup::default() });
        for request in [pair.write(1).inline(), pair.write(1)] {
            pair.a.qp.post_send(&[request.unsignalled()]).unwrap();
            pair.a.qp.post_send(&[pair.write(2).unsignalled()]).unwrap();
            assert_eq!(ids(&take(&pair.a.send_cq, 2)), [1, 2]);
        }
    });
}
