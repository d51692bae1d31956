//! CQs whose consumer count the NIC learns late, or without a poll.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use qedr_client::sys::{IBV_QPS_ERR, IBV_QPS_RESET, IBV_SEND_SOLICITED};

use super::lane::Lane;
use crate::selftest::end::{End, Role, SPARE_CQES};

/// Keeps the receiver's CQ full: a completion is polled, and its place is taken at once.
pub fn full(end: &End, role: Role) -> Result<()> {
    /// As many entries as `--quirk eager-cq-overflow` leaves of a ring of one page or two.
    const DEPTH: usize = 63;
    let cq = match role {
        Role::Sender => end.create_cq(1)?,
        Role::Receiver => end.pd.context().create_cq(DEPTH as u32).context("cannot create a CQ")?,
    };
    let lane = Lane::on(end, &end.pd, &cq, 0, DEPTH)?;
    let deliver = |serials| {
        if role == Role::Sender {
            end.peer.meet()?;
            lane.send_in_turn(end, serials)?;
        } else {
            lane.post_receives(serials)?;
            end.peer.meet()?;
        }
        end.peer.meet()
    };
    deliver(0..DEPTH)?;
    end.rounds(DEPTH, |mut serials| {
        serials.try_for_each(|serial| {
            if role == Role::Receiver {
                end.ensure_no_overflow()?;
                lane.expect(end, role, serial..serial + 1)?;
            }
            deliver(serial + DEPTH..serial + DEPTH + 1)
        })
    })?;
    end.ensure_no_overflow()
}

/// Arms the receiver's CQ after 0 to 7 polls that rang no doorbell, in each of the two ways.
pub fn armed(end: &End, role: Role) -> Result<()> {
    const MOST_POLLS: usize = 8;
    let (channel, cq) = end.create_cq_with_channel(MOST_POLLS + SPARE_CQES)?;
    let lane = Lane::on(end, &end.pd, &cq, 0, MOST_POLLS)?;
    let mut next = 0;
    end.rounds(MOST_POLLS, |mut steps| {
        steps.try_for_each(|step| {
            let (unarmed, last) = (next..next + step % MOST_POLLS, next + step % MOST_POLLS);
            let solicited_only = step / MOST_POLLS % 2 == 1;
            next = last + 1;
            if role == Role::Sender {
                end.peer.meet()?;
                lane.send_in_turn(end, unarmed)?;
                end.peer.meet()?;
                let flags = if solicited_only { IBV_SEND_SOLICITED } else { 0 };
                lane.qp.post_send(&[lane.send(last).with(flags)])?;
            } else {
                lane.post_receives(unarmed.start..next)?;
                end.peer.meet()?;
                lane.expect(end, role, unarmed)?;
                lane.cq.arm(solicited_only)?;
                end.peer.meet()?;
                let event = channel.event(end.patience)?;
                ensure!(event.is_some(), "an armed CQ raised no event in {:?}", end.patience);
            }
            lane.expect(end, role, last..next)
        })
    })
}

/// Ends one QP after another with its CQEs unpolled, until they add up to more than the ring holds.
/// Another QP's CQEs lie among them, and are polled last.
pub fn destroyed_qp(end: &End, role: Role) -> Result<()> {
    const QPS: usize = 13;
    const EACH: usize = 32;
    // Stock follows a freed pointer from such a CQE, so elsewhere they are polled first.
    let polls_first = role == Role::Receiver || !end.is_on_our_provider();
    // A ring of at most 384 slots, of which at most 45 wait to be polled.
    let cq = end.pd.context().create_cq(160).context("cannot create a CQ")?;
    let survivor = Lane::on(end, &end.pd, &cq, 0, QPS)?;
    let deliver = |lane: &Lane, serials: Range<usize>| {
        if role == Role::Sender {
            end.peer.meet()?;
            serials.clone().try_for_each(|serial| lane.qp.post_send(&[lane.send(serial)]))?;
        } else {
            lane.post_receives(serials.clone())?;
            end.peer.meet()?;
        }
        end.peer.agree(if polls_first { lane.expect(end, role, serials) } else { Ok(()) })
    };
    for turn in 0..QPS {
        let doomed = Lane::on(end, &end.pd, &cq, 1 + turn, EACH)?;
        deliver(&doomed, 0..EACH / 2)?;
        deliver(&survivor, turn..turn + 1)?;
        deliver(&doomed, EACH / 2..EACH)?;
        if turn % 2 == 1 {
            // Stock takes RESET only from ERR.
            let mut states = [IBV_QPS_ERR, IBV_QPS_RESET].into_iter();
            states.try_for_each(|state| doomed.qp.move_to(state)).context("cannot reset a QP")?;
        }
    }
    if !polls_first {
        survivor.expect(end, role, 0..QPS)?;
    }
    ensure!(cq.poll(1)?.is_empty(), "a destroyed QP's completion was reported");
    end.peer.agree(end.ensure_no_overflow())
}
