//! What is measured.

#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    InlineSend(usize),
    InlineWrite(usize),
    Write(usize),
}

/// Too long for LDPM.
const LONG_WRITE: Message = Message::Write(16384);

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// One post on each of 32 idle QPs.
    PostIdle(Message),
    /// Lists of this length on one busy QP.
    PostBusy(Message, usize),
    PostReceives {
        list: usize,
    },
    PollSends {
        room: usize,
        signal_every: usize,
    },
    PollReceives {
        room: usize,
    },
    PollEmpty,
    /// `ibv_poll_cq`, between the caller's own `ibv_start_poll` and `ibv_end_poll`.
    PollInsidePoll,
    /// Posts and polls in turn on each of this many QPs.
    RoundRobin(Message, usize),
}

/// Where the stock provider lacks the interface, it runs the [`Variant::Classic`] case.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`.
    Extended,
    ThreadDomain,
    Srq,
    TwoThreads,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub work: Work,
    pub variant: Variant,
}

impl Case {
    /// Whether it counts in the geometric mean.
    pub fn is_headline(&self) -> bool {
        self.variant == Variant::Classic && !matches!(self.work, Work::RoundRobin(..))
    }

    pub fn is_edpm(&self) -> bool {
        matches!(self.work, Work::PostIdle(Message::InlineSend(_) | Message::InlineWrite(_)))
    }
}

pub fn all() -> Vec<Case> {
    use {Message::*, Variant::*, Work::*};
    let poll_sends = |room| PollSends { room, signal_every: 1 };
    let cases = [
        ("EDPM send, 8 B", Classic, PostIdle(InlineSend(8))),
        ("EDPM write, 64 B", Classic, PostIdle(InlineWrite(64))),
        ("EDPM send, 256 B", Classic, PostIdle(InlineSend(256))),
        ("LDPM write", Classic, PostIdle(Write(64))),
        ("Plain write", Classic, PostBusy(Write(64), 1)),
        ("Plain writes, lists of 16", Classic, PostBusy(Write(64), 16)),
        ("64 B inline sends, lists of 16", Classic, PostBusy(InlineSend(64), 16)),
        ("Receive", Classic, PostReceives { list: 1 }),
        ("Receives, lists of 16", Classic, PostReceives { list: 16 }),
        ("Poll sends, 1 at a time", Classic, poll_sends(1)),
        ("Poll sends, 16 at a time", Classic, poll_sends(16)),
        ("Poll sends, 1 in 16 signalled", Classic, PollSends { room: 16, signal_every: 16 }),
        ("Poll receives, 1 at a time", Classic, PollReceives { room: 1 }),
        ("Poll receives, 16 at a time", Classic, PollReceives { room: 16 }),
        ("Empty poll", Classic, PollEmpty),
        ("ibv_wr: EDPM write, 64 B", Extended, PostIdle(InlineWrite(64))),
        ("ibv_wr: LDPM write", Extended, PostIdle(Write(64))),
        ("ibv_wr: plain writes, batches of 16", Extended, PostBusy(Write(64), 16)),
        ("Extended CQ: sends, 1 at a time", Extended, poll_sends(1)),
        ("Extended CQ: receives, 16 at a time", Extended, PollReceives { room: 16 }),
        ("Extended CQ: a poll inside an open poll", Extended, PollInsidePoll),
        ("Thread domain: EDPM write, 64 B", ThreadDomain, PostIdle(InlineWrite(64))),
        ("Thread domain: plain write", ThreadDomain, PostBusy(Write(64), 1)),
        ("Thread domain: receive", ThreadDomain, PostReceives { list: 1 }),
        ("Thread domain: poll sends, 1 at a time", ThreadDomain, poll_sends(1)),
        ("SRQ: receive", Srq, PostReceives { list: 1 }),
        ("SRQ: receives, lists of 16", Srq, PostReceives { list: 16 }),
        ("SRQ: poll, 16 at a time", Srq, PollReceives { room: 16 }),
        ("Two threads: EDPM write, 64 B", TwoThreads, PostIdle(InlineWrite(64))),
        ("Two threads: plain writes, lists of 16", TwoThreads, PostBusy(Write(64), 16)),
        ("Post and poll, 1 QP", Classic, RoundRobin(LONG_WRITE, 1)),
        ("Post and poll, 64 QPs", Classic, RoundRobin(LONG_WRITE, 64)),
        ("Post and poll, 1,000 QPs", Classic, RoundRobin(LONG_WRITE, 1000)),
        ("Post and poll, 8,000 QPs", Classic, RoundRobin(LONG_WRITE, 8000)),
    ];
    cases.map(|(name, variant, work)| Case { name, work, variant }).into()
}

/// The cases with `filter` in their name, and their places in [`all`]. A filter that is a whole name
/// picks nothing else.
pub fn matching(filter: &str) -> Vec<(usize, Case)> {
    let filter = filter.to_lowercase();
    let mut cases = Vec::from_iter(all().into_iter().enumerate());
    cases.retain(|(_, case)| case.name.to_lowercase().contains(&filter));
    let whole = cases.iter().copied().find(|(_, case)| case.name.len() == filter.len());
    whole.map_or(cases, |case| vec![case])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_case_can_be_chosen_alone() {
        for (index, case) in all().into_iter().enumerate() {
            let chosen = Vec::from_iter(matching(case.name).into_iter().map(|(index, _)| index));
            assert_eq!(chosen, [index], "{}", case.name);
        }
    }
}
