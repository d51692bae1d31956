//! QPs that go to ERR before the NIC knows both of their queues, so that the provider flushes one.

use anyhow::{Context, Result, ensure};
use qedr_client::sys::{IBV_QPS_ERR, IBV_WC_WR_FLUSH_ERR};
use qedr_client::{Cq, Op, Qp, RecvWr, SendWr};

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role};

/// Receives before ERR, and as many receives and sends after it.
const EACH: u64 = 4;
const FIRST_SEND: u64 = 2 * EACH;
const REQUESTS: u64 = 3 * EACH;

/// Every request must be flushed once, whether by the provider or by the NIC, and a QP that shares
/// the CQ must go on working.
pub fn before_rts(end: &End) -> Result<()> {
    let cq = end.create_cq(REQUESTS as usize)?;
    let neighbour = Lane::on(end, &end.pd, &cq, 0, 1)?;
    for (serial, reaches_rtr) in [false, true].into_iter().enumerate() {
        let qp = end.pd.create_qp(&lane::rc_config(&cq, REQUESTS as usize));
        let qp = qp.context("cannot create a QP")?;
        let theirs = end.peer.swap(qp.endpoint(&end.link).map_err(Into::into))?;
        let ready = match end.is_on_our_provider() {
            true if reaches_rtr => {
                qp.to_init(&end.link).and_then(|()| qp.to_rtr(&theirs, &end.link))
            }
            true => qp.to_init(&end.link),
            // Stock leaves every flush to the NIC.
            false => qp.connect(&theirs, &end.link),
        };
        end.peer.agree(ready.context("cannot prepare the QP"))?;
        // Another vendor's flushes are not under test.
        end.peer.agree(if end.provider.is_some() { flush(end, &qp, &cq) } else { Ok(()) })?;
        end.both_ways(|role| {
            if role == Role::Receiver {
                neighbour.post_receives(serial..serial + 1)?;
            }
            end.peer.meet()?;
            if role == Role::Sender {
                neighbour.qp.post_send(&[neighbour.registered_send(serial)])?;
            }
            end.peer.agree(neighbour.expect(end, role, serial..serial + 1))
        })?;
    }
    Ok(())
}

fn flush(end: &End, qp: &Qp, cq: &Cq) -> Result<()> {
    let receive = |id| qp.post_recv(&[RecvWr::new(id, Vec::new())]);
    (0..EACH).try_for_each(receive)?;
    qp.move_to(IBV_QPS_ERR).context("cannot move a QP to ERR")?;
    (EACH..FIRST_SEND).try_for_each(receive)?;
    (FIRST_SEND..REQUESTS)
        .try_for_each(|id| qp.post_send(&[SendWr::new(id, Op::Send, Vec::new())]))?;

    let (mut receives, mut sends) = (0..FIRST_SEND, FIRST_SEND..REQUESTS);
    for _ in 0..REQUESTS {
        let done = end.next(cq, "a request of a QP in ERR")?;
        let awaited = if done.id < FIRST_SEND { receives.next() } else { sends.next() };
        let is_flushed = (done.status, done.qp_num) == (IBV_WC_WR_FLUSH_ERR, qp.number());
        ensure!(is_flushed && awaited == Some(done.id), "wrong completion {done:x?}");
    }
    Ok(())
}
