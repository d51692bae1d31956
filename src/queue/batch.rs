//! The `ibv_wr_*` calls, as a transaction on a send queue.
//!
//! A request arrives in pieces, in any order, so it is drafted here and staged when the next one
//! starts. The first error sticks, and then nothing is posted.

use qedr_hsi::{MAX_INLINE_ROCE, MAX_SGES};
use rdma_core_sys::verbs::ibv_sge;

use super::request::{Opcode, Operation, Payload, Request, refuse};
use super::send::{Mark, Sender};
use crate::error::Refusal;
use crate::hw::shuffle::Shuffle;

/// A request with its own copy of the payload, which the caller may reuse at once.
pub struct Draft {
    request: Request,
    is_inline: bool,
    /// SGEs, or bytes.
    length: usize,
    sges: [ibv_sge; MAX_SGES],
    bytes: [u8; MAX_INLINE_ROCE],
}

impl Default for Draft {
    fn default() -> Self {
        let (request, sges) = Default::default();
        Self { request, is_inline: false, length: 0, sges, bytes: [0; MAX_INLINE_ROCE] }
    }
}

impl Draft {
    #[inline(always)]
    fn data(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or(&self.bytes)
    }

    #[inline(always)]
    fn payload(&self) -> Payload<'_> {
        match self.is_inline {
            true => Payload::Inline(self.data()),
            false => Payload::Sges(self.sges.get(..self.length).unwrap_or_default()),
        }
    }

    /// Gives `work` the request. The commonest shapes are constants, which fold the encoder down.
    #[inline(always)]
    fn encode<R>(&self, mut work: impl FnMut(&Request, Payload) -> R) -> R {
        let Request { wr_id, flags, remote_srq, .. } = self.request;
        let request = |operation| Request { wr_id, operation, flags, remote_srq };
        let (opcode, remote) = (self.request.operation.opcode, self.request.operation.remote);
        let (sge, data) = (Payload::Sges(&self.sges[..1]), Payload::Inline(self.data()));
        match (opcode, self.is_inline, self.length) {
            (Opcode::Write, false, 1) => work(&request(Operation::write(remote)), sge),
            (Opcode::Write, true, _) => work(&request(Operation::write(remote)), data),
            (Opcode::Send, false, 1) => work(&request(Operation::send()), sge),
            (Opcode::Send, true, _) => work(&request(Operation::send()), data),
            _ => work(&self.request, self.payload()),
        }
    }

    #[inline(always)]
    pub fn set_remote_srq(&mut self, number: u32) {
        self.request.remote_srq = number;
    }

    #[inline(always)]
    pub fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        for (ours, theirs) in self.sges.iter_mut().zip(sges) {
            *ours = *theirs;
        }
        (self.is_inline, self.length) = (false, sges.len());
        Ok(())
    }

    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        pieces: impl Iterator<Item = Result<&'a [u8], Refusal>>,
    ) -> Result<(), Refusal> {
        (self.is_inline, self.length) = (true, gather(&mut self.bytes, pieces)?.len());
        Ok(())
    }
}

/// Joins `pieces` in `buffer`.
#[inline(always)]
pub fn gather<'a, 'b>(
    buffer: &'a mut [u8; MAX_INLINE_ROCE],
    pieces: impl Iterator<Item = Result<&'b [u8], Refusal>>,
) -> Result<&'a [u8], Refusal> {
    let mut length = 0;
    for piece in pieces {
        let piece = piece?;
        let room = buffer.get_mut(length..).and_then(|rest| rest.get_mut(..piece.len()));
        room.ok_or(Refusal::InlineTooLong)?.copy_from_slice(piece);
        length += piece.len();
    }
    Ok(buffer.get(..length).unwrap_or_default())
}

#[derive(Default)]
pub struct Batch {
    requests: usize,
    error: Option<Refusal>,
    /// Where the queue ended, once a request has been staged.
    start: Option<Mark>,
    /// The first is kept to the end, when it may go by DPM.
    first: Draft,
    later: Draft,
}

impl Batch {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests == 0
    }

    /// Whether [`stage_latest`](Self::stage_latest) must come before [`complete`](Self::complete).
    #[inline(always)]
    pub fn is_list(&self) -> bool {
        self.requests > 1
    }

    /// The request before this one, if any, must have been staged.
    #[inline(always)]
    pub fn add(&mut self, request: Request) {
        self.requests += 1;
        let draft = self.latest();
        (draft.request, draft.is_inline, draft.length) = (request, false, 0);
    }

    /// Changes the request that was added last.
    #[inline(always)]
    pub fn edit(&mut self, change: impl FnOnce(&mut Draft) -> Result<(), Refusal>) {
        let outcome =
            if self.requests > 0 { change(self.latest()) } else { refuse(Refusal::OutOfOrder) };
        if let Err(refusal) = outcome {
            self.fail(refusal);
        }
    }

    #[inline(always)]
    pub fn fail(&mut self, refusal: Refusal) {
        self.error.get_or_insert(refusal);
    }

    #[inline(always)]
    fn latest(&mut self) -> &mut Draft {
        if self.requests > 1 { &mut self.later } else { &mut self.first }
    }

    /// The queue's room is as it is now: the program may have polled since the batch started.
    #[inline(always)]
    pub fn stage_latest(&mut self, sender: &mut Sender, shuffle: impl Shuffle) {
        if self.error.is_none() {
            self.start.get_or_insert_with(|| sender.mark());
            let draft = if self.requests > 1 { &self.later } else { &self.first };
            let outcome = draft.encode(
                #[inline(always)]
                |request, payload| sender.staging().stage(request, payload, shuffle),
            );
            self.error = outcome.err();
        }
    }

    /// The QP was reset, and its ring with it.
    pub(super) fn lose_requests(&mut self) {
        self.start = None;
        if !self.is_empty() {
            self.fail(Refusal::WrongState);
        }
    }

    pub fn abort(&mut self, sender: &mut Sender) {
        if let Some(start) = self.start.take() {
            sender.go_back_to(start);
        }
        (self.requests, self.error) = (0, None);
    }

    /// Ends the batch, and posts all of it or nothing.
    #[inline(always)]
    pub fn complete(&mut self, sender: &mut Sender, shuffle: impl Shuffle) -> Result<(), Refusal> {
        if let Some(refusal) = self.error {
            self.abort(sender);
            return refuse(refusal);
        }
        if std::mem::take(&mut self.requests) == 1 {
            return self.first.encode(
                #[inline(always)]
                |request, payload| sender.post_alone(request, payload, shuffle),
            );
        }
        match self.start.take() {
            Some(start) if sender.wants_head() => {
                sender.post_with_head(start, &self.first.request, self.first.payload());
            }
            _ => sender.post_staged(),
        }
        Ok(())
    }
}
