//! What the kernel does after a doorbell overflow: it rings every recovery record.

use qedr_emu_api::Fault;
use qedr_hsi::{RdmaPwmVal16Data, RdmaPwmVal32Data};
use zerocopy::transmute;

use crate::cq::Cq;
use crate::host::Host;
use crate::nic::Nic;
use crate::queue::{Queue, Wqe};

impl Nic {
    pub(crate) fn replay(&mut self, host: &mut dyn Host) {
        host.count_fault(Fault::DoorbellReplay);
        for (_, cq) in &mut self.shared.cqs {
            replay_cq(host, cq);
        }
        for icid in self.qps.keys().copied().collect::<Vec<_>>() {
            self.with_qp(host, icid, |qp, env| {
                let (hears_sq, hears_rq) =
                    (qp.hears_sq(env.shared.iwarp), qp.hears_rq(env.shared.iwarp));
                if let Some(sq) = qp.sq.as_mut().filter(|_| hears_sq) {
                    replay_queue(env.host, sq);
                }
                if let Some(rq) = qp.rq.as_mut().filter(|_| hears_rq) {
                    replay_queue(env.host, rq);
                }
                qp.work(env);
            });
        }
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
