//! The `ibv_wr_*` calls, as a transaction on a send queue.
//!
//! A request arrives in pieces, in any order, so it is drafted here and staged when the next one
//! starts. The first error sticks, and then nothing is posted.

use std::mem;

use qedr_hsi::{MAX_INLINE_ROCE, MAX_SGES};
use rdma_core_sys::verbs::ibv_sge;

use super::inline::Inline;
use super::request::{Opcode, Payload, Request, refuse};
use super::send::{Mark, Sender};
use crate::hw::shuffle::{Portable, Shuffle};
use crate::os::error::{self, Refusal};
use crate::os::heap::try_box;

/// What a send queue's lock guards.
#[repr(C)]
pub struct Poster {
    /// Only an extended QP has one. It is large, and would spread every QP over more pages.
    batch: Option<Box<Batch>>,
    pub sender: Sender,
}

impl Poster {
    pub(super) fn new(sender: Sender, is_extended: bool) -> error::Result<Self> {
        Ok(Self { batch: is_extended.then(|| try_box(Batch::default())).transpose()?, sender })
    }

    #[inline(always)]
    pub fn batch(&mut self) -> Option<(&mut Batch, &mut Sender)> {
        Some((self.batch.as_mut()?, &mut self.sender))
    }

    /// The QP is being reset, so the requests of an open batch must never reach the NIC.
    pub(super) fn lose_batch(&mut self) {
        if let Some((batch, sender)) = self.batch()
            && batch.progress != Progress::Empty
        {
            batch.fail(sender, Refusal::WrongState);
        }
    }
}

/// A request with its own copy of the payload, which the caller may reuse at once.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Draft {
    request: Request,
    length: Length,
    sges: [ibv_sge; MAX_SGES],
    bytes: [u8; MAX_INLINE_ROCE],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Length {
    OneSge,
    Sges(u16),
    Inline(u16),
}

/// One of the commonest requests: a write or a send, that is inline or has one SGE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub is_write: bool,
    pub is_inline: bool,
}

impl Default for Draft {
    fn default() -> Self {
        let (request, sges) = Default::default();
        Self { request, length: Length::Sges(0), sges, bytes: [0; MAX_INLINE_ROCE] }
    }
}

impl Draft {
    #[inline(always)]
    fn payload(&self) -> Payload<'_> {
        match self.length {
            Length::OneSge => self.one_sge(),
            Length::Sges(count) => Payload::Sges(self.sges.get(..count.into()).unwrap_or_default()),
            Length::Inline(bytes) => Payload::Inline(self.data(bytes)),
        }
    }

    #[inline(always)]
    fn one_sge(&self) -> Payload<'_> {
        Payload::Sges(&self.sges[..1])
    }

    #[inline(always)]
    fn data(&self, bytes: u16) -> Inline<'_> {
        Inline::new(self.bytes.get(..bytes.into()).unwrap_or(&self.bytes))
    }

    /// The request, which has this opcode. As a constant, that folds the encoder down.
    #[inline(always)]
    fn request_as(&self, opcode: Opcode) -> Request {
        Request { operation: self.request.operation.known_to_be(opcode), ..self.request }
    }

    #[inline(always)]
    fn shape(&self) -> Option<Shape> {
        let is_write = match self.request.operation.opcode {
            Opcode::Write => true,
            Opcode::Send => false,
            _ => return None,
        };
        match self.length {
            Length::OneSge => Some(Shape { is_write, is_inline: false }),
            Length::Inline(_) => Some(Shape { is_write, is_inline: true }),
            Length::Sges(_) => None,
        }
    }

    /// The request and its payload. A constant `shape` must be the draft's own.
    #[inline(always)]
    fn read(&self, shape: Option<Shape>) -> (Request, Payload<'_>) {
        let Some(Shape { is_write, is_inline }) = shape else {
            return (self.request, self.payload());
        };
        let request = self.request_as(if is_write { Opcode::Write } else { Opcode::Send });
        match (is_inline, self.length) {
            (false, _) => (request, self.one_sge()),
            (true, Length::Inline(bytes)) => (request, Payload::Inline(self.data(bytes))),
            (true, _) => (request, Payload::Inline(self.data(0))),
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
        self.length =
            if sges.len() == 1 { Length::OneSge } else { Length::Sges(sges.len() as u16) };
        Ok(())
    }

    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        pieces: impl Iterator<Item = Result<&'a [u8], Refusal>>,
    ) -> Result<(), Refusal> {
        self.length = Length::Inline(gather(&mut self.bytes, pieces)?.len() as u16);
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

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
enum Progress {
    #[default]
    Empty,
    /// The one request is a draft.
    Single,
    /// Requests are staged from `start` on, and the latest is a draft.
    List,
    Failed(Refusal),
}

#[derive(Default)]
#[repr(C)]
pub struct Batch {
    progress: Progress,
    latest: Draft,
    /// Where the queue ended before the first request was staged.
    start: Mark,
    /// The first request of a list, if that found the queue idle and so may get a burst.
    head: Option<Draft>,
}

impl Batch {
    /// Makes way for a request with `opcode`, if that takes no call: there is none before it, or
    /// one of a list that has the same opcode and one SGE. False if it did nothing.
    #[inline(always)]
    pub fn try_make_way(&mut self, sender: &mut Sender, opcode: Opcode) -> bool {
        if self.progress == Progress::List
            && self.latest.length == Length::OneSge
            && self.latest.request.operation.opcode == opcode
        {
            let request = self.latest.request_as(opcode);
            return sender.try_stage(&request, self.latest.one_sge(), Portable);
        }
        let is_first = self.progress == Progress::Empty;
        if is_first {
            self.progress = Progress::Single;
        }
        is_first
    }

    /// Makes way for another request, or for the end of a list. The queue's room is as it is now:
    /// the program may have polled since the batch started.
    #[inline(always)]
    pub fn stage_latest(&mut self, sender: &mut Sender, shuffle: impl Shuffle) {
        match self.progress {
            Progress::Empty => return self.progress = Progress::Single,
            Progress::Failed(_) => return,
            Progress::List => {}
            Progress::Single => {
                (self.progress, self.start) = (Progress::List, sender.mark());
                self.head = None;
                if sender.is_idle() {
                    self.head = Some(self.latest);
                }
            }
        }
        #[inline(always)]
        fn stage(
            draft: &Draft,
            shape: Option<Shape>,
            sender: &mut Sender,
            shuffle: impl Shuffle,
        ) -> Result<(), Refusal> {
            let (request, payload) = draft.read(shape);
            sender.staging().stage(&request, payload, shuffle)
        }
        let shaped = |is_write, is_inline| Some(Shape { is_write, is_inline });
        let outcome = match self.latest.shape() {
            Some(Shape { is_write: true, is_inline: false }) => {
                stage(&self.latest, shaped(true, false), sender, shuffle)
            }
            Some(Shape { is_write: true, is_inline: true }) => {
                stage(&self.latest, shaped(true, true), sender, shuffle)
            }
            Some(Shape { is_write: false, is_inline: true }) => {
                stage(&self.latest, shaped(false, true), sender, shuffle)
            }
            _ => stage(&self.latest, None, sender, shuffle),
        };
        if let Err(refusal) = outcome {
            self.fail(sender, refusal);
        }
    }

    /// Call [`stage_latest`](Self::stage_latest) first: this overwrites the draft.
    #[inline(always)]
    pub fn add(&mut self, request: Request) {
        (self.latest.request, self.latest.length) = (request, Length::Sges(0));
    }

    /// The request that was added last.
    #[inline(always)]
    pub fn draft(&mut self) -> Option<&mut Draft> {
        (self.progress != Progress::Empty).then_some(&mut self.latest)
    }

    /// Changes the request that was added last.
    #[inline(always)]
    pub fn edit(
        &mut self,
        sender: &mut Sender,
        change: impl FnOnce(&mut Draft) -> Result<(), Refusal>,
    ) {
        if let Err(refusal) = self.draft().ok_or(Refusal::OutOfOrder).and_then(change) {
            self.fail(sender, refusal);
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, sender: &mut Sender, refusal: Refusal) {
        if !matches!(self.progress, Progress::Failed(_)) {
            self.abort(sender);
            self.progress = Progress::Failed(refusal);
        }
    }

    pub fn abort(&mut self, sender: &mut Sender) {
        if mem::take(&mut self.progress) == Progress::List {
            sender.go_back_to(self.start);
        }
    }

    /// The shape of a batch's one request, if it is a common one.
    #[inline(always)]
    pub fn single_shape(&self) -> Option<Shape> {
        self.latest.shape().filter(|_| self.progress == Progress::Single)
    }

    /// Ends a batch that has this [`single_shape`](Self::single_shape), if that needs no call. False
    /// if it did nothing.
    #[inline(always)]
    pub fn try_complete(
        &mut self,
        shape: Shape,
        sender: &mut Sender,
        shuffle: impl Shuffle,
    ) -> bool {
        let (request, payload) = self.latest.read(Some(shape));
        let outcome = sender.post_single::<false>(&request, payload, shuffle);
        if outcome == Ok(true) {
            self.progress = Progress::Empty;
        }
        outcome == Ok(true)
    }

    /// Ends the batch, and posts all of it or nothing.
    #[inline(always)]
    pub fn complete(&mut self, sender: &mut Sender, shuffle: impl Shuffle) -> Result<(), Refusal> {
        if self.progress == Progress::List {
            self.stage_latest(sender, shuffle);
        }
        match mem::take(&mut self.progress) {
            Progress::Single => {
                let (request, payload) = self.latest.read(None);
                return sender.post_single::<true>(&request, payload, shuffle).map(drop);
            }
            Progress::List => match &self.head {
                Some(head) => sender.post_with_head(self.start, &head.request, head.payload()),
                None => sender.post_staged(),
            },
            Progress::Empty => {}
            Progress::Failed(refusal) => return refuse(refusal),
        }
        Ok(())
    }
}
