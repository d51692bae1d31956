//! A QP that goes to ERR before it is connected is flushed by the firmware, with an event.

use qedr_client::sys::*;
use qedr_client::{Link, Op, Qp, RecvWr, SendWr};
use qedr_tests::Emulated;

use crate::nic::{Nic, PATIENCE};

/// What a query shows, but for the state.
#[allow(unsafe_code)]
fn settings(qp: &Qp) -> impl PartialEq + std::fmt::Debug + use<> {
    let (now, _) = qp.query(u32::MAX).unwrap();
    let ibv_global_route { dgid, sgid_index, hop_limit, .. } = now.ah_attr.grh;
    // SAFETY: a GID is plain bytes.
    let path = (unsafe { dgid.raw }, sgid_index, hop_limit, now.path_mtu, now.dest_qp_num);
    let retrying = (now.timeout, now.retry_cnt, now.rnr_retry, now.min_rnr_timer);
    let fetching = (now.max_rd_atomic, now.max_dest_rd_atomic);
    (path, retrying, fetching, now.qp_access_flags, now.rq_psn, now.sq_psn)
}

/// Sleeps on the channel for what `cause` flushes.
fn assert_wakes(nic: &Nic, id: u64, cause: impl FnOnce()) {
    nic.cq.arm(false).unwrap();
    cause();
    assert!(nic.channel.event(PATIENCE).unwrap().is_some(), "no event for request {id}");
    let flushed = Vec::from_iter(nic.cq.poll(2).unwrap().iter().map(|it| (it.id, it.status)));
    assert_eq!(flushed, [(id, IBV_WC_WR_FLUSH_ERR)]);
}

fn drain(nic: &Nic, kind: ibv_qp_type, state: ibv_qp_state) {
    let (qp, link) = (nic.qp(kind), Link::default());
    let receive = |id| qp.post_recv(&[RecvWr::new(id, [])]).unwrap();
    // The second time, the QP is a used one.
    for is_new in [true, false] {
        qp.to_init(&link).unwrap();
        if state == IBV_QPS_RTR {
            qp.to_rtr(&qp.endpoint(&link).unwrap(), &link).unwrap();
        }
        let (before, enter_error) = (settings(&qp), || qp.move_to(IBV_QPS_ERR).unwrap());
        if kind == IBV_QPT_RC {
            receive(1);
            assert_wakes(nic, 1, enter_error);
            assert_wakes(nic, 2, || receive(2));
        } else {
            enter_error();
        }
        assert_wakes(nic, 3, || qp.post_send(&[SendWr::new(3, Op::Send, [])]).unwrap());
        assert_eq!(qp.state().unwrap(), IBV_QPS_ERR);
        assert!(!is_new || settings(&qp) == before, "{:?}, not {before:?}", settings(&qp));
        qp.move_to(IBV_QPS_RESET).unwrap();
    }
}

pub fn drain_from_init(nic: &Nic) {
    [IBV_QPT_RC, IBV_QPT_XRC_SEND].into_iter().for_each(|kind| drain(nic, kind, IBV_QPS_INIT));
}

pub fn drain_each(nic: &Nic) {
    drain_from_init(nic);
    [IBV_QPT_RC, IBV_QPT_XRC_SEND].into_iter().for_each(|kind| drain(nic, kind, IBV_QPS_RTR));
}

#[test]
fn a_drain_wakes_and_sends_no_packet() {
    for kernel in ["keeps-qp-numbers", "write-only"].map(Some).into_iter().chain([None]) {
        Emulated::ours().flags(kernel.map(|name| format!("--kernel={name}"))).test(|| {
            drain_each(&Nic::open("qedr0"));
            assert_eq!(qedr_emu_api::counters().unwrap().packets_sent, 0);
        });
    }
}

#[test]
fn a_port_with_no_gid_still_takes_a_qp_to_err_and_back() {
    Emulated::ours().flags(["--kernel", "no-gids"]).test(|| {
        let nic = Nic::open("qedr0");
        for kind in [IBV_QPT_RC, IBV_QPT_XRC_SEND] {
            let qp = nic.qp(kind);
            for _ in 0..2 {
                qp.to_init(&Link::default()).unwrap();
                qp.move_to(IBV_QPS_ERR).unwrap();
                assert_eq!(qp.state().unwrap(), IBV_QPS_ERR);
                assert_ne!(nic.qp(IBV_QPT_RC).number(), qp.number());
                qp.move_to(IBV_QPS_RESET).unwrap();
            }
        }
    });
}
