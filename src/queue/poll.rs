//! One poll's walk along the ring. CQEs that follow each other for one queue share a lookup.

use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};

use qedr_hsi::{
    RdmaCqeCommon, RdmaCqeFlags, RdmaCqeRequester, RdmaCqeResponder,
    RdmaCqeResponderStatusEnum as ReceiveStatus, RdmaCqeType,
};
use rdma_core_sys::verbs::{IBV_WC_SUCCESS, ibv_wc};
use zerocopy::transmute;

use super::decode::*;
use super::ledger::{Ledger, ReceiveEntry, SendEntry, SharedLedger};
use super::unlikely;
use crate::dma::{CqCursor, Cqe, Lookup};

/// A place in the ring and in the caller's array.
pub struct Poll<'a> {
    pub cursor: CqCursor<'a>,
    /// The CQ's count of consumed CQEs.
    pub consumed: u32,
    pub output: Output<'a>,
}

impl Poll<'_> {
    /// Decodes CQEs until there are no more, or there is no room. A CQE that needed more room than
    /// there was stays in the ring, and its ledger remembers where to resume.
    ///
    /// This ends within a lap: the NIC cannot write more before it is told of these.
    #[inline(always)]
    pub fn take_all(&mut self, queues: &Lookup<Queues>) {
        while let Some(cqe) = self.take_usual(queues) {
            if !self.take_other(cqe, queues) {
                break;
            }
        }
    }

    /// The same, but stops at a CQE that is not a success on a QP's own queue, and returns it.
    #[inline(always)]
    pub fn take_usual(&mut self, queues: &Lookup<Queues>) -> Option<Cqe> {
        let mut cqe = self.read()?;
        loop {
            cqe = if is_success(cqe, RdmaCqeType::REQUESTER)
                && let Some(ledger) = sender(queues, handle(cqe))
            {
                self.sends(cqe, ledger)?
            } else if is_success(cqe, RdmaCqeType::RESPONDER_RQ)
                && let Some(ledger) = receiver(queues, handle(cqe))
            {
                self.receives(cqe, ledger)?
            } else {
                return Some(cqe);
            };
        }
    }

    #[inline(always)]
    fn read(&self) -> Option<Cqe> {
        if self.output.0.is_empty() { None } else { self.cursor.read() }
    }

    #[inline(always)]
    fn step(&mut self) {
        self.cursor = self.cursor.next();
        self.consumed = self.consumed.wrapping_add(1);
    }

    /// Moves on to the next CQE. The run continues if that is a success of the same QP and kind.
    #[inline(always)]
    fn next_in_run(&mut self, qp: Handle, kind: RdmaCqeType) -> ControlFlow<Option<Cqe>, Cqe> {
        self.step();
        match self.read() {
            Some(next) if handle(next) == qp && is_success(next, kind) => Continue(next),
            other => Break(other),
        }
    }

    /// Takes a run of one QP's successful sends, and returns the CQE after it.
    #[inline(always)]
    fn sends(&mut self, mut cqe: Cqe, ledger: &Ledger<SendEntry>) -> Option<Cqe> {
        let (qp, entries, mut count) = (handle(cqe), ledger.entries(), ledger.completed());
        let next = loop {
            let requester: RdmaCqeRequester = transmute!(cqe);
            let end = requester.sq_cons.get();
            if is_outstanding(end, (ledger.posted(), count)) {
                count = report_sends(&entries, count, end, &mut self.output, |_| IBV_WC_SUCCESS);
                if count != end {
                    break None;
                }
            } else {
                unlikely();
            }
            match self.next_in_run(qp, RdmaCqeType::REQUESTER) {
                Continue(next) => cqe = next,
                Break(other) => break other,
            }
        };
        ledger.set_completed(count);
        next
    }

    /// The same for its successful receives.
    #[inline(always)]
    fn receives(&mut self, mut cqe: Cqe, ledger: &Ledger<ReceiveEntry>) -> Option<Cqe> {
        let (qp, entries, mut count) = (handle(cqe), ledger.entries(), ledger.completed());
        let next = loop {
            if count != ledger.posted() {
                let cqe = RdmaCqeResponder { status: ReceiveStatus::OK, ..transmute!(cqe) };
                report_receive(&cqe, &entries, count, &mut self.output);
                count = count.wrapping_add(1);
            } else {
                unlikely();
            }
            match self.next_in_run(qp, RdmaCqeType::RESPONDER_RQ) {
                Continue(next) => cqe = next,
                Break(other) => break other,
            }
        };
        ledger.set_completed(count);
        next
    }

    /// Takes an error, a stray or a run of an SRQ's CQEs. False if there was not room for it.
    #[inline(always)]
    fn take_other(&mut self, cqe: Cqe, queues: &Lookup<Queues>) -> bool {
        let output = &mut self.output;
        let is_done = match Source::of(cqe) {
            Source::Send(handle) => {
                sender(queues, handle).is_none_or(|sent| fail_sends(&transmute!(cqe), sent, output))
            }
            Source::Receive(handle) => receiver(queues, handle)
                .is_none_or(|posted| fail_receives(&transmute!(cqe), posted, output)),
            Source::Shared(handle) => match srq_user(queues, handle) {
                Some(user) => {
                    let decode =
                        |cqe: &RdmaCqeResponder| received(cqe, cqe.srq_wr_id.get(), user.qp_num);
                    self.shared_receives(cqe, &user.srq, decode);
                    return true;
                }
                None => true,
            },
            Source::Xrc(id) => match queues.get(|q| &q.xrc, id, xrc_key(id)) {
                Some(srq) => {
                    self.shared_receives(cqe, srq, received_by_xrc);
                    return true;
                }
                None => true,
            },
        };
        if is_done {
            self.step();
        }
        is_done
    }

    /// An SRQ has a poller for each CQ, so counting costs an atomic instruction. The run is decoded
    /// first and counted once, and what the SRQ never held is then left out.
    #[inline(always)]
    fn shared_receives(
        &mut self,
        first: Cqe,
        srq: &SharedLedger,
        decode: impl Fn(&RdmaCqeResponder) -> ibv_wc,
    ) {
        let free = mem::take(&mut self.output.0);
        let (mut next, mut decoded) = (Some(first), 0);
        for completion in &mut *free {
            let Some(cqe) = next.filter(|cqe| Source::of(*cqe) == Source::of(first)) else { break };
            completion.write(decode(&transmute!(cqe)));
            decoded += 1;
            self.step();
            next = self.cursor.read();
        }
        self.output.0 = free.get_mut(srq.complete(decoded) as usize..).unwrap_or_default();
    }
}

#[inline(always)]
fn handle(cqe: Cqe) -> Handle {
    let common: RdmaCqeCommon = transmute!(cqe);
    Handle(common.qp_handle.get())
}

/// The type and the status are neighbours, so this is one comparison.
#[inline(always)]
fn is_success(cqe: Cqe, kind: RdmaCqeType) -> bool {
    let common: RdmaCqeCommon = transmute!(cqe);
    let bits = |kind| RdmaCqeFlags::default().with_cqe_type(kind).bits();
    [bits(common.flags.cqe_type()), common.status] == [bits(kind), 0]
}
