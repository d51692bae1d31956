//! The kernel frees a QP's number at RESET. A QP that is used again must not share it.

use std::time::Duration;

use qedr_client::sys::*;
use qedr_client::{Context, Cq, Link, Op, Qp, QpConfig, RecvWr, Region, SendWr, connect_pair};
use qedr_tests::{Emulated, Provider};

use crate::guest::{self, Guest};

/// More than the provider looks through at RESET.
const MANY: usize = 40;
const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_qp_keeps_its_number_on_the_emulator() {
    Emulated::ours().nics(2).test(try_all);
}

#[test]
#[ignore = "needs `cargo xtask test --vm`"]
fn a_qp_keeps_its_number_in_the_guest() {
    if guest::is_inside() {
        return try_all();
    }
    let _ = Guest::new(Provider::Ours, "").repeat_test("");
}

struct Nic {
    pd: qedr_client::Pd,
    cq: Cq,
    memory: Region,
}

impl Nic {
    fn open(name: &str) -> Self {
        let context = Context::open(name).unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(1024).unwrap());
        Self { memory: pd.register(4096).unwrap(), pd, cq }
    }

    /// In INIT, because the kernel never frees the number of a QP that stays in RESET.
    fn qp(&self) -> Qp {
        let config = QpConfig { send_depth: 1, recv_depth: 1, ..QpConfig::rc(&self.cq) };
        self.pd.create_qp(&config).inspect(|qp| qp.to_init(&Link::default()).unwrap()).unwrap()
    }

    fn qps(&self, count: usize) -> Vec<Qp> {
        (0..count).map(|_| self.qp()).collect()
    }

    /// Those that the next QPs get.
    fn free_numbers(&self) -> Vec<u32> {
        self.qps(2 * MANY).iter().map(Qp::number).collect()
    }
}

fn try_all() {
    let nics = ["qedr0", "qedr1"].map(Nic::open);
    let free_at_first = nics[0].free_numbers();
    for trial in [reuse_beside_a_new_qp, stay_in_reset, reuse_far_down_the_list, lose_the_number] {
        trial(&nics);
        assert_eq!(nics[0].free_numbers(), free_at_first, "a number leaked");
    }
}

fn reset(qp: &Qp) {
    qp.move_to(IBV_QPS_RESET).unwrap();
    assert_eq!(qp.state().unwrap(), IBV_QPS_RESET);
}

/// Connects them all, and only then has each receive a message of its own.
fn assert_all_work([near, far]: &[Nic; 2], qps: &[&Qp]) {
    let peers = far.qps(qps.len());
    for (qp, peer) in qps.iter().zip(&peers) {
        connect_pair(qp, peer, &Link::default()).unwrap();
    }
    for (qp, peer) in qps.iter().zip(&peers) {
        let message = peer.number().to_be_bytes();
        far.memory.write(0, &message);
        qp.post_recv(&[RecvWr::new(0, [near.memory.sge(0, 4)])]).unwrap();
        peer.post_send(&[SendWr::new(0, Op::Send, [far.memory.sge(0, 4)])]).unwrap();
        for nic in [far, near] {
            assert_eq!(nic.cq.wait(1, PATIENCE).unwrap()[0].status, IBV_WC_SUCCESS);
        }
        assert_eq!(near.memory.read(0, 4), message);
    }
}

fn reuse_beside_a_new_qp(nics: &[Nic; 2]) {
    let old = nics[0].qp();
    for state in [None, Some(IBV_QPS_RTS), Some(IBV_QPS_ERR)] {
        state.inspect(|state| old.move_to(*state).unwrap());
        reset(&old);
        let new = nics[0].qp();
        assert_ne!(new.number(), old.number());
        assert_all_work(nics, &[&old, &new]);
    }
}

/// The kernel has it in INIT meanwhile, which must not show.
fn stay_in_reset([nic, _]: &[Nic; 2]) {
    let qp = nic.qp();
    reset(&qp);
    reset(&qp);
    qp.modify(ibv_qp_attr::default(), 0).unwrap();
    let in_init = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
    for refused in [
        qp.move_to(IBV_QPS_ERR),
        qp.modify(in_init, IBV_QP_STATE | IBV_QP_PORT),
        qp.modify(in_init, IBV_QP_PORT),
    ] {
        assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }
    assert_eq!(qp.state().unwrap(), IBV_QPS_RESET);
    assert!(!nic.free_numbers().contains(&qp.number()));
}

/// QPs whose numbers are free, as too many lower ones were.
fn with_free_numbers(nic: &Nic, count: usize) -> Vec<Qp> {
    let qps = nic.qps(MANY + count).split_off(MANY);
    qps.iter().for_each(reset);
    qps
}

fn reuse_far_down_the_list(nics: &[Nic; 2]) {
    let old = with_free_numbers(&nics[0], 3);
    old.iter().rev().for_each(|qp| qp.to_init(&Link::default()).unwrap());
    let new = nics[0].qps(MANY + 1);
    assert_eq!(new[MANY].number(), old[2].number() + 2);
    assert_all_work(nics, &[&old[0], &old[1], &old[2], &new[MANY]]);
}

fn lose_the_number(nics: &[Nic; 2]) {
    let [given_up, kept] = with_free_numbers(&nics[0], 2).try_into().ok().unwrap();
    let mut new = nics[0].qps(MANY + 2).split_off(MANY);
    assert_eq!([new[0].number(), new[1].number()], [given_up.number(), kept.number()]);
    let refusal = kept.to_init(&Link::default()).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::EBUSY));

    // Neither a second RESET nor a destroy may free what is now another's.
    reset(&kept);
    drop(given_up);
    let free = nics[0].free_numbers();
    assert!(new.iter().all(|qp| !free.contains(&qp.number())));

    new.pop();
    assert_all_work(nics, &[&kept, &new[0]]);
}
