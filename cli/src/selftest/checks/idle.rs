//! Bursts from a queue that the provider knows to be idle, though the program has not polled.

use anyhow::{Result, ensure};

use super::lane::Lane;
use crate::selftest::end::{End, Role};

/// The sends in a round.
pub const COUNT: usize = 32;

pub fn look_ahead(end: &End, role: Role) -> Result<()> {
    send_unpolled(end, role, COUNT)
}

pub fn added_signals(end: &End, role: Role) -> Result<()> {
    send_unpolled(end, role, 1)
}

/// Each send waits until the one before has arrived. The last `signalled` of a round ask for a
/// completion, and are polled when the round is over.
fn send_unpolled(end: &End, role: Role, signalled: usize) -> Result<()> {
    let lane = Lane::new(end, 0, COUNT)?;
    end.rounds(COUNT, |serials| {
        let signalled = serials.end - signalled..serials.end;
        for serial in serials {
            if role == Role::Sender {
                end.peer.meet()?;
                let send = lane.send(serial);
                let is_signalled = signalled.contains(&serial);
                lane.qp.post_send(&[if is_signalled { send } else { send.unsignalled() }])?;
            } else {
                lane.post_receives(serial..serial + 1)?;
                end.peer.meet()?;
                lane.expect(end, role, serial..serial + 1)?;
            }
        }
        if role == Role::Sender {
            lane.expect(end, role, signalled)?;
        }
        let extra = lane.cq.poll(1)?;
        ensure!(extra.is_empty(), "extra completion {extra:x?}");
        Ok(())
    })
}
