//! The general way to consume CQEs: errors, strays, the backlog, and any that need a doorbell.

use qedr_hsi::{
    RdmaCqeRequester, RdmaCqeRequesterStatusEnum as SendStatus, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus,
};
use zerocopy::transmute;

use super::arming::Status;
use super::completion::{received, received_by_xrc};
use super::decode::Decoder;
use super::output::{Counted, NoRoom, Output};
use super::state::{CqShared, CqState};
use super::table::{Queue, QueueIndex, Row};
use crate::hw::cq_ring::{Cqe, Position};
use crate::os::cpu::atomic::Ordering::SeqCst;
use crate::os::cpu::atomic::fence;
use crate::queue::ledger::{Counts, Polled};

/// On drop it tells the NIC what it consumed, and only then gives posters their slots back. Any
/// sooner, a new request's CQE could find the CQ full.
pub struct SlowPoll<'a> {
    cq: &'a CqShared,
    state: &'a mut CqState,
    head: Position,
    /// The first of a list of rows whose counts are withheld until then.
    withheld: Option<QueueIndex>,
}

/// Why [`SlowPoll::set_aside`] stopped.
#[derive(PartialEq, Eq)]
pub enum SetAside {
    Done,
    Paused,
    NeedsRoom,
}

impl<'a> SlowPoll<'a> {
    pub fn new(cq: &'a CqShared, state: &'a mut CqState) -> Self {
        Self { cq, state, head: cq.ring.head(), withheld: None }
    }

    /// Whether a fast poll could go on from here.
    pub fn may_hurry(&self) -> bool {
        self.cq.slack > 0 && self.state.backlog.is_empty() && !self.cq.arming().wants_evidence()
    }

    /// Takes the oldest CQE. False if there is none, or it is not used up: see [`Decoder`].
    pub fn step<const ANY: bool>(&mut self, output: &mut dyn Output) -> bool {
        if let Some(cqe) = self.state.backlog.front() {
            let is_used_up = self.decode::<ANY>(cqe, output);
            if is_used_up && let Some((_, row)) = self.state.table.find(cqe) {
                self.state.backlog.pop_front(&mut row.backlog);
            }
            return is_used_up;
        }
        let Some(slot) = self.cq.ring.written(self.head) else { return false };
        let is_used_up = self.decode::<ANY>(slot.read(), output);
        self.head = self.cq.ring.advance(self.head, is_used_up.into());
        is_used_up
    }

    /// Takes the oldest CQE if it is an added signal's, or of a queue that is gone.
    pub fn skip(&mut self) -> bool {
        self.step::<false>(&mut NoRoom)
    }

    /// Takes up to `most` CQEs from the ring before `end`, and keeps in the backlog those that a
    /// poll may want.
    pub fn set_aside(&mut self, end: Position, most: u32) -> SetAside {
        for _ in 0..most {
            if self.head >= end {
                return SetAside::Done;
            }
            if self.state.backlog.is_empty() && self.skip() {
                continue;
            }
            let Some(slot) = self.cq.ring.written(self.head) else { return SetAside::Done };
            let cqe = slot.read();
            match self.state.table.find(cqe) {
                Some((_, Row { queue: Queue::LeavingSrq(_), .. })) | None => {
                    self.decode::<false>(cqe, &mut NoRoom);
                }
                Some((_, row)) => {
                    if self.state.backlog.push_back(cqe, &mut row.backlog).is_none() {
                        return SetAside::NeedsRoom;
                    }
                }
            }
            self.head = self.cq.ring.advance(self.head, 1);
        }
        SetAside::Paused
    }

    fn decode<const ANY: bool>(&mut self, cqe: Cqe, output: &mut dyn Output) -> bool {
        let output = &mut Counted(output, &mut self.state.tally);
        let Some((index, row)) = self.state.table.find(cqe) else { return true };
        if row.hides_flush && is_flush(cqe, &row.queue) {
            return true;
        }
        if !std::mem::replace(&mut row.is_withheld, true) {
            row.withheld.copy_from(counts(&row.queue).map_or(&Polled::default(), |it| &it.polled));
            row.next_withheld = self.withheld.replace(index);
        }
        let Row { queue, withheld, qp_num, .. } = &*row;
        let (is_used_up, finished) = match queue {
            Queue::Send(ledger) => {
                let mut sends = Decoder::for_sends(ledger, withheld, *qp_num);
                (sends.decode::<ANY>(transmute!(cqe), output), sends.finished())
            }
            Queue::Receive(ledger) => {
                let mut receives = Decoder::for_receives(ledger, withheld, *qp_num);
                (receives.decode::<ANY>(transmute!(cqe), output), receives.finished())
            }
            Queue::Srq(_) | Queue::LeavingSrq(_) | Queue::None => {
                return take_shared_receive::<ANY>(index, row, transmute!(cqe), output);
            }
        };
        let arming = self.cq.arming();
        if arming.wants_evidence() && !self.cq.stock_doorbells && is_spent(arming, row, finished) {
            self.cq.with_doorbell(|doorbell| doorbell.arming.spend(arming));
        }
        is_used_up
    }
}

impl Drop for SlowPoll<'_> {
    fn drop(&mut self) {
        self.cq.ring.set_head(self.head, !self.state.backlog.is_empty());
        self.state.report(self.cq);
        while let Some(row) = self.withheld.and_then(|index| self.state.table.row(index)) {
            if let Queue::Srq(srq) | Queue::LeavingSrq(srq) = &row.queue {
                srq.complete(row.withheld.sw_cons.get().into());
            }
            counts(&row.queue).inspect(|counts| counts.polled.copy_from(&row.withheld));
            (row.is_withheld, self.withheld) = (false, row.next_withheld);
        }
    }
}

fn counts(queue: &Queue) -> Option<&Counts> {
    match queue {
        Queue::Send(ledger) => Some(ledger),
        Queue::Receive(ledger) => Some(ledger),
        Queue::Srq(_) | Queue::LeavingSrq(_) | Queue::None => None,
    }
}

fn is_flush(cqe: Cqe, queue: &Queue) -> bool {
    let (sent, received): (RdmaCqeRequester, RdmaCqeResponder) = (transmute!(cqe), transmute!(cqe));
    match queue {
        Queue::Send(_) => sent.status == SendStatus::WORK_REQUEST_FLUSHED_ERR,
        _ => received.status == ReceiveStatus::WORK_REQUEST_FLUSHED_ERR,
    }
}

fn take_shared_receive<const ANY: bool>(
    index: QueueIndex,
    row: &Row,
    cqe: RdmaCqeResponder,
    output: &mut impl Output,
) -> bool {
    let (Queue::Srq(srq) | Queue::LeavingSrq(srq)) = &row.queue else { return true };
    let (taken, is_wanted) = (row.withheld.sw_cons.get(), matches!(row.queue, Queue::Srq(_)));
    if u32::from(taken) >= srq.outstanding() {
        return ANY || !is_wanted;
    }
    let completion = match index {
        QueueIndex::Qp(_) => received(&cqe, cqe.srq_wr_id.get(), row.qp_num),
        QueueIndex::XrcSrq(_) => received_by_xrc(&cqe),
    };
    let is_used_up = !is_wanted || output.push(completion);
    row.withheld.sw_cons.set(taken + u16::from(is_used_up));
    is_used_up
}

/// Whether a `finished` request was posted after the arming, which must then have fired. The first
/// CQE of a queue after the arming only notes how many requests might be older.
fn is_spent(arming: Status, row: &mut Row, finished: u16) -> bool {
    if row.witness.0 != arming {
        // The arming's doorbell came before its status, and a post's comes after its count. With
        // the fence, a post that this load misses rings after the arming did.
        fence(SeqCst);
        row.witness = (arming, counts(&row.queue).map_or(0, |counts| counts.posted.get()));
    }
    finished.wrapping_sub(row.witness.1).cast_signed() > 0
}
