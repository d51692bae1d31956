//! The `ibv_wr_*` calls, as a transaction on a send queue.
//!
//! A request arrives in pieces, in any order, so it is drafted here and staged when the next one
//! starts. The first error sticks, and then nothing is posted.

use qedr_hsi::{MAX_INLINE_ROCE, MAX_SGES, RdmaSqReqType};
use rdma_core_sys::verbs::ibv_sge;

use super::request::{Operation, Payload, Request, refuse};
use super::send::Posting;
use crate::dma::shuffle::Shuffle;
use crate::error::Refusal;
use crate::sync::Sharing;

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
        let (kind, remote) = (self.request.operation.kind, self.request.operation.remote);
        let (sge, data) = (Payload::Sges(&self.sges[..1]), Payload::Inline(self.data()));
        match (kind, self.is_inline, self.length) {
            (RdmaSqReqType::RDMA_WR, false, 1) => work(&request(Operation::write(remote)), sge),
            (RdmaSqReqType::RDMA_WR, true, _) => work(&request(Operation::write(remote)), data),
            (RdmaSqReqType::SEND, false, 1) => work(&request(Operation::send()), sge),
            (RdmaSqReqType::SEND, true, _) => work(&request(Operation::send()), data),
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
pub struct Batch<'a> {
    /// Present from start to end.
    posting: Option<Posting<'a>>,
    error: Option<Refusal>,
    requests: usize,
    /// The first is kept to the end, when it may go by DPM.
    first: Draft,
    later: Draft,
}

impl<'a> Batch<'a> {
    /// `posting` comes from `SendQueue::begin`, whose lock also guards this batch.
    #[inline(always)]
    pub fn start(&mut self, posting: Posting<'a>) {
        (self.posting, self.error, self.requests) = (Some(posting), None, 0);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests == 0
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
            if self.requests > 0 { change(self.latest()) } else { Err(Refusal::OutOfOrder) };
        if let Err(refusal) = outcome {
            self.fail(refusal);
        }
    }

    #[cold]
    fn fail(&mut self, refusal: Refusal) {
        self.error.get_or_insert(refusal);
    }

    #[inline(always)]
    fn latest(&mut self) -> &mut Draft {
        if self.requests > 1 { &mut self.later } else { &mut self.first }
    }

    #[inline(always)]
    pub fn stage_latest(&mut self, shuffle: impl Shuffle) {
        let draft = if self.requests > 1 { &self.later } else { &self.first };
        if let (Some(posting), None) = (&mut self.posting, self.error) {
            let outcome = draft.encode(
                #[inline(always)]
                |request, payload| posting.stage(request, payload, shuffle),
            );
            self.error = outcome.err();
        }
    }

    #[inline(always)]
    pub fn abort(&mut self) {
        self.posting = None;
    }

    /// Whether [`stage_latest`](Self::stage_latest) must come before [`complete`](Self::complete).
    #[inline(always)]
    pub fn is_list(&self) -> bool {
        self.requests > 1
    }

    /// Ends the batch, and posts all of it or nothing.
    #[inline(always)]
    pub fn complete(&mut self, shuffle: impl Shuffle, sharing: Sharing) -> Result<(), Refusal> {
        let first = &self.first;
        let outcome = match (&mut self.posting, self.error) {
            (None, _) => refuse(Refusal::OutOfOrder),
            (_, Some(refusal)) => refuse(refusal),
            (Some(posting), None) if self.requests == 1 => first.encode(
                #[inline(always)]
                |request, payload| posting.post_alone(request, payload, shuffle, sharing),
            ),
            (Some(posting), None) => {
                match posting.wants_head() {
                    true => posting.post_with_head(&first.request, first.payload()),
                    false => posting.post(),
                }
                Ok(())
            }
        };
        self.abort();
        outcome
    }
}
