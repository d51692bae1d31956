//! Many QPs on one CQ, and XRC.

use anyhow::{Context, Result};
use qedr_client::QpConfig;
use qedr_client::sys::IBV_QPT_XRC_SEND;

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role};

/// Each QP is idle when its turn comes, so every request is a burst, with no wait between them.
fn burst_on_each(end: &End, role: Role, lanes: &[Lane], count: usize) -> Result<()> {
    lane::stream(end, role, lanes, count, |mut serials| {
        serials.try_for_each(|serial| {
            let sends: Vec<_> = lanes.iter().map(|lane| [lane.send(serial)]).collect();
            lanes.iter().zip(&sends).try_for_each(|(lane, send)| lane.qp.post_send(send))?;
            lane::expect_all(end, role, lanes, serial..serial + 1)
        })
    })
}

/// No program can make the doorbell FIFO overflow at will, so this does what it can to.
pub fn recovery(end: &End, role: Role) -> Result<()> {
    const QPS: usize = 16;
    const EACH: usize = 6;
    let cq = end.create_cq(QPS * EACH)?;
    let lanes = (0..QPS).map(|index| Lane::on(end, &end.pd, &cq, index, EACH));
    burst_on_each(end, role, &lanes.collect::<Result<Vec<_>>>()?, EACH)
}

/// Later QPs take the places of earlier ones, so both halves of the handle vary.
pub fn handles(end: &End, role: Role) -> Result<()> {
    const GENERATIONS: usize = 3;
    const QPS: usize = 3;
    const EACH: usize = 3;
    let cq = end.create_cq(QPS * EACH)?;
    (0..GENERATIONS).try_for_each(|generation| {
        let lanes = (0..QPS).map(|at| Lane::on(end, &end.pd, &cq, generation * QPS + at, EACH));
        burst_on_each(end, role, &lanes.collect::<Result<Vec<_>>>()?, EACH)
    })
}

pub fn xrc_inline(end: &End, role: Role) -> Result<()> {
    const COUNT: usize = 16;
    let cq = end.create_cq(COUNT)?;
    if role == Role::Sender {
        let config = QpConfig { kind: IBV_QPT_XRC_SEND, ..lane::rc_config(&cq, COUNT) };
        // On stock its number is lost unless it reaches RTS, so the other end must be ready first.
        end.peer.meet()?;
        let lane = Lane::around(end, end.create_qp(&config)?, &cq, 0, COUNT)?;
        let srq = end.peer.swap(Ok(()))?;
        return lane::stream(end, role, &[], COUNT, |mut serials| {
            serials.try_for_each(|serial| {
                let send = lane.registered_send(serial).to_srq(srq);
                // Stock would give the NIC a malformed burst.
                lane.qp.post_send(&[if end.is_on_our_provider() {
                    send.inline()
                } else {
                    send
                }])?;
                lane.expect(end, role, serial..serial + 1)
            })
        });
    }
    let domain = end.pd.context().open_xrcd(None).context("cannot open an XRC domain")?;
    let srq = domain.create_srq(&end.pd, &cq, 2 * COUNT as u32, 4);
    let srq = srq.context("cannot create an XRC SRQ")?;
    let qp = end.in_init(domain.create_qp())?;
    end.peer.meet()?;
    let lane = Lane::around(end, qp, &cq, 0, COUNT)?;
    end.peer.swap::<()>(srq.number().map_err(Into::into))?;
    end.rounds(COUNT, |serials| {
        serials.clone().try_for_each(|serial| srq.post(&[lane.receive(serial)]))?;
        end.peer.meet()?;
        lane.expect(end, role, serials)
    })
}
