//! A loop's calls into the provider, each of which a [`Probe`] can measure.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use qedr_client::Context;
use qedr_client::sys::*;

use super::POLL_ENTRIES;

#[derive(Clone, Copy)]
pub enum Verb {
    PollCq,
    PostSend,
    /// To an RQ or an SRQ.
    PostRecv,
    /// `ibv_req_notify_cq`, and the provider's part of `ibv_get_cq_event`.
    Notify,
}

/// Measures the program's part of a loop, which leaves out the NIC's.
pub trait Probe {
    /// Whether the NIC may look at each post's burst, before the round's next post overwrites it.
    const ALLOWS_LOOKS: bool = false;

    /// Runs all the verbs of one round.
    #[inline(always)]
    fn round(&mut self, verbs: impl FnOnce(&mut Self)) {
        verbs(self)
    }

    /// Makes one call into the provider.
    #[inline(always)]
    fn verb(&mut self, _: Verb, call: impl FnOnce() -> i32) -> i32 {
        call()
    }
}

/// Measures nothing.
impl Probe for () {}

/// What the program posts for one message. Each pointer may be null.
pub struct Answer {
    pub peer: usize,
    pub qp: *mut ibv_qp,
    pub srq: *mut ibv_srq,
    pub sends: *mut ibv_send_wr,
    pub receives: *mut ibv_recv_wr,
}

/// The provider's functions, looked up before anything is measured.
pub struct Verbs(ibv_context_ops);

impl Verbs {
    pub fn of(context: &Context) -> Self {
        let ops = *context.ops();
        assert!(ops._compat_cq_event.is_some(), "libibverbs fills every operation");
        Self(ops)
    }

    /// Does what `ibv_get_cq_event` does after its `read`, and then arms the CQ.
    #[inline(always)]
    pub unsafe fn wake_and_arm(&self, probe: &mut impl Probe, cq: *mut ibv_cq) -> i32 {
        // SAFETY: the caller passes a live CQ. The header hides the type of the private operation.
        probe.verb(Verb::Notify, || unsafe {
            let cq_event: unsafe extern "C" fn(*mut ibv_cq) =
                std::mem::transmute(self.0._compat_cq_event.unwrap_unchecked());
            cq_event(cq);
            self.0.req_notify_cq.unwrap_unchecked()(cq, 0)
        })
    }

    /// Polls until a poll has room to spare, and gives the number of completions.
    #[inline(always)]
    pub unsafe fn poll(
        &self,
        probe: &mut impl Probe,
        cq: *mut ibv_cq,
        room: &mut [ibv_wc],
    ) -> usize {
        let mut filled = 0;
        loop {
            let entries = room[filled..][..POLL_ENTRIES].as_mut_ptr();
            // SAFETY: the caller passes a live CQ, and `entries` has the room.
            let count = probe.verb(Verb::PollCq, || unsafe {
                self.0.poll_cq.unwrap_unchecked()(cq, POLL_ENTRIES as i32, entries)
            });
            filled += usize::try_from(count).expect("the poll succeeds");
            if count != POLL_ENTRIES as i32 {
                return filled;
            }
        }
    }

    /// Gives zero if nothing was refused.
    #[inline(always)]
    pub unsafe fn post(&self, probe: &mut impl Probe, answer: &Answer) -> i32 {
        let (&Answer { qp, srq, sends, receives, .. }, mut refusals) = (answer, 0);
        if !sends.is_null() {
            // SAFETY: the caller passes live queues and well-formed lists.
            refusals |= probe.verb(Verb::PostSend, || unsafe {
                self.0.post_send.unwrap_unchecked()(qp, sends, &mut null_mut())
            });
        }
        if !receives.is_null() {
            // SAFETY: as above.
            refusals |= probe.verb(Verb::PostRecv, || unsafe {
                match srq.is_null() {
                    true => self.0.post_recv.unwrap_unchecked()(qp, receives, &mut null_mut()),
                    false => {
                        self.0.post_srq_recv.unwrap_unchecked()(srq, receives, &mut null_mut())
                    }
                }
            });
        }
        refusals
    }
}
