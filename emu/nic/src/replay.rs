//! What the kernel does after a doorbell overflow: it rings every recovery record.
//!
//! `qed_db_recovery_ring` writes a record to its register as it is. One that the provider has never
//! written is all zeros, so it rings the count 0 for icid 0. At the SQ's and the CQ's register that
//! names no queue of a program's. At the RQ's it names the RQ of a RoCE port's first QP, whose
//! receives the NIC may then forget.

use qedr_emu_api::{Fault, Violation};
use qedr_hsi::{RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::transmute;

use crate::cq::Cq;
use crate::host::Host;
use crate::nic::Nic;
use crate::qp::State;
use crate::queue::{Queue, Wqe};

impl Nic {
    pub(crate) fn replay(&mut self, host: &mut dyn Host) {
        host.count_fault(Fault::DoorbellReplay);
        for (_, cq) in &mut self.shared.cqs {
            replay_cq(host, cq);
        }
        let first_rq = self.qps.get(&0).and_then(|qp| qp.rq.as_ref());
        let first_rq_count = first_rq.map(Queue::posted).filter(|count| *count != 0);
        for icid in self.qps.keys().copied().collect::<Vec<_>>() {
            self.with_qp(host, icid, |qp, env| {
                let (hears_sq, hears_rq) =
                    (qp.hears_sq(env.shared.iwarp), qp.hears_rq(env.shared.iwarp));
                if let Some(sq) = qp.sq.as_mut().filter(|_| hears_sq) {
                    replay_queue(env.host, sq);
                }
                match (qp.rq.as_mut(), first_rq_count) {
                    (Some(rq), Some(count)) if icid != 0 && is_unwritten(env.host, rq) => {
                        report_unwritten(env.host, rq, qp.connection.state, count);
                    }
                    (Some(rq), _) if hears_rq => replay_queue(env.host, rq),
                    _ => {}
                }
                qp.work(env);
            });
        }
    }
}

fn is_unwritten<W>(host: &dyn Host, queue: &Queue<W>) -> bool {
    queue.record.read(host) == Some([0; 8])
}

/// No provider can write a record before the kernel has made it, so a QP that is still in RESET is
/// given some time.
fn report_unwritten<W>(host: &mut dyn Host, rq: &mut Queue<W>, state: State, count: u16) {
    let icid = rq.id;
    if state == State::Reset {
        rq.record.judge(host, icid, 0, false);
    } else {
        let details = format_args!("queue 0 went from {count} to 0 by queue {icid}'s blank record");
        host.violation(Violation::ProducerWentBack, details);
    }
}

/// A count that is lower than the NIC's, or that no doorbell has given, has no effect.
fn replay_queue<W: Wqe>(host: &mut dyn Host, queue: &mut Queue<W>) {
    let Some(record) = queue.record.read(host) else { return };
    let [doorbell, _]: [RdmaPwmVal16Data; 2] = transmute!(record);
    let (value, posted) = (doorbell.value.get(), queue.posted());
    let is_ours = doorbell.icid == queue.id;
    if is_ours {
        queue.hear(value);
    }
    queue.record.judge(host, queue.id, posted.into(), value == posted && (is_ours || value == 0));
}

fn replay_cq(host: &mut dyn Host, cq: &mut Cq) {
    let Some(record) = cq.record.read(host) else { return };
    let doorbell: RdmaPwmVal32Data = transmute!(record);
    let (rung, is_behind) = (cq.consumed(), cq.is_behind(doorbell.value.get()));
    if doorbell.icid == cq.icid {
        cq.arm(host, doorbell.agg_flags);
    }
    cq.record.judge(host, cq.icid, rung, !is_behind);
}
