//! Lists of requests, which share one doorbell or one store of the producer counts.

use std::ops::Range;
use std::slice;

use anyhow::{Context, Result};
use qedr_client::QpConfig;

use super::lane::{self, Lane};
use crate::selftest::end::{End, Role};

const LENGTHS: [usize; 4] = [2, 3, 8, 19];
/// Their sum.
const COUNT: usize = 32;

fn lists(serials: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    LENGTHS.into_iter().scan(serials.start, |next, length| {
        *next += length;
        Some(*next - length..*next)
    })
}

pub fn receives(end: &End, role: Role) -> Result<()> {
    let lane = Lane::new(end, 0, COUNT)?;
    end.rounds(COUNT, |serials| {
        if role == Role::Sender {
            end.peer.meet()?;
            return lane.send_in_turn(end, serials);
        }
        for list in lists(serials.clone()) {
            lane.qp.post_recv(&Vec::from_iter(list.map(|serial| lane.receive(serial))))?;
        }
        end.peer.meet()?;
        lane.expect(end, role, serials)
    })
}

/// Each list finds the queue idle, so its first request is an EDPM or an LDPM.
pub fn sends(end: &End, role: Role) -> Result<()> {
    let lane = Lane::new(end, 0, COUNT)?;
    lane::stream(end, role, slice::from_ref(&lane), COUNT, |serials| {
        lists(serials).try_for_each(|list| {
            lane.qp.post_send(&Vec::from_iter(list.clone().map(|serial| lane.send(serial))))?;
            lane.expect(end, role, list)
        })
    })
}

/// The next round's lists are posted while this round's messages arrive, so that the NIC reads the
/// counts as they change. The SRQ is never empty, which the NIC would report as an error.
pub fn shared_receives(end: &End, role: Role) -> Result<()> {
    let depth = 2 * COUNT;
    let cq = end.create_cq(COUNT)?;
    let srq = end.pd.create_srq(depth as u32, 4).context("cannot create an SRQ")?;
    let config = QpConfig { srq: Some(srq.clone()), ..lane::rc_config(&cq, depth) };
    let qp = end.create_qp(&config)?;
    let lane = Lane::around(end, qp, &cq, 0, depth)?;
    let post = |serials| {
        lists(serials)
            .try_for_each(|list| srq.post(&Vec::from_iter(list.map(|serial| lane.receive(serial)))))
    };
    if role == Role::Receiver {
        post(0..COUNT)?;
    }
    end.rounds(COUNT, |serials| {
        end.peer.meet()?;
        if role == Role::Sender {
            return lane.send_in_turn(end, serials);
        }
        post(serials.end..serials.end + COUNT)?;
        lane.expect(end, role, serials)
    })
}
