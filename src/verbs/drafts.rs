//! The requests of an open batch.
//!
//! Each arrives in pieces, over several calls. So it is first *drafted*, as the `ibv_send_wr` that
//! `ibv_post_send` would have been given. From there on it takes that verb's way to the ring.

use std::cell::UnsafeCell;
use std::ptr::null_mut;

use qedr_hsi::MAX_SGES;
use rdma_core_sys::verbs::*;

use super::inline_data::{Buffer, InlineAll, gather};
use super::send_list::{post_staged, stage_list};
use super::work_request::{SendWr, takes_inline_data};
use crate::os::error::{self, Refusal};
use crate::queue::list::ListStart;
use crate::queue::request::refuse;
use crate::queue::send::SendQueue;

/// A longer batch is staged in the ring, a part at a time.
const USUAL_DRAFTS: usize = 10;

/// An extended QP's drafts. They belong to whoever has the batch open, so they need no lock.
pub struct Batch(pub(super) UnsafeCell<Drafts>);

impl Batch {
    /// With `QEDR_RS_INLINE`, to stage a request is to read its buffer, which the program need not fill
    /// until it completes the batch. So there are then drafts for any batch that the queue can hold.
    pub fn new(depth: u16, inlines_all: bool) -> error::Result<Self> {
        let count = if inlines_all { USUAL_DRAFTS + usize::from(depth) } else { USUAL_DRAFTS };
        Drafts::new(count).map(UnsafeCell::new).map(Self)
    }
}

/// A request with its own copy of the SGEs or the data, as the program may reuse its own at once.
#[repr(C)]
pub struct Draft {
    sges: [ibv_sge; MAX_SGES],
    /// How often the QP had been reset when this was drafted.
    resets: u32,
    pub wr: ibv_send_wr,
    data: Buffer,
}

impl Draft {
    #[inline(always)]
    pub fn set_sges(&mut self, sges: &[ibv_sge]) -> Result<(), Refusal> {
        if sges.len() > MAX_SGES {
            return refuse(Refusal::SgeCount);
        }
        self.sges.iter_mut().zip(sges).for_each(|(ours, theirs)| *ours = *theirs);
        self.wr.num_sge = sges.len() as _;
        self.wr.send_flags &= !IBV_SEND_INLINE;
        Ok(())
    }

    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        pieces: impl Iterator<Item = Result<&'a [u8], Refusal>>,
    ) -> Result<(), Refusal> {
        if !takes_inline_data(self.wr.opcode) {
            return refuse(Refusal::InlineNotAllowed);
        }
        self.sges[0].length = gather(&mut self.data, pieces)?.len() as u32;
        self.wr.num_sge = 1;
        self.wr.send_flags |= IBV_SEND_INLINE;
        Ok(())
    }
}

/// What a batch needs of its QP to write to the ring.
pub struct Target<'a> {
    pub queue: &'a mut SendQueue,
    pub resets: u32,
    pub inline_all: &'a Option<InlineAll>,
}

#[repr(C)]
pub struct Drafts {
    in_use: usize,
    /// The first error sticks, and then nothing is posted.
    refusal: Option<Refusal>,
    /// Set once some requests are in the ring. The first draft stays, as it may get a burst.
    staged_from: Option<ListStart>,
    drafts: Vec<Draft>,
}

impl Drafts {
    fn new(count: usize) -> error::Result<Self> {
        let mut drafts = Vec::new();
        drafts.try_reserve_exact(count)?;
        drafts.resize_with(count, || {
            let (sges, wr) = Default::default();
            Draft { sges, resets: 0, wr, data: Buffer::uninit() }
        });
        Ok(Self { in_use: 0, refusal: None, staged_from: None, drafts })
    }

    #[inline(always)]
    pub fn start(&mut self) {
        (self.in_use, self.refusal, self.staged_from) = (0, None, None);
    }

    /// Starts a request with no data. If the drafts are then [full](Self::is_full), the caller must
    /// [`make_room`](Self::make_room) before anything else.
    #[inline(always)]
    pub fn add(
        &mut self,
        opcode: ibv_wr_opcode,
        wr_id: u64,
        flags: u32,
        resets: u32,
    ) -> Option<&mut ibv_send_wr> {
        let Draft { wr, resets: drafted_at, .. } = self.drafts.get_mut(self.in_use)?;
        (wr.wr_id, wr.opcode, wr.num_sge) = (wr_id, opcode, 0);
        (wr.send_flags, wr.qp_type.xrc.remote_srqn) = (flags & !IBV_SEND_INLINE, 0);
        (*drafted_at, self.in_use) = (resets, self.in_use + 1);
        Some(wr)
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.in_use >= self.drafts.len()
    }

    /// The request that was added last.
    #[inline(always)]
    pub fn latest(&mut self) -> Result<&mut Draft, Refusal> {
        self.drafts.get_mut(self.in_use.wrapping_sub(1)).ok_or(Refusal::OutOfOrder)
    }

    /// Stages all but the latest draft, which has no data yet, and moves that to the front.
    pub fn make_room(&mut self, target: Option<Target>) {
        self.stage(target, self.drafts.len() - 1);
        if let [_, second, .., last] = &mut self.drafts[..] {
            (second.wr, self.in_use) = (last.wr, 2);
        }
    }

    /// Fails the batch at its latest request, unless an earlier one is refused.
    pub fn fail(&mut self, target: Option<Target>, refusal: Refusal) {
        self.stage(target, self.in_use.saturating_sub(1));
        self.refusal.get_or_insert(refusal);
    }

    /// The batch's request, if it has just one. That is then posted as any lone request is.
    #[inline(always)]
    pub fn lone_request(&mut self, resets: u32) -> Option<&SendWr> {
        let is_lone = self.in_use == 1 && self.refusal.is_none() && self.is_current(resets);
        is_lone.then(|| self.head().ok()).flatten()
    }

    /// Whether the QP has not been reset since the first request was drafted.
    #[inline(always)]
    fn is_current(&self, resets: u32) -> bool {
        self.drafts.first().is_some_and(|first| first.resets == resets)
    }

    /// The first request, as a list of one.
    #[inline(always)]
    fn head(&mut self) -> Result<&SendWr, Refusal> {
        link(self.drafts.get_mut(..1).unwrap_or_default())
    }

    /// Ends any other batch, and posts all of it or nothing.
    pub fn complete(&mut self, mut target: Target) -> Result<(), Refusal> {
        self.stage(Some(target.again()), self.in_use);
        if let Some(refusal) = self.refusal {
            self.abort(target);
            return Err(refusal);
        }
        if let Some(start) = self.staged_from {
            post_staged(target.queue, start, self.head()?, target.inline_all);
        }
        Ok(())
    }

    /// Takes what was staged out of the ring, unless a RESET has made the queue forget it.
    pub fn abort(&mut self, target: Target) {
        if let Some(start) = self.staged_from.take().filter(|_| self.is_current(target.resets)) {
            target.queue.abandon_list(start);
        }
    }

    /// Stages the drafts before `end` that are not in the ring yet. There is no `target` if the
    /// program has no batch open.
    fn stage(&mut self, target: Option<Target>, end: usize) {
        let (None, 1..) = (self.refusal, end) else { return };
        let Some(mut target) = target else { return self.refusal = Some(Refusal::OutOfOrder) };
        // The requests were meant for a connection that is gone, and must never reach a new peer.
        if !self.is_current(target.resets) {
            return self.refusal = Some(Refusal::WrongState);
        }
        let unstaged = self.drafts.get_mut(usize::from(self.staged_from.is_some())..end);
        let Ok(list) = link(unstaged.unwrap_or_default()) else { return };
        self.staged_from.get_or_insert(target.queue.start_list());
        if let (_, Err(refusal)) = stage_list(target.queue, list, target.inline_all) {
            self.refusal = Some(refusal);
            self.abort(target.again());
        }
    }
}

impl Target<'_> {
    fn again(&mut self) -> Target<'_> {
        Target { queue: self.queue, ..*self }
    }
}

/// Makes a list of `drafts`, of which there must be some.
#[inline(always)]
fn link(drafts: &mut [Draft]) -> Result<&SendWr, Refusal> {
    let mut next = null_mut();
    for Draft { sges, wr, data, .. } in drafts.iter_mut().rev() {
        if wr.send_flags & IBV_SEND_INLINE != 0 {
            sges[0].addr = data.as_ptr().expose_provenance() as u64;
        }
        (wr.sg_list, wr.next) = (sges.as_mut_ptr(), next);
        next = wr;
    }
    // SAFETY: the drafts are borrowed for as long as the result lives. Each has as many SGEs as it
    // says, and one that is flagged inline has just one, which names the data that was copied for it.
    (!next.is_null()).then(|| unsafe { SendWr::new(next) }).ok_or(Refusal::OutOfOrder)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::example::{Example, Rung};

    /// Drafts signaled sends with these ids, and completes the batch after `between`.
    fn batch(
        qp: &mut Example,
        ids: std::ops::Range<u64>,
        between: fn(&Example),
    ) -> Result<Rung, Refusal> {
        fn with<R>(qp: &Example, work: impl FnOnce(Target) -> R) -> R {
            work(Target {
                queue: &mut qp.send_queue(),
                resets: qp.pair.resets(),
                inline_all: &None,
            })
        }
        let mut drafts = Drafts::new(USUAL_DRAFTS).unwrap();
        for id in ids {
            drafts.add(IBV_WR_SEND, id, IBV_SEND_SIGNALED, qp.pair.resets());
            if drafts.is_full() {
                with(qp, |target| drafts.make_room(Some(target)));
            }
            drafts.latest()?.set_inline([Ok(&b"ping"[..])].into_iter())?;
        }
        between(qp);
        with(qp, |target| drafts.complete(target)).map(|()| qp.rung())
    }

    #[test]
    fn the_first_request_bursts_if_the_queue_is_idle() {
        assert_eq!(batch(&mut Example::new(), 0..1, |_| ()), Ok(Rung::Burst { index: 1 }));
    }

    #[test]
    fn a_long_batch_is_posted_in_order_by_one_doorbell() {
        let mut qp = Example::new();
        assert_eq!(batch(&mut qp, 0..25, |_| ()), Ok(Rung::Doorbell { index: 25 }));
        qp.nic_finishes_sends(25);
        assert_eq!(qp.poll(), Vec::from_iter(0..25));
    }

    #[test]
    fn a_batch_that_does_not_fit_posts_nothing() {
        let mut qp = Example::new();
        assert_eq!(batch(&mut qp, 0..u64::from(Example::DEPTH) + 1, |_| ()), Err(Refusal::Full));
        assert_eq!(batch(&mut qp, 0..1, |_| ()), Ok(Rung::Burst { index: 1 }));
    }

    #[test]
    fn a_new_peer_gets_nothing_that_was_drafted_for_the_old_one() {
        for requests in [1, 2, 25] {
            let mut qp = Example::new();
            assert_eq!(batch(&mut qp, 0..requests, Example::reconnect), Err(Refusal::WrongState));
            assert_eq!(batch(&mut qp, 0..1, |_| ()), Ok(Rung::Burst { index: 1 }));
        }
    }
}
