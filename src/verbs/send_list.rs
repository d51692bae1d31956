//! Takes a program's list of sends to the queue, which [stages](crate::queue::list) them.

use rdma_core_sys::verbs::{IBV_WR_RDMA_WRITE, IBV_WR_SEND};

use super::inline_data::{Buffer, Data, InlineAll};
use super::work_request::SendWr;
use crate::os::error::Refusal;
use crate::queue::inline::InlineData;
use crate::queue::list::ListStart;
use crate::queue::request::{Payload, Request};
use crate::queue::send::SendQueue;

/// Stages the list that starts at `wr`, until a request is refused. Returns the last that it tried.
#[inline(never)]
pub fn stage_list<'a>(
    queue: &mut SendQueue,
    mut wr: &'a SendWr,
    all: &Option<InlineAll>,
) -> (&'a SendWr, Result<(), Refusal>) {
    loop {
        let outcome = with_request(
            wr,
            all,
            #[inline(always)]
            |request| queue.stage(request),
        );
        match wr.next() {
            Some(next) if outcome.is_ok() => wr = next,
            _ => return (wr, outcome),
        }
    }
}

/// Posts what was staged after `start`, of which `head` is the first.
#[inline(always)]
pub fn post_staged(
    queue: &mut SendQueue,
    start: ListStart,
    head: &SendWr,
    all: &Option<InlineAll>,
) {
    queue.post_list(start, |queue| burst_head(queue, &start, head, all));
}

#[inline(never)]
fn burst_head(
    queue: &mut SendQueue,
    start: &ListStart,
    head: &SendWr,
    all: &Option<InlineAll>,
) -> bool {
    let outcome = with_request(
        head,
        all,
        #[inline(always)]
        |head| Ok(queue.burst_head(*start, head)),
    );
    outcome == Ok(true)
}

/// Gives `work` a request of a list. The arms are alike on purpose: in each of the first two, the
/// compiler knows the opcode and the number of SGEs.
#[inline(always)]
fn with_request<R>(
    wr: &SendWr,
    all: &Option<InlineAll>,
    work: impl FnOnce(Request) -> Result<R, Refusal>,
) -> Result<R, Refusal> {
    #[inline(always)]
    fn read<R>(
        wr: &SendWr,
        all: &Option<InlineAll>,
        work: impl FnOnce(Request) -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        match wr.data(all, Some(&mut Buffer::uninit()))? {
            Data::Sges(sges) => work(wr.request(Payload::Sges(sges))?),
            Data::Inline(data) => work(wr.request(Payload::Inline(InlineData::new(data)))?),
        }
    }
    match wr.opcode() {
        IBV_WR_RDMA_WRITE if wr.has_one_sge() => read(wr, all, work),
        IBV_WR_SEND if wr.has_one_sge() => read(wr, all, work),
        _ => read(wr, all, work),
    }
}
