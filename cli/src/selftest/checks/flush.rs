//! QPs that go to ERR before they are connected, which the provider first takes through RTR and RTS.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qedr_client::sys::*;
use qedr_client::{Channel, Cq, Op, Qp, QpConfig, RecvWr, SendWr};

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role, SPARE_CQES};

/// Receives before ERR. One doorbell announces them all, so more would lean on another inference.
const EARLY: u64 = 1;
/// More receives follow, and then sends.
const FIRST_SEND: u64 = 8;
const REQUESTS: u64 = 12;

/// The move to ERR must succeed, and a QP that shares the CQ must go on working.
pub fn without_requests(end: &End) -> Result<()> {
    before_rts(end, |qp, _, _| qp.move_to(IBV_QPS_ERR).context("cannot move a QP to ERR"))
}

/// Every request must also be flushed once, with an event.
pub fn with_requests(end: &End) -> Result<()> {
    before_rts(end, |qp, cq, channel| flush(end, qp, cq, channel))
}

fn before_rts(end: &End, to_error: impl Fn(&Qp, &Cq, &Channel) -> Result<()>) -> Result<()> {
    let (channel, cq) = end.create_cq_with_channel(REQUESTS as usize + SPARE_CQES)?;
    let neighbour = Lane::on(end, &end.pd, &cq, 0, 1)?;
    let cases = [(IBV_QPT_RC, false), (IBV_QPT_RC, true), (IBV_QPT_XRC_SEND, false)];
    for (serial, (kind, reaches_rtr)) in cases.into_iter().enumerate() {
        let kind = if end.ours.has_xrc { kind } else { IBV_QPT_RC };
        let qp = end.create_qp(&QpConfig { kind, ..lane::rc_config(&cq, REQUESTS as usize) })?;
        let theirs = end.peer.swap(qp.endpoint(&end.link).map_err(Into::into))?;
        let ready = match end.is_on_our_provider() {
            true if reaches_rtr => qp.to_rtr(&theirs, &end.link),
            true => Ok(()),
            // With stock, the NIC would know nothing to flush.
            false => qp.connect(&theirs, &end.link),
        };
        end.peer.agree(ready.context("cannot prepare the QP"))?;
        // Another vendor's flushes are not under test.
        end.peer.agree(end.provider.map_or(Ok(()), |_| to_error(&qp, &cq, &channel)))?;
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

fn flush(end: &End, qp: &Qp, cq: &Cq, channel: &Channel) -> Result<()> {
    // An XRC sender has no receives.
    let first = if qp.kind() == IBV_QPT_RC { 0 } else { FIRST_SEND };
    let receive = |id| qp.post_recv(&[RecvWr::new(id, Vec::new())]);
    while channel.event(Duration::ZERO)?.is_some() {}
    cq.arm(false)?;
    (first..EARLY).try_for_each(receive)?;
    qp.move_to(IBV_QPS_ERR).context("cannot move a QP to ERR")?;
    (first.max(EARLY)..FIRST_SEND).try_for_each(receive)?;
    (FIRST_SEND..REQUESTS)
        .try_for_each(|id| qp.post_send(&[SendWr::new(id, Op::Send, Vec::new())]))?;
    let event = channel.event(end.patience)?;
    ensure!(event.is_some(), "a QP in ERR raised no event in {:?}", end.patience);

    let (mut receives, mut sends) = (first..FIRST_SEND, FIRST_SEND..REQUESTS);
    for _ in first..REQUESTS {
        let done = end.next(cq, "a request of a QP in ERR")?;
        let awaited = if done.id < FIRST_SEND { receives.next() } else { sends.next() };
        let is_flushed = (done.status, done.qp_num) == (IBV_WC_WR_FLUSH_ERR, qp.number());
        ensure!(is_flushed && awaited == Some(done.id), "wrong completion {done:x?}");
    }
    Ok(())
}
