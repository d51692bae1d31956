//! CQs that are polled while they are armed. No wake-up may be lost, though the provider does not
//! repeat the arming after each poll as stock does.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qedr_client::Channel;
use qedr_client::sys::IBV_SEND_SOLICITED;

use super::lane::Lane;
use crate::selftest::end::{End, Role};

/// Messages that are outstanding at once.
const BATCH: usize = 16;
/// With its spare slots, a ring of 256.
const DEPTH: usize = 96;
const MORE_THAN_A_RING: usize = 320;

/// A lane whose CQ has a channel.
struct Watched<'a> {
    end: &'a End<'a>,
    role: Role,
    lane: Lane,
    channel: Channel,
    sent: usize,
}

impl<'a> Watched<'a> {
    fn new(end: &'a End<'a>, role: Role) -> Result<Self> {
        let (channel, cq) = end.create_cq_with_channel(DEPTH)?;
        Ok(Self { end, role, lane: Lane::on(end, &end.pd, &cq, 0, BATCH)?, channel, sent: 0 })
    }

    /// Posts messages and their receives. Only the sender polls, and only with `sender_polls`.
    fn post(&mut self, count: usize, flags: u32, sender_polls: bool) -> Result<Range<usize>> {
        let Self { end, role, lane, sent, .. } = self;
        let serials = *sent..*sent + count;
        *sent += count;
        if *role == Role::Receiver {
            lane.post_receives(serials.clone())?;
        }
        end.peer.meet()?;
        if *role == Role::Sender {
            serials.clone().try_for_each(|it| lane.qp.post_send(&[lane.send(it).with(flags)]))?;
            if sender_polls {
                lane.expect(end, *role, serials.clone())?;
            }
        }
        Ok(serials)
    }

    /// Both ends poll each message, and read no event.
    fn exchange(&mut self, count: usize) -> Result<()> {
        (0..count).step_by(BATCH).try_for_each(|done| {
            let serials = self.post(BATCH.min(count - done), 0, false)?;
            self.lane.expect(self.end, self.role, serials)
        })
    }

    fn await_event(&self, arming: &str) -> Result<()> {
        let patience = self.end.patience;
        let event = self.channel.event(patience).context("cannot read an event")?;
        ensure!(event.is_some(), "{arming} raised no event in {patience:?}");
        Ok(())
    }

    fn discard_events(&self) -> Result<()> {
        while self.channel.event(Duration::ZERO)?.is_some() {}
        Ok(())
    }
}

/// The receiver arms its CQ, polls entries that raise no event, and then sleeps. Those are either
/// a few that came before the arming, or more than a ring of unsolicited ones.
pub fn polled_while_armed(end: &End, role: Role) -> Result<()> {
    let mut watched = Watched::new(end, role)?;
    let is_receiver = role == Role::Receiver;
    end.rounds(1, |round| {
        let solicited_only = round.start % 2 == 1;
        for waiting in 1..=4 {
            let serials = watched.post(waiting, 0, true)?;
            end.peer.meet()?;
            if is_receiver {
                watched.discard_events()?;
                watched.lane.cq.arm(solicited_only)?;
                watched.lane.expect(end, role, serials)?;
            }
            if solicited_only && waiting == 4 {
                watched.exchange(MORE_THAN_A_RING)?;
            }
            let last = watched.post(1, IBV_SEND_SOLICITED, true)?;
            if is_receiver {
                watched.await_event("a CQ that was polled after its arming")?;
                watched.lane.expect(end, role, last)?;
            }
        }
        end.ensure_no_overflow()
    })
}

/// Each end arms its CQ once, and polls for more than a ring with the event unread, as UCX does.
/// That event must be there, and so must the next arming's, whichever of the two is read first.
pub fn spent(end: &End, role: Role) -> Result<()> {
    let mut watched = Watched::new(end, role)?;
    end.rounds(1, |round| {
        let reads_before_arming = round.start % 2 == 0;
        watched.discard_events()?;
        watched.lane.cq.arm(false)?;
        watched.exchange(MORE_THAN_A_RING)?;
        if reads_before_arming {
            watched.await_event("the first arming")?;
            watched.discard_events()?;
        }
        watched.lane.cq.arm(false)?;
        let last = watched.post(1, 0, false)?;
        if !reads_before_arming {
            watched.await_event("the first arming")?;
        }
        watched.await_event("an arming after a spent one")?;
        watched.lane.expect(end, role, last)?;
        end.ensure_no_overflow()
    })
}
